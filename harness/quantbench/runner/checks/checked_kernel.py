"""Where a case is checked: before it is timed, on every sample, and afterwards."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import KernelFault, is_refusal
from quantbench.kernels.registry import Call
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Inputs, Trial
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.evidence import MOST_WEIGHT_BYTES, Evidence, WrongResult
from quantbench.runner.checks.margins import GuardedInputs
from quantbench.runner.devices import Device
from quantbench.runner.timing.stopwatch import unhindered_clock
from quantbench.runner.timing.timers import Copies, Timer, Timing, make_timer, snapshot

_ROWS_COMPARED = 1024  # at a time, since each piece is copied to be shifted
_WARM_UP_SECONDS = 1.0


class CheckedKernel:
    """One prepared kernel at one M. No call of it goes unchecked."""

    def __init__(
        self, copies: Copies, operands: Operands, trials: Sequence[Trial], device: Device, timing: Timing
    ) -> None:
        self.copies = copies
        self._operands = operands
        self._first, self._timed, *self._after = (trial.on(device.torch_device) for trial in trials)
        if device.is_simulated:  # no cache is to be kept cold, so each variation runs once and not in every replay
            self._after[-1:-1] = self._timed.variations
            self._timed = replace(self._timed, variations=())
        self._held: list[Inputs] = []  # what the timed buffers have held
        self._device = device
        self._timing = timing
        self.rel_error = 0.0  # the largest so far
        self._passed: tuple[Trial | None, int, Any] = None, 0, None  # the last output that was checked in full

    def check_before_timing(self) -> None:
        """Also the warm-up: every copy is called before any is timed."""
        first, second = self._first, self._timed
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

    def sample(self, when: str = "while being timed", around: AbstractContextManager | None = None) -> float:
        """Seconds for one call, whose output is checked off the clock. `check_before_timing` sets its input."""
        timer = self.timer
        with around or nullcontext():
            seconds, output = timer.sample()
        trial = (self._timed, *self._timed.variations)[self.timer.sampled_variation]
        self._check_output(trial, self.timer.sampled_copy, output, when)
        return seconds

    @property
    def timed_call(self) -> Callable[[], object]:
        return partial(self.copies.current, *self._buffers.tensors)

    def check_after_timing(self) -> None:
        massive, *plain, padded = self._after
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
        if self._device.is_simulated:  # its warm-up is then the same launch as the first check, and is run once
            return GuardedInputs(self._first.inputs, self._device.torch_device)
        # They start with values that no trial has, so that a graph which replays nothing is wrong at once.
        unseen = tuple(tensor.flip(-1) if tensor.is_floating_point() else tensor for tensor in self._first.inputs)
        return GuardedInputs(unseen, self._device.torch_device)

    @cached_property
    def timer(self) -> Timer:
        buffers, place = self._buffers.tensors, self._device.torch_device
        varied = [(buffers[0], *GuardedInputs(trial.inputs[1:], place).tensors) for trial in self._timed.variations]
        # A stamp keeps a kernel from remembering its answer. That gains nothing where nothing is timed.
        stamp = (lambda *_: None) if self._device.is_simulated else self._operands.stamp
        return make_timer(self._device, self.copies, buffers, self._timing, stamp, varied)

    def _go_through_variations(self) -> None:
        """On every copy if there is time, so that no timed call is the first to reach a part of the operands."""
        count, deadline = 1 + len(self._timed.variations), unhindered_clock() + _WARM_UP_SECONDS
        for turn in range(count * len(self.copies.calls)):
            if turn >= count and unhindered_clock() > deadline:
                break
            self.sample("while warming up")

    def _check_timed_path(self, trial: Trial, when: str) -> None:
        if not any(inputs is trial.inputs for inputs in self._held):
            self._held.append(trial.inputs)
        outputs = self.timer.outputs(trial.inputs)
        _require_untouched(self._buffers, trial, when)
        for index, output in enumerate(outputs):
            self._check_output(trial, self.timer.copy_of_output(index), output, when)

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
            make = partial(self._operands.copy, number=number)
            earlier = [inputs for inputs in self._held if inputs is not trial.inputs and len(inputs[0]) == trial.rows]
            is_small = self._operands.stored_bytes <= MOST_WEIGHT_BYTES
            raise WrongResult(message, Evidence(own, make if is_small else None, earlier, output)) from None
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
