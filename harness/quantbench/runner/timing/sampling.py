"""Where a case is timed: how many samples are taken, and what is noted beside them."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from quantbench.errors import KernelFault
from quantbench.results.record import MachineState
from quantbench.runner.devices import Device
from quantbench.runner.timing.clocks import read_clocks, summarize
from quantbench.runner.timing.stopwatch import read_usage, unhindered_clock
from quantbench.runner.timing.timers import Timer, Timing, undisturbed
from quantbench.runner.timing.yardsticks import Yardsticks

_SAMPLES_TO_JUDGE_NOISE = 10
_SPIN_SECONDS = 0.3
_CLOCK_TICK_SECONDS = 0.01


@dataclass(frozen=True)
class Measurement:
    samples: list[float]  # seconds
    state: MachineState = field(default_factory=MachineState)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def take_samples(sample: Callable[[], float], timer: Timer, device: Device, timing: Timing) -> Measurement:
    """`sample` uses `timer`. The machine's state is read beside it: a GPU's clocks, or a CPU's yardsticks."""
    sample = partial(undisturbed, sample, timer)
    if device.is_gpu:
        before = read_clocks(device)
        samples = collect(sample, timing)
        return Measurement(samples, summarize(before + read_clocks(device)))

    def sample_beside(yardsticks: Yardsticks) -> float:
        seconds = sample()
        yardsticks.read()
        return seconds

    # Twice, since the idle threads of an earlier step spin for a moment.
    for pause in (0, _SPIN_SECONDS):
        time.sleep(pause)
        yardsticks = Yardsticks(device.cache_bytes, timing.hot)
        start = read_usage()
        samples = collect(partial(sample_beside, yardsticks), timing)
        usage = read_usage().since(start)
        if not is_over_threads(usage.process_on_core, usage.wall, timing.threads):
            levelled_noise, waited = noise(yardsticks.levelled(samples)), usage.waited / usage.wall
            state = MachineState(yardsticks.beside(samples), waited, levelled_noise, waits_left_out=True)
            return Measurement(samples, state)
    raise too_many_threads(usage.process_on_core, usage.wall, timing.threads)


def collect(sample: Callable[[], float], timing: Timing, clock: Callable[[], float] = unhindered_clock) -> list[float]:
    """Sample until the noise target is met or the time is up, and never fewer than `min_samples` times."""
    samples: list[float] = []
    deadline = clock() + timing.max_seconds
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        while True:
            samples.append(sample())
            if len(samples) < timing.min_samples:
                continue
            is_due = len(samples) % _SAMPLES_TO_JUDGE_NOISE == 0
            if clock() >= deadline or (is_due and noise(samples) <= timing.noise_target):
                return samples
    finally:
        if was_collecting:
            gc.enable()


def noise(samples: Sequence[float]) -> float:
    """The standard error of the median over the median, from the median absolute deviation."""
    median = statistics.median(samples)
    deviation = 1.4826 * statistics.median(abs(sample - median) for sample in samples)
    return 1.2533 * deviation / math.sqrt(len(samples)) / median if median else math.inf


def is_over_threads(busy_seconds: float, wall_seconds: float, threads: int) -> bool:
    return busy_seconds > wall_seconds * (threads + 0.25) + _CLOCK_TICK_SECONDS


def too_many_threads(busy_seconds: float, wall_seconds: float, threads: int) -> KernelFault:
    return KernelFault(
        f"the kernel kept {busy_seconds / wall_seconds:.1f} cores busy, and --threads is {threads}: "
        "size its thread pool by torch.get_num_threads()"
    )
