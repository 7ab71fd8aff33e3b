"""A test that uses `checked_benchmark` and is marked for a GPU that is not there runs whole on the simulated one."""

from collections.abc import Generator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytest

from quantbench.plugin.coverage import WAS_NOT_RUN
from quantbench.plugin.suite import suite_of, target_of, uses
from quantbench.report.simulation_table import SimulatedCase

if TYPE_CHECKING:
    from quantbench.simulator.gpu import SimulatedGpu

_GPU = pytest.StashKey["SimulatedGpu"]()


def simulated_gpu_of(item: pytest.Item) -> "SimulatedGpu | None":
    return item.stash.get(_GPU, None)


def callable_case(item: pytest.Item) -> SimulatedCase:
    """In the summary, the test's function stands where a kernel would."""
    function = item.name.partition("[")[0]
    return SimulatedCase(item.name, target_of(item), function, function, "-", is_small=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Around its fixtures too, which may make tensors on `cuda`."""
    is_wanted = uses(item, "checked_benchmark") and suite_of(item.config).simulates_target(target_of(item))
    if not (is_wanted and find_spec("triton")):
        return (yield)
    from quantbench.runner.api.simulated_calls import simulated_gpu  # which imports Triton

    with simulated_gpu(target_of(item)) as item.stash[_GPU]:
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    return (yield from _skipping_at_a_gap(item))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    return (yield from _skipping_at_a_gap(item))


def _skipping_at_a_gap(item: pytest.Item) -> Generator[None]:
    if not simulated_gpu_of(item):
        return (yield)
    from quantbench.runner.api.simulated_calls import gap_behind

    try:
        return (yield)
    except Exception as error:
        if not (gap := gap_behind(error)):
            raise
    item.stash[WAS_NOT_RUN] = True
    simulated = suite_of(item.config).findings.simulated
    if not (simulated and simulated[-1].name == item.name and simulated[-1].outcome == "not run"):
        simulated.append(replace(callable_case(item), outcome="not run"))
    pytest.skip(str(gap))
