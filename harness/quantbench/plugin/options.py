"""Command-line options, and their checked values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest

from quantbench.checkpoints.architectures.decoder import DEFAULT_MODEL, built_in_models
from quantbench.errors import InputError
from quantbench.formats.schemes import FORMATS, parse_request
from quantbench.kernels.targets import TARGETS
from quantbench.models.options import listed
from quantbench.operations import OPERATIONS, operation_options
from quantbench.runner.checks.evidence import require_replayable
from quantbench.runner.devices import usable_cores
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.parent import CASE_TIMEOUT, require_timeout

MAX_BATCH = 16384


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantbench", "quantbench (write --option=VALUE, with the equals sign)")

    def repeatable(name: str, metavar: str, description: str) -> None:
        group.addoption(name, action="append", default=[], metavar=metavar, help=description)

    models = f"{', '.join(built_in_models())}, a config.json, a checkpoint or a hub id"
    repeatable("--model", "MODEL", f"{models}; repeatable (default: {DEFAULT_MODEL})")
    repeatable("--tp", "N,...", "tensor-parallel world sizes (default: 2 if the model can be split, else 1)")
    repeatable("--batch", "M,...", f"tokens in a step: decode, or prefill up to {MAX_BATCH} (default: 1,8,16,64)")
    repeatable("--format", "NAME,...", f"{', '.join(FORMATS)}, or a variant such as fp8:block or int4:g32:sym")
    classes = "shape classes such as mlp_down, or layers of your own as KxN"
    repeatable("--shape", "CLASS,...", f"{classes} (default: all classes)")
    repeatable("--op", "NAME,...", "operations (default: linear, and those of a --kernel-file)")
    for option in operation_options():
        if option.is_flag:
            group.addoption(option.argument, action="store_true", help=option.help)
        else:
            repeatable(option.argument, "N,...", option.help)
    repeatable("--kernel-file", "PATH", "a Python file with @quantbench.kernel functions; repeatable")
    group.addoption("--threads", default="1", metavar="N", help="CPU threads for kernels (default: 1)")
    group.addoption("--limits", type=Path, metavar="FILE", help="per-case limits (default: baselines/limits.toml)")
    group.addoption("--hot", action="store_true", help="leave the weights in cache between calls (default: cold)")
    group.addoption("--eager", action="store_true", help="on a GPU, launch from Python (default: replay a graph)")
    hung = f"fail a case whose kernel takes longer over one step (default: {CASE_TIMEOUT:g})"
    group.addoption("--case-timeout", type=float, default=CASE_TIMEOUT, metavar="SECONDS", help=hung)
    group.addoption("--allow-unchecked", action="store_true", help="pass although a kernel is unchecked or gone")
    group.addoption("--fail-inconclusive", action="store_true", help="fail a comparison that is mostly inconclusive")
    kept = "for the tensors of failed checks (default: %(default)s)"
    group.addoption("--failures", type=Path, default=Path("quantbench-failures"), metavar="DIR", help=kept)
    group.addoption("--replay", type=Path, metavar="FILE", help="give the selected kernel a saved failure's tensors")
    group.addoption("--in-process", action="store_true", help="run kernels in pytest's process, as --pdb does")
    parser.addini("verbosity_quantbench", "1 prints every table and failure, as -v does", default="auto")


def pytest_configure(config: pytest.Config) -> None:
    for target, devices in TARGETS.items():
        config.addinivalue_line("markers", f"{target}: kernel cases for {devices}")
    with as_usage_error():
        timing(config)
        require_timeout("--case-timeout", config.option.case_timeout)
        if config.option.replay:
            require_replayable(config.option.replay)


@contextmanager
def as_usage_error() -> Iterator[None]:
    """pytest prints a UsageError as one line, with no traceback."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def collected_paths(config: pytest.Config) -> list[Path]:
    """The files and folders that are collected."""
    return [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]


def words(config: pytest.Config, option: str) -> list[str]:
    given = config.getoption(option)
    return listed(option, [given] if isinstance(given, str) else given)


def numbers(config: pytest.Config, option: str, limit: int) -> list[int]:
    given = words(config, option)
    for word in given:
        if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= limit):
            raise InputError(f"{option} cannot be {word!r}: use whole numbers from 1 to {limit}")
    return list(dict.fromkeys(map(int, given)))


def shapes(config: pytest.Config) -> tuple[list[str], list[str]]:
    """The shape classes, and the sizes given as KxN."""
    given = [word.replace("\N{MULTIPLICATION SIGN}", "x") for word in words(config, "--shape")]
    sizes = [word for word in given if word[0].isdigit() or word[0] == "-"]
    return [word for word in given if word not in sizes], sizes


def formats(config: pytest.Config) -> list[str]:
    requests = words(config, "--format")
    for request in requests:
        parse_request(request)
    return requests


def of_operations(config: pytest.Config, operations: Sequence[str]) -> dict[str, list[int]]:
    """The values of the operations' own options, where they were given."""
    given = {}
    for option in operation_options():
        if not config.getoption(option.name, None):
            continue
        owners = [name for name, operation in OPERATIONS.items() if option in operation.options]
        if not set(owners) & set(operations):
            raise InputError(f"{option.argument} changes only {owners[0]}: add --op={owners[0]}, or leave it out")
        given[option.name] = numbers(config, option.argument, option.most) if option.most else [1]
    return given


def is_in_process(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in ("in_process", "usepdb", "trace", "benchmark_cprofile"))


def is_timing(config: pytest.Config) -> bool:
    option = config.option
    return not (option.benchmark_skip or (option.benchmark_disable and not option.benchmark_enable))


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def timing(config: pytest.Config) -> Timing:
    threads = numbers(config, "--threads", usable_cores())
    if len(threads) != 1:
        raise InputError("--threads takes one number: run once for each")
    return Timing(
        hot=config.getoption("--hot"),
        eager=config.getoption("--eager"),
        threads=threads[0],
        noise_target=float(config.getoption("benchmark_precision", None) or Timing.noise_target),
        max_seconds=float(config.getoption("benchmark_max_time")),
        min_samples=config.getoption("benchmark_min_rounds"),
    )
