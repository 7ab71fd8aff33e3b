"""In the worker: giving a probe's feeds to a kernel, and telling its faults from its refusals."""

import dis
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantbench.errors import DeviceLost, InputError, KernelFault, NotSimulated, Unsupported, first_line, is_refusal
from quantbench.kernels.registry import Call
from quantbench.operations.memory import host_bytes
from quantbench.operations.probe import PILOT_SHARE, Feed, ProbeKind
from quantbench.operations.trial import Inputs
from quantbench.phrases import figure
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.evidence import Evidence, WrongResult
from quantbench.runner.checks.margins import GuardedInputs
from quantbench.runner.devices import Device
from quantbench.runner.timing.timers import CACHE_PASSES, Copies, Timing, make_timer, snapshot
from quantbench.runner.worker.child import describe_error, is_kernels_frame

_MOST_SECONDS = 30  # that a far feed may take, by its pilot
_SHARE_OF_MEMORY = 2 / 3
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|bad_alloc")
_OF_STRIDES = re.compile(r"contiguous|stride")

Context = Callable[[], AbstractContextManager[object]]


class _NoRoom(Unsupported):
    pass


@dataclass(frozen=True)
class Feeder:
    """Its methods return what they could not check, in words that follow the kernel's name."""

    prepare: Callable[[object], Call]
    own_call: Call
    own_operands: Callable[[torch.device], object]  # what that was prepared from
    device: Device
    timing: Timing
    running: Context  # around the kernel's code. It turns any error into one of ours
    last_blocks_only: Context | None = None  # on a simulated GPU, which cannot write gigabytes

    def check(self, feed: Feed, kind: ProbeKind) -> list[str]:
        if kind == "far" and (obstacle := self._obstacle_in_pilot(feed)):
            return [f"was not checked on {feed.what}: {obstacle}"]
        try:
            self._run(feed, takes_any_refusal=kind != "check")
        except (NotSimulated, DeviceLost):
            raise
        except _NoRoom:
            return [f"was not checked on {feed.what}: there is no room for it in memory"]
        except (KernelFault, Unsupported) as error:
            return self._after_failure(feed, kind, error)
        return []

    def _after_failure(self, feed: Feed, kind: ProbeKind, error: Exception) -> list[str]:
        if kind != "far" and feed.control and (obstacle := self._obstacle(feed.control())):
            return (
                self.check(feed.fallback(), kind) if feed.fallback else [f"was not checked on {feed.what}: {obstacle}"]
            )
        gaps = [gap for part in feed.parts() for gap in self.check(part, kind)] if feed.parts else []
        if isinstance(error, KernelFault):
            raise error
        return gaps or [f"refuses {feed.what}: {first_line(error)}"]

    def _obstacle(self, control: Feed) -> str | None:
        try:
            self._run(control, takes_any_refusal=True)
        except DeviceLost:
            raise
        except Unsupported as refusal:
            return f"it refuses {control.what} ({first_line(refusal)})"
        except KernelFault:
            return f"it fails on {control.what}, which is no size of this case"
        return None

    def _obstacle_in_pilot(self, feed: Feed) -> str | None:
        """A kernel may expand or copy all that it is given. The system would then end this process, or another."""
        assert feed.control
        pilot = feed.control()
        if self._obstacle(pilot):  # which also compiles it
            return "it does not take that size"
        if self.device.is_gpu and not self.device.is_simulated:
            return None
        operands = pilot.make(self.device.torch_device) if pilot.make else None
        before, start = _peak_bytes(reset=True), time.process_time()
        with self.running():
            call = self.prepare(operands)
            seconds = time.process_time() - start
            if not feed.has_small_calls:
                self._outputs_checked(pilot, call, [])
        if feed.has_many_rows and not self.device.is_gpu:
            seconds = time.process_time() - start
        if (needed := (_peak_bytes() - before) * PILOT_SHARE) > (room := _SHARE_OF_MEMORY * host_bytes()):
            return f"it would need {figure(needed / 1e9)} GB, and there is room for {figure(room / 1e9)}"
        return f"it would take over {_MOST_SECONDS} s" if seconds * PILOT_SHARE > _MOST_SECONDS else None

    def _run(self, feed: Feed, takes_any_refusal: bool) -> None:
        fed: list[Evidence] = []
        try:
            with self.running(), _as_refusals(takes_any_refusal):
                call = self.prepare(feed.make(self.device.torch_device)) if feed.make else self.own_call
                self._outputs_checked(feed, call, fed)
        except DeviceLost as fault:
            raise DeviceLost(f"{fault}\nThat was on {feed.what}") from None
        except (KernelFault, InputError) as fault:
            where = [] if feed.what in str(fault) else [f"That was on {feed.what}"]
            message = "\n".join(filter(None, [str(fault), *where, feed.advice]))
            raise WrongResult(message, fed[-1] if fed else self._evidence(feed, 0)) from None

    def _outputs_checked(self, feed: Feed, call: Call, fed: list[Evidence]) -> None:
        """`fed` gains each call as it starts."""
        run: Callable[[Inputs], object] = partial(_on_new_tensors, call, feed, self.device.torch_device)
        if feed.in_place:
            run = self._on_the_same_tensors(call, [*feed.earlier, feed.trials[0].inputs][0])
        for inputs in feed.earlier:
            run(inputs)
        for step, trial in enumerate(feed.trials):
            fed.append(evidence := self._evidence(feed, step))
            if feed.has_many_rows and self.last_blocks_only:
                with self.last_blocks_only():  # only an access that strays can show
                    run(trial.inputs)
                continue
            evidence.output = run(trial.inputs)
            when = f"on {feed.what}" + (f", in call {step + 1}" if feed.in_place and step else "")
            check_output(trial, evidence.output, when)

    def _on_the_same_tensors(self, call: Call, first: Inputs) -> Callable[[Inputs], object]:
        copies = Copies(lambda _: call, CACHE_PASSES * self.device.cache_bytes, self.device, hot=False)
        buffers = GuardedInputs(first, self.device.torch_device)
        timer = make_timer(self.device, copies, buffers.tensors, self.timing)
        return lambda values: timer.outputs(values)[0]

    def _evidence(self, feed: Feed, step: int) -> Evidence:
        trial, make = feed.trials[step], feed.make or self.own_operands
        earlier = [*feed.earlier, *(before.inputs for before in feed.trials[:step])] if feed.in_place else []
        is_whole = len(trial.inputs[0]) == trial.rows and not feed.has_many_rows
        return Evidence(trial, make if is_whole else None, earlier)


def _on_new_tensors(call: Call, feed: Feed, place: torch.device, values: Inputs) -> object:
    first, *others = GuardedInputs(values, place).tensors
    output = call(feed.present(first), *others)
    return snapshot(feed.judged(output)) if isinstance(output, Tensor) and output.ndim else output


@contextmanager
def as_kernel_faults() -> Iterator[None]:
    try:
        yield
    except (KernelFault, Unsupported, InputError):
        raise
    except Exception as error:
        raise KernelFault(describe_error(error)) from None


@contextmanager
def _as_refusals(takes_any: bool) -> Iterator[None]:
    try:
        yield
    except (KernelFault, Unsupported):
        raise
    except BaseException as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(first_line(error)):
            raise _NoRoom from None
        if is_refusal(error) or (takes_any and _is_deliberate(error)):
            raise Unsupported(first_line(error)) from None
        raise


def _is_deliberate(error: BaseException) -> bool:
    """A `raise` or an `assert` in the kernel's own Python, or the check of strides that C++ has."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_its_own = last.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "triton")
    is_its_own = is_its_own and is_kernels_frame(traceback.format_tb(last)[0])
    return isinstance(error, Exception) and ((is_raised and is_its_own) or bool(_OF_STRIDES.search(str(error))))


def _peak_bytes(reset: bool = False) -> int:
    with suppress(OSError):
        if reset:
            Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return 0
