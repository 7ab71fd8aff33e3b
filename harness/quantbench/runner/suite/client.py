"""In the parent: taking a case through a worker, and finding out whose fault it was when the worker is lost."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from quantbench.errors import KernelFault, first_line
from quantbench.files.cache import stand_ins_for_unwritable_caches
from quantbench.kernels.registry import Declaration
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, own_cores
from quantbench.runner.suite.requests import (
    CloseCase,
    ListKernels,
    LoadKernel,
    PrepareKernel,
    ReleaseKernel,
    SetUpCase,
    Start,
)
from quantbench.runner.suite.worker import SuiteWorker
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelFiles, KernelLibrary, declarations_from
from quantbench.runner.worker.messages import Reply, Request
from quantbench.runner.worker.parent import WorkerLost, WorkerProcess

_MEMORY_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class SuiteClient:
    """One long-lived worker, started again when it is lost. `in_process` runs the same steps here instead."""

    def __init__(
        self,
        files: Sequence[Path],
        timing: Timing,
        case_timeout: float,
        in_process: bool = False,
        process: WorkerProcess | None = None,
    ) -> None:
        self._timing, self._timeout = timing, case_timeout + timing.max_seconds
        self.complaints: list[str] = []  # of faults that belong to no one case
        if in_process:
            os.environ.update(stand_ins_for_unwritable_caches())
        self._worker_here = SuiteWorker(KernelLibrary(KernelFiles.of(files))) if in_process else None
        module = f"{__package__}.worker"
        self._process = process or WorkerProcess("the kernel's process", module, KernelFiles.of(files), echo=True)
        self._environment: dict[str, str] = {}
        self._case: Case | None = None  # the last that was opened
        self._asked: list[Request] = []  # about that case
        self._outsiders: dict[str, None] = {}  # those that have run in this process

    def declarations(self) -> list[Declaration]:
        return declarations_from(lambda: self._ask_once(ListKernels()))

    @contextmanager
    def opened(self, case: Case, device: Device, batches: Sequence[int], evidence: str | None = None) -> Iterator[None]:
        """Prepares the case's kernel. Inside, `ask` for its checks and samples, and afterwards for its metrics."""
        self._clear_up_before(case)
        self.ask(LoadKernel(case.kernel.key, case.kernel.is_built_in))
        self.ask(SetUpCase(case.address, device, self._timing, list(batches), own_cores()))
        self.ask(PrepareKernel(evidence))
        try:
            yield
        except BaseException:
            if self._worker_here or self._process.is_running:
                with suppress(KernelFault):
                    self._ask_once(CloseCase())
            raise
        self.ask(CloseCase())

    def ask(self, request: Request[Any, Reply]) -> Reply:
        """About the case that was opened last."""
        assert self._case
        kernel = self._case.kernel
        self._asked.append(request)
        suspects = [name for name in self._outsiders if name != kernel.name]
        try:
            return self._ask_once(request)
        except KernelFault as fault:
            if not (suspects and _may_be_anothers(fault, self._case)):
                raise
            return self._again_in_a_new_process(self._case, suspects, fault)
        finally:
            if self._process.is_running and not kernel.is_built_in:
                self._outsiders[kernel.name] = None

    def ask_prepared(
        self, case: Case, device: Device, batches: Sequence[int], evidence: str | None, request: Request[Any, Reply]
    ) -> Reply:
        """On its own, after the case: it may cost the process."""
        with self.opened(case, device, batches, evidence):
            return self.ask(request)

    def timed_call(self) -> Callable[[], object]:
        """Of the open case, for a profiler. Only in this process."""
        assert self._worker_here
        return self._worker_here.timed_call()

    def close(self) -> None:
        self._process.close()

    def _ask_once(self, request: Request[Any, Reply]) -> Reply:
        if self._worker_here:
            return self._worker_here.handle(request)
        if not self._process.is_running:
            self._outsiders.clear()
            self._environment = _environment()
            self._process.ask(Start(), self._timeout)
        try:
            return self._process.ask(request, self._timeout)
        except WorkerLost as lost:
            if lost.status is None:
                lost.args = (f"{lost}\nit hung, or needs a longer --case-timeout",)
            raise

    def _clear_up_before(self, case: Case) -> None:
        last, self._case, self._asked = self._case, case, []
        if self._environment != _environment():  # a test has set a variable, which its kernel may read
            self._process.stop()
        is_new = last and (last.kernel, last.problem) != (case.kernel, case.problem)
        if last and is_new and not last.kernel.is_built_in and self._process.is_running:
            try:
                if self._ask_once(ReleaseKernel()):  # it has left a thread at work
                    self._process.stop()
            except KernelFault as fault:
                self.complaints.append(f"after {last.id}, as the kernel was freed, {first_line(fault)}")
        if not self._process.is_running:
            self._outsiders.clear()
        self._process.forget_output()

    def _again_in_a_new_process(self, case: Case, suspects: list[str], fault: KernelFault) -> Any:
        """The reply to the last request."""
        self._process.stop()
        self._process.forget_output()
        reply = [self._ask_once(request) for request in self._asked][-1]
        self.complaints.append(
            f"{case.id} failed after {', '.join(suspects)} had run in its process ({first_line(fault)}), and not in a "
            "new one: run those kernels alone, and look for a stray write or a patched library"
        )
        return reply


def _may_be_anothers(fault: KernelFault, case: Case) -> bool:
    """Damaged memory shows later. An outsider's wrong answer is never tried again, or a race could pass."""
    return fault.status in _MEMORY_FAULTS if isinstance(fault, WorkerLost) else case.kernel.is_built_in


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
