"""`pytest -n`: pytest-xdist's workers run the cases, and its controller alone judges the run and saves it.

controller.py collects as a serial run does, hardware.py gives each worker its cores and its GPU, and scheduling.py
deals the cases. After each one, worker.py sends back what it left, as handover.py says.
"""

from typing import Any

import pytest

from quantbench.errors import InputError
from quantbench.files.resources import BENCH
from quantbench.plugin import options
from quantbench.plugin.spreading.worker import PATHS, SpreadWorker

_OF_THEIR_TABLE = ("--benchmark-columns", "--benchmark-histogram", "--benchmark-cprofile")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if PATHS in getattr(config, "workerinput", {}):
        config.pluginmanager.register(SpreadWorker(config), "quantbench-spreading")
    elif _is_spreading(config):
        from quantbench.plugin.spreading.controller import SpreadController  # a serial run needs no xdist

        with options.as_usage_error():
            _refuse_conflicts(config)
        config.pluginmanager.register(SpreadController(config), "quantbench-spreading")
    else:
        return
    if options.is_timing(config):
        config.pluginmanager.register(TimingKeptOn(config))


class TimingKeptOn:
    """pytest-benchmark switches itself off under xdist. Here each timed case has a GPU to itself."""

    def __init__(self, config: Any) -> None:
        self._config = config
        # It is configured next, and would refuse this option for being off.
        self._is_only, config.option.benchmark_only = config.option.benchmark_only, False

    def pytest_sessionstart(self) -> None:
        theirs = self._config._benchmarksession
        theirs.disabled, theirs.xdist_warning, theirs.only = False, False, self._is_only


def _is_spreading(config: pytest.Config) -> bool:
    """Tests that are not the suite's, with timing off, are left to xdist."""
    if config.getoption("dist", "no") == "no" or not config.option.tx or config.option.collectonly:
        return False
    paths = options.collected_paths(config) if config.option.file_or_dir else [BENCH]
    return options.is_timing(config) or any(path.is_relative_to(BENCH) or BENCH.is_relative_to(path) for path in paths)


def _refuse_conflicts(config: pytest.Config) -> None:
    if config.option.dist == "each":
        raise InputError("--dist=each would run every case several times, and a run holds it once: drop --dist")
    if given := [name for name in _OF_THEIR_TABLE if config.getoption(name)]:
        raise InputError(f"{given[0]} is for pytest-benchmark's own table, which cannot be spread: drop it, or -n")
