"""Turning the matrix into pytest items, and our exceptions into outcomes."""

import shlex
from collections.abc import Generator
from pathlib import Path

import pytest

from quantbench.errors import CoresBusy, DeviceLost, HazardWarning, InputError, KernelFault, NotSimulated, Unsupported
from quantbench.files.resources import BENCH
from quantbench.formats.schemes import FORMATS
from quantbench.operations import DEFAULT_OPERATION
from quantbench.plugin import options
from quantbench.plugin.coverage import WAS_NOT_RUN, WAS_REFUSED
from quantbench.plugin.failed_cases import TO_REPLAY
from quantbench.plugin.failures import replay_words
from quantbench.plugin.gating import gate_of
from quantbench.plugin.rank_cases import mlp_cases, mlp_refusal
from quantbench.plugin.samples import CLOCK
from quantbench.plugin.simulated import UNTIMED_CASES, untimed_case_of
from quantbench.plugin.suite import case_of, parameters_of, suite_of, uses
from quantbench.runner.cases.case import Case
from quantbench.runner.ranks.cases import MlpCase

_OPERATION, _EACH_OPERATION = "operation", "each_operation"
_BAD_INPUT = pytest.StashKey[InputError]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_OPERATION}(name): its `case` is each case of that operation")
    config.addinivalue_line("markers", f"{_EACH_OPERATION}: collected as test_linear, and so on for each operation")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module, name: str, obj: object) -> list[pytest.Item] | None:
    if name != "test_operation" or _EACH_OPERATION not in (mark.name for mark in getattr(obj, "pytestmark", ())):
        return None
    try:
        operations = suite_of(collector.config).operations
    except InputError as error:
        collector.config.stash[_BAD_INPUT] = error
        return []
    if collector.path.parent == BENCH:
        operations = [name for name in operations if not _collects(collector.config, BENCH / f"test_{name}.py")]
    items = []
    for test_name in (f"test_{operation}" for operation in operations):
        setattr(collector.obj, test_name, obj)
        items += collector.ihook.pytest_pycollect_makeitem(collector=collector, name=test_name, obj=obj)
    return items


def _collects(config: pytest.Config, file: Path) -> bool:
    return file.exists() and any(map(file.is_relative_to, options.collected_paths(config)))


def _operation_of(test: pytest.Item) -> str:
    if test.get_closest_marker(_EACH_OPERATION):
        return test.name.removeprefix("test_")
    marker = test.get_closest_marker(_OPERATION)
    return marker.args[0] if marker else DEFAULT_OPERATION


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    already = {name for mark in metafunc.definition.iter_markers("parametrize") for name in _names(mark.args[0])}
    wanted = set(metafunc.fixturenames) - already
    try:
        if "case" in wanted and _BAD_INPUT not in config.stash:
            operation = _operation_of(metafunc.definition)
            cases = [case for case in suite_of(config).cases if case.operation.name == operation]
            metafunc.parametrize("case", [_parameter(case, case.target, _refusal(config, case)) for case in cases])
        for name, listing in UNTIMED_CASES.items():
            if name in wanted and _BAD_INPUT not in config.stash:
                metafunc.parametrize(name, [_parameter(case, case.target) for case in listing(suite_of(config))])
        if "mlp_case" in wanted:
            mlps = [_parameter(mlp, mlp.gate_up.target, mlp_refusal(mlp)) for mlp in mlp_cases(config)]
            metafunc.parametrize("mlp_case", mlps)
        if "format_name" in wanted:
            requested = [request.partition(":")[0] for request in options.formats(config)]
            metafunc.parametrize("format_name", list(dict.fromkeys(requested)) or FORMATS)
    except InputError as error:
        # Raised from here, it would be shown as a traceback.
        config.stash[_BAD_INPUT] = error


def _names(argnames: str | list[str]) -> list[str]:
    return argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames


def _parameter(case: Case | MlpCase, target: str, refusal: str | None = None) -> object:
    skip = [pytest.mark.skip(reason=refusal)] if refusal else []
    return pytest.param(case, id=case.id, marks=[getattr(pytest.mark, target), *skip])


def _refusal(config: pytest.Config, case: Case) -> str | None:
    suite = suite_of(config)
    can_run = suite.machine.device_for(case.target) or suite.simulates(case)
    return case.problem.refusal() if can_run else suite.machine.why_not(case.target)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _BAD_INPUT in config.stash:
        items.clear()
        raise pytest.UsageError(str(config.stash[_BAD_INPUT]))
    # pytest keeps a test that has no cases, as one skip.
    items[:] = [item for item in items if not _is_placeholder(item)]
    for item in items:
        if uses(item, "timed") or uses(item, "gated"):
            existing = item.get_closest_marker("benchmark")
            settings = {**(existing.kwargs if existing else {}), "timer": CLOCK}
            item.add_marker(pytest.mark.benchmark(**settings), append=False)
            # A case that fails its check has no samples to hand over.
            item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))


def _is_placeholder(item: pytest.Item) -> bool:
    is_marked = any(map(item.get_closest_marker, (_OPERATION, _EACH_OPERATION)))
    is_ours = is_marked or UNTIMED_CASES.keys() & parameters_of(item)
    return bool(is_ours) and not (case_of(item) or untimed_case_of(item))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    if not (case_of(item) or untimed_case_of(item) or uses(item, "gated")):
        return (yield)
    try:
        return (yield)
    except Unsupported as error:
        if isinstance(error, CoresBusy):
            gate_of(item.config).run.disturbed.append(item.name)
        item.stash[WAS_NOT_RUN] = isinstance(error, NotSimulated)
        item.stash[WAS_REFUSED] = bool(case_of(item)) and not isinstance(error, NotSimulated | CoresBusy)
        outcome: BaseException = pytest.skip.Exception(str(error) or "unsupported")
    except (KernelFault, InputError) as error:
        if isinstance(error, DeviceLost) and options.is_in_process(item.config):
            item.session.shouldfail = "the GPU was lost, so the run stops; the results so far are kept"
            gate_of(item.config).save(is_complete=False)  # now, since even freeing a tensor can abort the process
        is_case = case_of(item) or untimed_case_of(item) or "mlp_case" in parameters_of(item)
        replay = TO_REPLAY + shlex.join(replay_words(item)) if is_case and isinstance(error, KernelFault) else ""
        outcome = pytest.fail.Exception(f"{error}{replay}", pytrace=False)
    except HazardWarning as hazard:  # under -W error
        replay = shlex.join([*replay_words(item), "-W", "error::quantbench.HazardWarning"])
        outcome = pytest.fail.Exception(f"HazardWarning: {hazard}{TO_REPLAY}{replay}", pytrace=False)
    raise outcome
