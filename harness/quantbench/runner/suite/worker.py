"""The worker's side: it takes one case at a time through its steps, as it is told to."""

import ctypes
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict

from quantbench.errors import CoresBusy
from quantbench.runner.case_loader import Workbench
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.checks.evidence import saving_evidence
from quantbench.runner.devices import Device
from quantbench.runner.recording import Findings
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelLibrary
from quantbench.runner.worker.parent import Message, serve

_IDLE_PAUSES = (0.02, 0.3, 0.05)  # the idle threads of a library spin for a moment


class Runner:
    """Each public method but `handle` is a step. Only `prepare` and those after it run a kernel's code."""

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._workbench: Workbench | None = None
        self._opened = ExitStack()
        self._evidence: str | None = None

    def handle(self, request: Message) -> Message:
        step: Callable[..., Message | None] = getattr(self, request.pop("do"))
        with saving_evidence(self._evidence), ExitStack() as on_failure:
            on_failure.push(lambda *error: self._opened.__exit__(*error))
            reply = step(**request)
            on_failure.pop_all()
        return reply or {}

    def start(self) -> None:
        """Answers once our own imports are done."""

    def declarations(self) -> Message:
        return self._library.declarations()

    def load(self, kernel: str) -> None:
        self._library.named(kernel)

    def set_up(self, case: Message, device: Message, timing: Message, batches: list[int], cores: int) -> None:
        self._workbench = self._workbench or Workbench(Timing(**timing), batches, cores)
        self._kernel = self._library.named(case["kernel"])
        self._case, self._device = CaseAddress(**case).resolve(self._kernel), Device(**device)
        self._library.load_backend(self._kernel)
        self._workbench.operands(self._case).require_room(self._device.torch_device)
        self._workbench.trials(self._case)

    def prepare(self, evidence: str | None = None) -> None:
        """`evidence` is the file for the tensors of a check that fails."""
        assert self._workbench
        self._evidence = evidence
        self._opened.enter_context(self._library.running(self._kernel))
        prepared = self._workbench.prepared(self._case, self._kernel.prepare, self._device)
        self._prepared = self._opened.enter_context(prepared)

    def check_before_timing(self) -> None:
        self._prepared.check_before_timing()

    def time(self) -> Message:
        try:
            return asdict(self._prepared.time())
        except CoresBusy:
            self.check_after_timing()  # a wrong kernel must still fail
            raise

    def check_after_timing(self) -> None:
        assert self._workbench
        self._prepared.check_after_timing()
        self._workbench.check_ragged(self._case, self._prepared)

    def timed_call(self) -> Callable[[], object]:
        """No step, since it cannot be sent."""
        return self._prepared.timed_call

    def close(self) -> None:
        self._opened.close()
        if prepared := vars(self).pop("_prepared", None):  # it would keep the copies alive beside the next kernel's
            self._rel_error, self._copy_count = prepared.rel_error, len(prepared.copies.calls)
            self._was_flushed = prepared.copies.evict is not None
        del prepared
        if not self._kernel.is_built_in:
            _walk_the_heap()

    def findings(self, seconds: float) -> Message:
        """After `close`."""
        assert self._workbench
        case, operands = self._case, self._workbench.operands(self._case)
        ceiling = self._workbench.ceiling(case, self._device, seconds)
        work = operands.bytes_and_flop(case.rows, case.kernel.dtype_on(case.target))
        own = self._rel_error, operands.format_error, operands.bits_per_weight, *work, self._copy_count
        read = self._workbench.bare_read(self._device, work[0])
        compute = self._workbench.compute_ceiling(case, self._device, work[1] / max(seconds, 1e-12) / 1e12)
        return asdict(Findings(*own, ceiling.gbps, ceiling.probe, read, *compute, self._was_flushed))

    def release(self) -> Message:
        """Lets go of the kernel, and says whether it has left a thread at work."""
        if self._workbench:
            self._workbench.release()
        _walk_the_heap()
        return {"is_busy": all(map(_is_busy_while_asleep, _IDLE_PAUSES))}


def _is_busy_while_asleep(seconds: float) -> bool:
    start = time.process_time()
    time.sleep(seconds)
    return time.process_time() - start > seconds / 10


def _walk_the_heap() -> None:
    """glibc then aborts over much of what a stray write has damaged: now, and not in a later kernel's case."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    serve(lambda **settings: Runner(KernelLibrary(**settings)).handle)
