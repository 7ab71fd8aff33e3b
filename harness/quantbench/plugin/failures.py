"""What helps after a failed case: where its tensors go, and the command that replays it."""

import os
import re
import shlex
import time

import pytest

from quantbench.operations import operation_options
from quantbench.resources import BENCH

_MOST_BYTES = 2**30  # of one run; a wrong kernel fails in every case, each with a whole layer
_STARTED = pytest.StashKey[float]()
_REPEATED = ("--model", "--kernel-file", "--op", "--tp", "--shape", "--format", "--batch")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_STARTED] = time.time()


def evidence_path(item: pytest.Item) -> str | None:
    """None once this run has saved enough."""
    folder = item.config.invocation_params.dir / item.config.option.failures.expanduser()
    files = [path.stat() for path in folder.glob("*.safetensors")]
    if sum(file.st_size for file in files if file.st_mtime >= item.config.stash[_STARTED]) > _MOST_BYTES:
        return None
    return str(folder / (re.sub(r"[^\w.+-]+", "_", item.name).strip("_")[-200:] + ".safetensors"))


def replay_command(item: pytest.Item) -> str:
    """Inputs and weights are seeded, so the same options give the same failure."""
    config, option = item.config, item.config.option
    words = ["quantbench", "run"] if option.noconftest else ["pytest"]
    if not (option.noconftest and item.path.is_relative_to(BENCH)):
        words.append(os.path.relpath(item.path, config.invocation_params.dir))
    words += [f"{name}={value}" for name in _REPEATED for value in config.getoption(name)]
    words += [flag for flag in ("--hot", "--eager") if config.getoption(flag)]
    for own in operation_options():
        if given := config.getoption(own.name, None):
            words += [own.argument] if own.is_flag else [f"{own.argument}={value}" for value in given]
    if option.threads != "1":
        words.append(f"--threads={option.threads}")
    if option.markexpr:
        words += ["-m", option.markexpr]
    return shlex.join([*words, "-k", item.name])
