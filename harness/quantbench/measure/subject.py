"""One prepared kernel at one M: checked, timed, and checked again."""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.formats.dense import DenseWeight
from quantbench.formats.linear import Linear, Part
from quantbench.kernels.registry import Call, Kernel
from quantbench.measure.accuracy import Trial, make_trials
from quantbench.measure.clocks import read_clocks, summarize
from quantbench.measure.devices import Device
from quantbench.measure.inputs import draw_input, settle
from quantbench.measure.timers import (
    Copies,
    Timer,
    Timing,
    collect,
    make_timer,
    noise,
    seconds_waited_for_a_core,
    snapshot,
)
from quantbench.measure.yardsticks import Yardsticks

# Two inputs before timing and two after. Outliers expose the channels they are in, and hide the others.
_HAS_OUTLIERS = (False, True, True, False)


_SPIN_SECONDS = 0.3
_CLOCK_TICK_SECONDS = 0.01


def draw_trials(
    layer: Linear, dtype: torch.dtype, activations: str | None, rows_by_batch: Mapping[int, int]
) -> dict[int, list[Trial]]:
    """Four trials for each batch size. They are seeded, so a failure repeats."""
    inputs = []
    for batch, rows in rows_by_batch.items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{batch} {layer.in_features}".encode()))
        for outliers in _HAS_OUTLIERS:
            x = draw_input(rows, layer.in_features, dtype, outliers, generator)
            inputs.append(settle(x, layer, activations, generator))
    trials = iter(make_trials(layer, inputs, activations))
    return {batch: [next(trials) for _ in _HAS_OUTLIERS] for batch in rows_by_batch}


def as_given_to(layer: Linear, dtype: torch.dtype) -> Linear:
    """A dense layer is cast to the kernel's dtype, so that its bytes are those that the kernel reads."""
    parts = []
    for part in layer.parts:
        weight = part.weight
        if isinstance(weight, DenseWeight):
            weight = DenseWeight.encode(weight.values.to(dtype), weight.scheme)
        parts.append(Part(weight, part.rotation, part.sections))
    return Linear(tuple(parts))


def weight_bytes(layer: Linear) -> int:
    return round(layer.bits_per_weight * layer.out_features * layer.in_features / 8)


def prepare_copies(kernel: Kernel, layer: Linear, device: Device, hot: bool) -> Copies:
    def prepare() -> Call:
        # A copy each, so that no two share memory and none can alter the reference's.
        call = kernel.prepare(layer.copy(device.torch_device), str(device.target))
        if not callable(call):
            raise KernelFault(f"{kernel.name} returned {type(call).__name__}: return the function of x to be timed")
        return call

    return Copies(prepare, weight_bytes(layer), device, hot)


def is_over_threads(busy_seconds: float, wall_seconds: float, threads: int) -> bool:
    return busy_seconds > wall_seconds * (threads + 0.25) + _CLOCK_TICK_SECONDS


def too_many_threads(busy_seconds: float, wall_seconds: float, threads: int) -> KernelFault:
    return KernelFault(
        f"the kernel kept {busy_seconds / wall_seconds:.1f} cores busy, and --threads is {threads}: "
        "size its thread pool by torch.get_num_threads()"
    )


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.process_time(), seconds_waited_for_a_core()


@dataclass(frozen=True)
class Measurement:
    samples: list[float]
    machine_state: dict[str, Any]  # for extra_info: the copies, and a GPU's clocks or a CPU's yardsticks


class Subject:
    def __init__(self, copies: Copies, trials: Sequence[Trial], device: Device, timing: Timing) -> None:
        self._copies = copies
        self._trials = trials
        self._device = device
        self._timing = timing
        self.rel_error = 0.0  # the largest so far
        self._passed: tuple[Trial | None, Any] = None, None

    def check_before_timing(self) -> None:
        """Also the warm-up: every copy is called before any is timed."""
        first, second = self._trials[:2]
        self._check_timed_path(first, "before timing")
        self._check_timed_path(second, "before timing, on new values in the same buffer")
        if self._device.is_gpu:
            return  # there, one pass runs every copy
        deadline = time.monotonic() + self._timing.max_seconds / 4
        for _ in self._copies.calls[1:]:
            if self._copies.all_used and time.monotonic() > deadline:
                break
            self._copies.advance()
            self._check_timed_path(second, "while warming up")

    def time(self) -> Measurement:
        """Call after `check_before_timing`, whose last input is the one that is timed."""
        state: dict[str, Any] = {"copies": len(self._copies.calls)}
        if self._device.is_gpu:
            before = read_clocks(self._device)
            samples = collect(self.sample, self._timing)
            return Measurement(samples, state | summarize(before + read_clocks(self._device)))
        # Twice, since the idle threads of an earlier step spin for a moment.
        for pause in (0, _SPIN_SECONDS):
            time.sleep(pause)
            yardsticks = Yardsticks(self._device.cache_bytes, self._timing.hot)
            start = _clocks()
            samples = collect(partial(self._sample_beside, yardsticks), self._timing)
            wall, busy, waited = (now - then for now, then in zip(_clocks(), start, strict=True))
            if not is_over_threads(busy, wall, self._timing.threads):
                state |= {"yardsticks": yardsticks.beside(samples), "waited": waited / wall}
                return Measurement(samples, state | {"levelled_noise": noise(yardsticks.levelled(samples))})
        raise too_many_threads(busy, wall, self._timing.threads)

    def sample(self) -> float:
        """Seconds for one call, whose output is checked off the clock."""
        seconds, output = self._timer.sample()
        self._check_output(self._trials[1], output, "while being timed")
        return seconds

    def _sample_beside(self, yardsticks: Yardsticks) -> float:
        seconds = self.sample()
        yardsticks.read()
        return seconds

    def check_after_timing(self) -> None:
        third, fourth = self._trials[2:]
        self._check_timed_path(third, "after timing, on new values in the same buffer")
        x = fourth.x.to(self._device.torch_device, copy=True)
        self._check(fourth, x, [snapshot(self._copies.current(x))], "after timing, on a new buffer")

    @cached_property
    def _timer(self) -> Timer:
        # The buffer starts with values that no trial has, so that a graph which replays nothing is wrong at once.
        return make_timer(self._device, self._copies, self._trials[0].x.flip(1), self._timing)

    def _check_timed_path(self, trial: Trial, when: str) -> None:
        self._check(trial, self._timer.x, self._timer.outputs(trial.x), when)

    def _check(self, trial: Trial, x: Tensor, outputs: Sequence[object], when: str) -> None:
        if not torch.equal(x.cpu(), trial.x):
            raise KernelFault(f"the kernel changed its input {when}: work on a copy of x")
        for output in outputs:
            self._check_output(trial, output, when)

    def _check_output(self, trial: Trial, output: object, when: str) -> None:
        if isinstance(output, Tensor) and output.device != self._timer.x.device:
            raise KernelFault(f"wrong result {when}: it is on {output.device}, and x is on {self._timer.x.device}")
        # Equal to an output that passed is the usual case, and far quicker to establish.
        passed_on, passed = self._passed
        if passed_on is trial and isinstance(output, Tensor) and torch.equal(output, passed):
            return
        self.rel_error = max(self.rel_error, trial.check(output, when))
        self._passed = trial, snapshot(output)
