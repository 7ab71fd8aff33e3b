"""In one of xdist's workers: it runs its cases, and keeps nothing of them."""

from collections.abc import Generator
from typing import Any

import pytest

from quantbench.plugin.spreading.handover import ATTRIBUTE, hand_over

PATHS = "quantbench_paths"  # in a worker's input: what the controller collects


class SpreadWorker:
    def __init__(self, config: Any) -> None:
        self._config = config
        config.args = config.workerinput[PATHS]  # `quantbench run` has a default of its own

    def pytest_runtest_logstart(self) -> None:
        """What collecting found, the controller has found too."""
        hand_over(self._config)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if report.when == "teardown":
            setattr(report, ATTRIBUTE, hand_over(self._config))
        return (yield)
