"""Options and fixtures of the cases that run on real ranks."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial

import pytest
import torch

from quantbench.kernels.targets import CPU
from quantbench.plugin.gating import gate_of
from quantbench.plugin.opt_in import is_named
from quantbench.plugin.options import as_usage_error
from quantbench.plugin.sections import show
from quantbench.plugin.suite import suite_of
from quantbench.report.rank_table import rank_sheets
from quantbench.results.failures import trusted
from quantbench.results.record import Record
from quantbench.runner.ranks.cases import MlpCase, list_mlp_cases
from quantbench.runner.ranks.client import RanksClient, launched_as
from quantbench.runner.worker.parent import require_timeout


def pytest_addoption(parser: pytest.Parser) -> None:
    explanation = "with -m ranks: fail a case whose ranks take longer, set-up included (default: 120)"
    group = parser.getgroup("quantbench")
    group.addoption("--rank-timeout", type=float, default=120, metavar="SECONDS", help=explanation)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    with as_usage_error():
        require_timeout("--rank-timeout", config.option.rank_timeout)
    if is_named(config, "ranks") and (launched := launched_as()) and launched[0] > 0:
        option = config.option  # rank 0 compares, saves and reports for all
        option.benchmark_compare, option.verbose, option.xmlpath = [], -2, None
        option.benchmark_save = option.benchmark_autosave = option.benchmark_json = option.benchmark_compare_fail = None


def mlp_cases(config: pytest.Config) -> list[MlpCase]:
    if not is_named(config, "ranks"):
        return []
    selection, launched = suite_of(config).selection, launched_as()
    return list_mlp_cases(selection, [launched[1]] if launched else selection.worlds or [2])


def mlp_refusal(case: MlpCase) -> str | None:
    gpus = int(os.environ.get("LOCAL_WORLD_SIZE", case.world))
    if case.gate_up.target != CPU and torch.cuda.device_count() < gpus:
        return f"{gpus} ranks need {gpus} GPUs, and torch finds {torch.cuda.device_count()}"
    return case.gate_up.problem.refusal() or case.down.problem.refusal()


@pytest.fixture(scope="session")
def rank_group(request: pytest.FixtureRequest) -> Iterator[RanksClient]:
    suite = suite_of(request.config)
    group = RanksClient(suite.kernel_files, suite.timing, suite.selection.batches, request.config.option.rank_timeout)
    yield group
    group.close()


@pytest.fixture
def on_ranks(rank_group: RanksClient, gated: Callable[..., Record], benchmark: object) -> Callable[[MlpCase], None]:
    """`on_ranks(mlp_case)` checks the MLP, times it and sends the time through the gate."""

    def run(case: MlpCase) -> None:
        if not getattr(benchmark, "enabled", True):
            return rank_group.check(case)
        # Under torchrun only rank 0 knows of a suspect, so it cannot be measured again.
        measure = partial(rank_group.measure, case)
        gated(cache(measure) if launched_as() else measure)

    return run


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if not (launched_as() or [0])[0]:
        gate = gate_of(config)
        show(terminalreporter, "real ranks", rank_sheets(trusted(gate.run.records, gate.failed_kernels)))
