"""In one side's process: the suite's worker, which also takes turns."""

import gc
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantbench.runner.ab.side_library import SideLibrary
from quantbench.runner.ab.sides import Side
from quantbench.runner.suite.worker import SuiteWorker
from quantbench.runner.timing.sampling import is_over_threads, too_many_threads
from quantbench.runner.worker.child import serve
from quantbench.runner.worker.messages import Request

_TURN_SECONDS = 0.003  # short enough that the other side meets the same machine


class AbWorker(SuiteWorker):
    def prepare(self, evidence: str | None) -> None:
        super().prepare(evidence)
        self._busy_seconds: list[float] = []  # of each turn
        self._wall_seconds: list[float] = []

    def check_before_timing(self) -> None:
        super().check_before_timing()
        gc.disable()
        self._opened.callback(gc.enable)

    def take_turn(self, core: int | None) -> float:
        with _on_core(core):
            busy, start = time.process_time(), time.perf_counter()
            samples = [self._checked.sample()]
            while time.perf_counter() - start < _TURN_SECONDS:
                samples.append(self._checked.sample())
            self._busy_seconds.append(time.process_time() - busy)
            self._wall_seconds.append(time.perf_counter() - start)
        return statistics.median(samples)

    def close_case(self) -> None:
        super().close_case()
        # The later turns only, since the idle threads of the set-up spin for a moment.
        busy, wall = (sum(turns[len(turns) // 2 :]) for turns in (self._busy_seconds, self._wall_seconds))
        if not self._device.is_gpu and is_over_threads(busy, wall, self._loader.timing.threads):
            raise too_many_threads(busy, wall, self._loader.timing.threads)


@dataclass(frozen=True)
class TakeTurn(Request[AbWorker, float]):
    core: int | None  # None: any

    def run(self, worker: AbWorker) -> float:
        """The median seconds of a few calls."""
        return worker.take_turn(self.core)


@contextmanager
def _on_core(core: int | None) -> Iterator[None]:
    """Two cores of a shared machine differ more than two versions of a kernel do."""
    if core is None:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


if __name__ == "__main__":
    serve(lambda side: AbWorker(SideLibrary(side)), Side)
