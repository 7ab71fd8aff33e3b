"""Turning the matrix into pytest items, and our exceptions into outcomes."""

from collections.abc import Generator

import pytest

from quantbench.cases.matrix import Case
from quantbench.errors import DeviceLost, InputError, KernelFault, Unsupported
from quantbench.formats.schemes import FORMATS
from quantbench.plugin import options
from quantbench.plugin.gating import gate_of
from quantbench.plugin.offline import OFFLINE_CASES, offline_case_of
from quantbench.plugin.rank_cases import mlp_parameters
from quantbench.plugin.samples import CLOCK
from quantbench.plugin.suite import case_of, parameters_of, suite_of

_BAD_INPUT = pytest.StashKey[InputError]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    already = {name for mark in metafunc.definition.iter_markers("parametrize") for name in _names(mark.args[0])}
    wanted = set(metafunc.fixturenames) - already
    try:
        if "case" in wanted and _BAD_INPUT not in config.stash:
            metafunc.parametrize("case", [_as_parameter(config, case) for case in suite_of(config).cases])
        for name, listing in OFFLINE_CASES.items():
            if name in wanted and _BAD_INPUT not in config.stash:
                cases = listing(suite_of(config))
                metafunc.parametrize(
                    name, [pytest.param(c, id=c.id, marks=getattr(pytest.mark, c.target)) for c in cases]
                )
        if "mlp_case" in wanted:
            metafunc.parametrize("mlp_case", mlp_parameters(config))
        if "format_name" in wanted:
            requested = [request.partition(":")[0] for request in options.formats(config)]
            metafunc.parametrize("format_name", list(dict.fromkeys(requested)) or FORMATS)
    except InputError as error:
        # Raised from here, it would be shown as a traceback.
        config.stash[_BAD_INPUT] = error


def _names(argnames: str | list[str]) -> list[str]:
    return argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames


def _as_parameter(config: pytest.Config, case: Case) -> object:
    suite = suite_of(config)
    marks = [getattr(pytest.mark, case.target)]
    reason = None if suite.machine.device_for(case.target) else suite.machine.why_not(case.target)
    if reason := reason or case.problem.refusal():
        marks.append(pytest.mark.skip(reason=reason))
    return pytest.param(case, id=case.id, marks=marks)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _BAD_INPUT in config.stash:
        items.clear()
        raise pytest.UsageError(str(config.stash[_BAD_INPUT]))
    # pytest keeps a test that has no cases, as one skip.
    items[:] = [
        item for item in items if not (OFFLINE_CASES.keys() & parameters_of(item) and not offline_case_of(item))
    ]
    for item in items:
        if {"timed", "gated"} & set(getattr(item, "fixturenames", ())):
            existing = item.get_closest_marker("benchmark")
            settings = {**(existing.kwargs if existing else {}), "timer": CLOCK}
            item.add_marker(pytest.mark.benchmark(**settings), append=False)
            # A case that fails its check has no samples to hand over.
            item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    if not (case_of(item) or offline_case_of(item) or "gated" in getattr(item, "fixturenames", ())):
        return (yield)
    try:
        return (yield)
    except Unsupported as error:
        outcome: BaseException = pytest.skip.Exception(str(error) or "unsupported")
    except (KernelFault, InputError) as error:
        if isinstance(error, DeviceLost):
            item.session.shouldfail = "the GPU was lost, so the run stops; the results so far are kept"
            gate_of(item.config).save()  # now, since even freeing a tensor can abort the process
        outcome = pytest.fail.Exception(str(error), pytrace=False)
    raise outcome
