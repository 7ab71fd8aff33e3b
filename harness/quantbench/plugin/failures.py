"""What helps after a failed case: where its tensors go, and the command that replays it."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest

from quantbench.files.resources import BENCH
from quantbench.files.saving import oldest_first
from quantbench.operations import operation_options
from quantbench.phrases import counted
from quantbench.plugin.options import is_xdist_worker
from quantbench.plugin.suite import case_of
from quantbench.runner.checks.evidence import is_evidence

_MOST_BYTES = 2**30  # a wrong kernel fails in every case, each with a whole layer
_FILES = pytest.StashKey["FailureFiles"]()
_REPEATED = ("--model", "--kernel-file", "--op", "--tp", "--shape", "--format", "--batch")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_FILES] = FailureFiles(config.invocation_params.dir / config.option.failures.expanduser())
    if not is_xdist_worker(config):  # the controller makes room for all
        config.pluginmanager.register(config.stash[_FILES], "quantbench-failure-files")


def evidence_path(item: pytest.Item) -> str | None:
    return item.config.stash[_FILES].path_for(item.name)


class FailureFiles:
    """Over all runs, the folder holds at most _MOST_BYTES and one more file. Earlier runs' files make way."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._started = folder, time.time()
        self._removed = 0

    def path_for(self, name: str) -> str | None:
        """None once this run has saved enough."""
        stem = re.sub(r"[^\w.+-]+", "_", name).strip("_")[-200:]
        return None if self._is_full() else str(self._folder / f"{stem}.safetensors")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.failed:
            return
        files = oldest_first(self._folder, "*.safetensors")
        if not any(status.st_mtime >= self._started for _, status in files):
            return  # nothing was saved, so nothing has to go
        files = [(path, status) for path, status in files if is_evidence(path)]
        excess = sum(status.st_size for _, status in files) - _MOST_BYTES
        for path, status in files:
            if excess <= 0 or status.st_mtime >= self._started:
                break
            with suppress(OSError):
                path.unlink()
                self._removed += 1
            excess -= status.st_size

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        effects = [f"{counted(self._removed, 'file')} of earlier runs made way"] if self._removed else []
        effects += ["any later failure's tensors were not saved"] if self._is_full() else []
        if effects:
            limit = f"{self._folder} is at its limit of {_MOST_BYTES >> 30} GiB"
            terminalreporter.write_line(f"{limit}: {', and '.join(effects)}")

    def _is_full(self) -> bool:
        files = oldest_first(self._folder, "*.safetensors")
        return sum(status.st_size for _, status in files if status.st_mtime >= self._started) > _MOST_BYTES


def replay_words(item: pytest.Item, gate_options: Sequence[str] = ()) -> list[str]:
    """Inputs and weights are seeded, so the same options give the same failure."""
    config, option = item.config, item.config.option
    words = ["quantbench", "run"] if option.noconftest else ["pytest"]
    is_in_bench = item.path.is_relative_to(BENCH)
    is_users = not (is_in_bench or case_of(item))  # whose name may be more than -k can parse
    if not (option.noconftest and is_in_bench):
        node = "".join(item.nodeid.partition("::")[1:]) if is_users else ""
        words.append(os.path.relpath(item.path, config.invocation_params.dir) + node)
    words += [f"{name}={value}" for name in _REPEATED for value in config.getoption(name)]
    words += [flag for flag in ("--hot", "--eager") if config.getoption(flag)]
    for own in operation_options():
        if given := config.getoption(own.name, None):
            words += [own.argument] if own.is_flag else [f"{own.argument}={value}" for value in given]
    if option.replay:
        words.append(f"--replay={option.replay}")
    if option.threads != "1":
        words.append(f"--threads={option.threads}")
    if option.markexpr:
        words += ["-m", option.markexpr]
    return [*words, *gate_options, *([] if is_users else ["-k", item.name])]
