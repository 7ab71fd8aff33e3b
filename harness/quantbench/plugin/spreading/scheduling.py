"""Which worker runs which case. Those of one problem stay together, since they share operands and references."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from quantbench.kernels.targets import TARGETS
from quantbench.plugin.simulated import untimed_case_of
from quantbench.plugin.suite import case_of, target_of
from quantbench.results.record import grouped
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.small_cases import SmallCase


def work_units(items: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
    """A target at a time, since each needs a new process. The largest go first, and the small ones even out the end."""

    def place(unit: list[pytest.Item]) -> tuple[int, int]:
        return list(TARGETS).index(target_of(unit[0])), -sum(map(_size, unit))

    return sorted(grouped(items, _what_is_shared).values(), key=place)


def _case_in(item: pytest.Item) -> Case | None:
    return case_of(item) or untimed_case_of(item)


def _what_is_shared(item: pytest.Item) -> Hashable:
    if not (case := _case_in(item)):
        return item.nodeid
    if isinstance(case, SmallCase) and case.like:  # several M often come to the same sizes, and are checked once
        return case.target, case.kernel, case.request
    return case.target, case.problem


def _size(item: pytest.Item) -> int:
    """In proportion to its multiplications. A case that is only compiled, or is small, has next to none."""
    if not (case := case_of(item)) or item.get_closest_marker("skip"):
        return 0
    return math.prod(case.operation.dimensions(case.problem).values()) * case.rows


class ProblemScheduling(LoadScopeScheduling):
    """A worker that is nearly done takes the next unit."""

    def __init__(self, config: pytest.Config, log: Any, items: Sequence[pytest.Item]) -> None:
        super().__init__(config, log)
        self._units = {item.nodeid: f"{place:09}" for place, unit in enumerate(work_units(items)) for item in unit}

    def remove_node(self, node: Any) -> str | None:
        """The case that a worker crashed in has failed. xdist would run it again, and crash the next worker too."""
        units = self.assigned_work[node].values()
        if not (pending := [(unit, nodeid) for unit in units for nodeid, is_done in unit.items() if not is_done]):
            return super().remove_node(node)
        unit, crashed = pending[0]
        unit[crashed] = True
        super().remove_node(node)
        return crashed

    def _split_scope(self, nodeid: str) -> str:
        return self._units.get(nodeid, nodeid)

    def _assign_work_unit(self, node: Any) -> None:
        self.workqueue.move_to_end(min(self.workqueue), last=False)
        super()._assign_work_unit(node)
