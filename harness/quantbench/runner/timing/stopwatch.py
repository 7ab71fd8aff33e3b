"""The one way to time on a CPU: time for which another process, or the hypervisor, had the core is left out.

wall time = on the core + asleep + waiting for a core
            charged       charged  left out
"""

import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from quantbench.results.record import HARMLESS_WAIT

_OWN_STATISTICS = "/proc/thread-self/schedstat"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Lap(Generic[Result]):
    seconds: float
    result: Result
    # Threads that work together wait for the one that lost its core, and spinning looks like work.
    is_disturbed: bool = False


class Usage(NamedTuple):
    """Running totals, in seconds, of the calling thread and of its process."""

    wall: float
    on_core: float
    waited: float  # ready to run, but not running
    sleeps: int
    process_on_core: float
    others_waited: float

    def since(self, earlier: "Usage") -> "Usage":
        return Usage._make(now - then for now, then in zip(self, earlier, strict=True))


def time_lap(call: Callable[..., Result], *arguments: Any, threads: int = 1) -> Lap[Result]:
    """`threads` is the number of cores that the call may use."""
    before = read_usage()
    on_core, start = time.thread_time(), time.perf_counter()
    result = call(*arguments)
    wall, on_core = time.perf_counter() - start, time.thread_time() - on_core
    if not _has_scheduler_statistics():
        return Lap(wall, result)
    usage = read_usage().since(before)
    return Lap(charged_seconds(wall, on_core, usage, threads), result, is_disturbed(wall, usage, threads))


def time_alone(work: Callable[[], object]) -> float:
    """As `time_lap`, for our own work that neither sleeps nor uses threads. It is far cheaper."""
    on_core, start = time.thread_time(), time.perf_counter()
    work()
    wall, on_core = time.perf_counter() - start, time.thread_time() - on_core
    return min(wall, on_core) if _has_scheduler_statistics() else wall


def charged_seconds(wall: float, on_core: float, usage: Usage, threads: int) -> float:
    """`wall` and `on_core` are of the call alone. `usage` also covers the reading of the clocks."""
    # With no sleep, the rest of the wall time is the hypervisor's or a CPU quota's, which `waited` lacks.
    asleep = usage.wall - usage.on_core - usage.waited if usage.sleeps else 0.0
    asleep = max(0.0, asleep - max(0.0, usage.others_waited))
    # Its own threads may have had its core, or have gone on without it.
    shared_work = (usage.process_on_core - usage.on_core + on_core) / threads
    return min(wall, max(on_core + asleep, shared_work))


def is_disturbed(wall: float, usage: Usage, threads: int) -> bool:
    if threads == 1 or usage.process_on_core > (threads - 0.25) * usage.wall:  # it had all the cores that it may use
        return False
    has_company = usage.process_on_core - usage.on_core > HARMLESS_WAIT * usage.on_core
    return usage.others_waited + has_company * usage.waited > HARMLESS_WAIT * wall


def read_usage() -> Usage:
    while True:
        waited = seconds_waited()
        all_waited = sum(seconds_waited(f"/proc/self/task/{thread}/schedstat") for thread in _threads())
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if _has_scheduler_statistics() else 0
        usage = Usage(time.perf_counter(), time.thread_time(), waited, sleeps, time.process_time(), all_waited - waited)
        if seconds_waited() == waited:  # or the core was lost between two of the readings
            return usage


def unhindered_clock() -> float:
    """Stands still while this thread waits for a core. A deadline on it costs a busy machine no samples."""
    while True:
        waited, now = seconds_waited(), time.monotonic()
        if seconds_waited() == waited:
            return now - waited


def seconds_waited(statistics: str = _OWN_STATISTICS) -> float:
    with suppress(OSError, IndexError), open(statistics, "rb", buffering=0) as file:  # noqa: PTH123 - for each sample
        return int(file.read().split()[1]) * 1e-9
    return 0.0  # the thread has ended


def _threads() -> list[str]:
    return os.listdir("/proc/self/task") if _has_scheduler_statistics() else []  # noqa: PTH208


@cache
def _has_scheduler_statistics() -> bool:
    """Sandboxes that lack them count a thread's time in whole ticks."""
    return Path(_OWN_STATISTICS).exists()
