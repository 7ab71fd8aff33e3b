"""One prepared kernel at one M: checked, timed, and checked again."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import KernelFault, is_refusal
from quantbench.kernels.registry import Call
from quantbench.operations.inputs import Draw, Kind
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Arithmetic, Trial
from quantbench.results.record import MachineState
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.evidence import WrongResult
from quantbench.runner.checks.margins import GuardedInputs
from quantbench.runner.devices import Device
from quantbench.runner.timing.clocks import read_clocks, summarize
from quantbench.runner.timing.stopwatch import read_usage, unhindered_clock
from quantbench.runner.timing.timers import Copies, Timer, Timing, collect, make_timer, noise, snapshot, undisturbed
from quantbench.runner.timing.yardsticks import Yardsticks

RAGGED_SIZES = (2, 3, 17, 65)

_KINDS: tuple[Kind, ...] = ("plain", "outliers", "massive", "padded")
_ROWS_COMPARED = 1024  # at a time, since each piece is copied to be shifted
_RAGGED_PERIOD = 7  # longer ones repeat their rows, at a distance that divides no tile
_SPIN_SECONDS = 0.3
_WARM_UP_SECONDS = 1.0
_CLOCK_TICK_SECONDS = 0.01


def draw_trials(
    operands: Operands, arithmetic: Arithmetic, sizes: Sequence[int], ragged: Sequence[int] = ()
) -> dict[int, list[Trial]]:
    """For each of `sizes`, two trials for before timing and the rest for after. For each of `ragged`, one."""
    draws = {
        rows: [Draw(min(rows, _RAGGED_PERIOD) if operands.can_repeat_rows else rows, "plain", rows)] for rows in ragged
    }
    for rows in sizes:
        # Outliers expose the channels they are in, and hide the others.
        draws[rows] = [Draw(operands.distinct_rows(kind, rows), kind) for kind in _KINDS]
        if rows == 1:  # its one row is then the padding
            draws[rows].insert(-1, Draw(rows, "plain", 1))
    # Sizes that repeat the same few rows share their reference.
    inputs = {draw: operands.draw(draw, arithmetic) for draw in dict.fromkeys(chain(*draws.values()))}
    varied = {rows: operands.variations(inputs[draws[rows][1]]) for rows in sizes}
    drawn = iter(operands.trials(list(chain(inputs.values(), *varied.values())), arithmetic))
    answered = {draw: next(drawn) for draw in inputs}
    trials = {rows: [answered[draw] for draw in each] for rows, each in draws.items()}
    for rows in varied:
        trials[rows][1] = replace(trials[rows][1], variations=tuple(next(drawn) for _ in varied[rows]))
        trials[rows] = [
            trial.shuffled(rows, replace(draw, rows=rows).generator()) if trial.rows < rows else trial
            for trial, draw in zip(trials[rows], draws[rows], strict=True)
        ]
        if trials[rows][2].magnitude.max() > torch.finfo(arithmetic.dtype).max / 4:  # no kernel could hold the answer
            trials[rows][2] = trials[rows][0]
    return trials | {rows: [trials[rows][0].repeated(rows)] for rows in ragged}


def prepare_copies(prepare: Callable[[object, str], Call], operands: Operands, device: Device, hot: bool) -> Copies:
    def prepare_one(number: int) -> Call:
        # A copy each, so that no two share memory and none can alter the reference's.
        call = prepare(operands.copy(device.torch_device, number), str(device.target))
        if not callable(call):
            raise KernelFault(f"the kernel returned {type(call).__name__}: return the function of x to be timed")
        return call

    return Copies(prepare_one, operands.bytes_between_reads, device, hot)


def is_over_threads(busy_seconds: float, wall_seconds: float, threads: int) -> bool:
    return busy_seconds > wall_seconds * (threads + 0.25) + _CLOCK_TICK_SECONDS


def too_many_threads(busy_seconds: float, wall_seconds: float, threads: int) -> KernelFault:
    return KernelFault(
        f"the kernel kept {busy_seconds / wall_seconds:.1f} cores busy, and --threads is {threads}: "
        "size its thread pool by torch.get_num_threads()"
    )


@dataclass(frozen=True)
class Measurement:
    samples: list[float]  # seconds
    state: MachineState = field(default_factory=MachineState)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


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
        start = read_usage()
        samples = collect(partial(sample_beside, yardsticks), timing)
        usage = read_usage().since(start)
        if not is_over_threads(usage.process_on_core, usage.wall, timing.threads):
            levelled_noise, waited = noise(yardsticks.levelled(samples)), usage.waited / usage.wall
            state = MachineState(yardsticks.beside(samples), waited, levelled_noise, waits_left_out=True)
            return Measurement(samples, state)
    raise too_many_threads(usage.process_on_core, usage.wall, timing.threads)


class PreparedKernel:
    def __init__(
        self, copies: Copies, operands: Operands, trials: Sequence[Trial], device: Device, timing: Timing
    ) -> None:
        self.copies = copies
        self._operands = operands
        self._trials = [trial.on(device.torch_device) for trial in trials]
        self._device = device
        self._timing = timing
        self.rel_error = 0.0  # the largest so far
        self._passed: tuple[Trial | None, int, Any] = None, 0, None  # the last output that was checked in full

    def check_before_timing(self) -> None:
        """Also the warm-up: every copy is called before any is timed."""
        first, second = self._trials[:2]
        self._check_timed_path(first, "before timing")
        if self.copies.spare:
            self._check_call(self.copies.spare, 1, first, "before timing, on a second copy")
        self._check_timed_path(second, "before timing, on new values in the same buffer")
        if second.variations and not self.copies.hot:
            self._go_through_variations()
        if self._device.is_gpu or (second.variations and self.copies.all_used):
            return  # on a GPU, one pass runs every copy
        deadline = unhindered_clock() + self._timing.max_seconds / 4
        for turn in range(1, len(self.copies.calls)):
            if turn > 1 and self.copies.all_used and unhindered_clock() > deadline:
                break
            self.copies.advance()
            self._check_timed_path(second, "while warming up")

    def time(self) -> Measurement:
        """Call after `check_before_timing`, whose last input is the one that is timed."""
        return take_samples(partial(undisturbed, self.sample, self._timer), self._device, self._timing)

    def sample(self, when: str = "while being timed") -> float:
        """Seconds for one call, whose output is checked off the clock."""
        seconds, output = self._timer.sample()
        trial = (self._trials[1], *self._trials[1].variations)[self._timer.sampled_variation]
        self._check_output(trial, self._timer.sampled_copy, output, when)
        return seconds

    @property
    def timed_call(self) -> Callable[[], object]:
        return partial(self.copies.current, *self._buffers.tensors)

    def check_after_timing(self) -> None:
        massive, *plain, padded = self._trials[2:]
        self._check_timed_path(massive, f"after timing, on {self._operands.massive_input}")
        for trial in plain:
            self.check_once(trial, "after timing, on a new buffer")
        self.check_once(padded, f"after timing, on a new buffer with {self._operands.padded_input}")

    def check_ragged(self, trials: Sequence[Trial]) -> None:
        """They are no part of this case's error, and a kernel may refuse any of them."""
        rel_error = self.rel_error
        for trial in trials:
            when = f"at M={trial.rows}, which is checked beside the timed sizes"
            try:
                self.check_once(trial, when)
            except BaseException as error:
                if is_refusal(error):
                    continue
                error.add_note(f"That was {when}. To refuse an M, raise quantbench.Unsupported")
                raise
        self.rel_error = rel_error

    def check_once(self, trial: Trial, when: str) -> None:
        self._check_call(self.copies.current, self.copies.number, trial, when)

    @cached_property
    def _buffers(self) -> GuardedInputs:
        # They start with values that no trial has, so that a graph which replays nothing is wrong at once.
        unseen = tuple(each.flip(-1) if each.is_floating_point() else each for each in self._trials[0].inputs)
        return GuardedInputs(unseen, self._device.torch_device)

    @cached_property
    def _timer(self) -> Timer:
        buffers, place = self._buffers.tensors, self._device.torch_device
        varied = [(buffers[0], *GuardedInputs(each.inputs[1:], place).tensors) for each in self._trials[1].variations]
        return make_timer(self._device, self.copies, buffers, self._timing, self._operands.stamp, varied)

    def _go_through_variations(self) -> None:
        """On every copy if there is time, so that no timed call is the first to reach a part of the operands."""
        count, deadline = 1 + len(self._trials[1].variations), unhindered_clock() + _WARM_UP_SECONDS
        for turn in range(count * len(self.copies.calls)):
            if turn >= count and unhindered_clock() > deadline:
                break
            self.sample("while warming up")

    def _check_timed_path(self, trial: Trial, when: str) -> None:
        outputs = self._timer.outputs(trial.inputs)
        _require_untouched(self._buffers, trial, when)
        for index, output in enumerate(outputs):
            self._check_output(trial, self._timer.copy_of_output(index), output, when)

    def _check_call(self, call: Call, number: int, trial: Trial, when: str) -> None:
        inputs = GuardedInputs(trial.inputs, self._device.torch_device)
        output = snapshot(call(*inputs.tensors))
        _require_untouched(inputs, trial, when)
        self._check_output(trial, number, output, when)

    def _check_output(self, trial: Trial, number: int, output: object, when: str) -> None:
        """`number` is that of the copy which gave it."""
        if isinstance(output, Tensor) and output.device != (place := self._buffers.tensors[0].device):
            raise KernelFault(f"wrong result {when}: it is on {output.device}, and x is on {place}")
        # Equal to an output that passed is the usual case, and far quicker to establish.
        if self._equals_passed(trial, number, output):
            return
        self._passed = None, 0, None  # a prefill's is large
        own = self._of_copy(trial, number)
        try:
            self.rel_error = max(self.rel_error, check_output(own, output, when))
        except KernelFault as fault:
            message = str(fault) + self._sharing_hint(trial, number, output)
            raise WrongResult(message, own, output, self._operands, number) from None
        self._passed = trial, number, snapshot(output)

    def _equals_passed(self, trial: Trial, number: int, output: object) -> bool:
        passed_on, passed_by, passed = self._passed
        if not (passed_on is trial and isinstance(output, Tensor)):
            return False
        if (output.dtype, output.shape) != (passed.dtype, passed.shape):
            return False
        pieces = zip(output.split(_ROWS_COMPARED), passed.split(_ROWS_COMPARED), strict=True)
        return all(torch.equal(new, self._shifted(old, number - passed_by)) for new, old in pieces)

    def _shifted(self, output: Tensor, steps: int) -> Tensor:
        return self._operands.shifted(output, steps) if steps else output

    def _of_copy(self, trial: Trial, number: int) -> Trial:
        return replace(
            trial, expected=self._shifted(trial.expected, number), magnitude=self._shifted(trial.magnitude, number)
        )

    def _sharing_hint(self, trial: Trial, number: int, output: object) -> str:
        for other in {0, max(1, len(self.copies.calls) - 1)} - {number}:
            with suppress(KernelFault):
                check_output(self._of_copy(trial, other), output)
                return (
                    "\nthat is the right answer for another copy: each call of your function must keep its own weights"
                )
        return ""


def _require_untouched(inputs: GuardedInputs, trial: Trial, when: str) -> None:
    if not inputs.hold(trial.inputs):
        raise KernelFault(f"the kernel changed its input {when}: work on a copy of x")
    if not inputs.margins_are_intact:
        raise KernelFault(f"the kernel wrote just outside its input {when}: mask the edge")
