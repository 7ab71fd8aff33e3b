"""One prepared kernel at one M: checked, timed, and checked again."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.kernels.registry import Call
from quantbench.measure.accuracy import check_output
from quantbench.measure.clocks import read_clocks, summarize
from quantbench.measure.devices import Device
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
from quantbench.operations.inputs import Draw
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Arithmetic, Inputs, Trial
from quantbench.records.record import MachineState

_SPIN_SECONDS = 0.3
_CLOCK_TICK_SECONDS = 0.01


def draw_trials(operands: Operands, arithmetic: Arithmetic, sizes: Sequence[int]) -> dict[int, list[Trial]]:
    """For each number of rows, two inputs for before timing and two for after."""

    def draws(rows: int) -> list[Draw]:
        # Outliers expose the channels they are in, and hide the others.
        return [Draw(rows, "plain"), Draw(rows, "outliers"), Draw(rows, "outliers", 1), Draw(rows, "plain", 1)]

    inputs = [operands.draw(draw, arithmetic) for rows in sizes for draw in draws(rows)]
    trials = iter(operands.trials(inputs, arithmetic))
    return {rows: [next(trials) for _ in draws(rows)] for rows in sizes}


def prepare_copies(prepare: Callable[[object, str], Call], operands: Operands, device: Device, hot: bool) -> Copies:
    def prepare_one() -> Call:
        # A copy each, so that no two share memory and none can alter the reference's.
        call = prepare(operands.copy(device.torch_device), str(device.target))
        if not callable(call):
            raise KernelFault(f"the kernel returned {type(call).__name__}: return the function of x to be timed")
        return call

    return Copies(prepare_one, operands.stored_bytes, device, hot)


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
    samples: list[float]  # seconds
    state: MachineState = field(default_factory=MachineState)


def take_samples(sample: Callable[[], float], device: Device, timing: Timing) -> Measurement:
    """With the machine's state beside them: a GPU's clocks, or a CPU's yardsticks."""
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
        start = _clocks()
        samples = collect(partial(sample_beside, yardsticks), timing)
        wall, busy, waited = (now - then for now, then in zip(_clocks(), start, strict=True))
        if not is_over_threads(busy, wall, timing.threads):
            state = MachineState(yardsticks.beside(samples), waited / wall, noise(yardsticks.levelled(samples)))
            return Measurement(samples, state)
    raise too_many_threads(busy, wall, timing.threads)


class PreparedKernel:
    def __init__(
        self, copies: Copies, operands: Operands, trials: Sequence[Trial], device: Device, timing: Timing
    ) -> None:
        self.copies = copies
        self._operands = operands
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
        for _ in self.copies.calls[1:]:
            if self.copies.all_used and time.monotonic() > deadline:
                break
            self.copies.advance()
            self._check_timed_path(second, "while warming up")

    def time(self) -> Measurement:
        """Call after `check_before_timing`, whose last input is the one that is timed."""
        return take_samples(self.sample, self._device, self._timing)

    def sample(self) -> float:
        """Seconds for one call, whose output is checked off the clock."""
        seconds, output = self._timer.sample()
        self._check_output(self._trials[1], output, "while being timed")
        return seconds

    def check_after_timing(self) -> None:
        third, fourth = self._trials[2:]
        self._check_timed_path(third, "after timing, on new values in the same buffer")
        inputs = self._on_device(fourth.inputs)
        self._check(fourth, inputs, [snapshot(self.copies.current(*inputs))], "after timing, on a new buffer")

    @cached_property
    def _timer(self) -> Timer:
        # The buffers start with values that no trial has, so that a graph which replays nothing is wrong at once.
        unseen = tuple(each.flip(-1) if each.is_floating_point() else each for each in self._trials[0].inputs)
        return make_timer(self._device, self.copies, self._on_device(unseen), self._timing, self._operands.stamp)

    def _on_device(self, inputs: Inputs) -> Inputs:
        return tuple(each.to(self._device.torch_device, copy=True) for each in inputs)

    def _check_timed_path(self, trial: Trial, when: str) -> None:
        self._check(trial, self._timer.inputs, self._timer.outputs(trial.inputs), when)

    def _check(self, trial: Trial, inputs: Inputs, outputs: Sequence[object], when: str) -> None:
        if not all(torch.equal(given.cpu(), drawn) for given, drawn in zip(inputs, trial.inputs, strict=True)):
            raise KernelFault(f"the kernel changed its input {when}: work on a copy of x")
        for output in outputs:
            self._check_output(trial, output, when)

    def _check_output(self, trial: Trial, output: object, when: str) -> None:
        if isinstance(output, Tensor) and output.device != (place := self._timer.inputs[0].device):
            raise KernelFault(f"wrong result {when}: it is on {output.device}, and x is on {place}")
        # Equal to an output that passed is the usual case, and far quicker to establish.
        passed_on, passed = self._passed
        if passed_on is trial and isinstance(output, Tensor) and torch.equal(output, passed):
            return
        self.rel_error = max(self.rel_error, check_output(trial, output, when))
        self._passed = trial, snapshot(output)
