"""The process of one side: the suite's runner, which also takes turns."""

import gc
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from quantbench.runner.ab.side_library import SideLibrary
from quantbench.runner.ab.sides import Side
from quantbench.runner.checks.checked_kernel import is_over_threads, too_many_threads
from quantbench.runner.suite.worker import Runner
from quantbench.runner.worker.parent import Message, serve

_TURN_SECONDS = 0.003  # short enough that the other side meets the same machine


class SideRunner(Runner):
    _library: SideLibrary

    def check_before_timing(self) -> None:
        super().check_before_timing()
        self._usage: list[tuple[float, float]] = []  # of each turn: CPU seconds, and seconds
        gc.disable()
        self._opened.callback(gc.enable)

    def turn(self, core: int | None) -> Message:
        with _on_core(core):
            busy, start = time.process_time(), time.perf_counter()
            samples = [self._prepared.sample()]
            while time.perf_counter() - start < _TURN_SECONDS:
                samples.append(self._prepared.sample())
            self._usage.append((time.process_time() - busy, time.perf_counter() - start))
        return {"seconds": statistics.median(samples)}

    def close(self) -> None:
        assert self._workbench
        super().close()
        self._library.require_own_modules()
        # The later turns only, since the idle threads of the set-up spin for a moment.
        busy, wall = map(sum, zip((0, 0), *self._usage[len(self._usage) // 2 :], strict=True))
        if not self._device.is_gpu and is_over_threads(busy, wall, self._workbench.timing.threads):
            raise too_many_threads(busy, wall, self._workbench.timing.threads)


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
    sys.dont_write_bytecode = True  # into the working tree
    serve(lambda **side: SideRunner(SideLibrary(Side(**side))).handle)
