"""pytest's side: taking a case through a worker, and finding out whose fault it was when the worker is lost."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantbench.errors import KernelFault, first_line
from quantbench.files.cache import stand_ins_for_unwritable_caches
from quantbench.kernels.registry import Declaration
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, usable_cores
from quantbench.runner.suite.worker import Runner
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelLibrary, ask_for_declarations, library_settings
from quantbench.runner.worker.parent import SETUP_TIMEOUT, Child, ChildLost, Message, seconds_for

Ask = Callable[..., Message]  # (step, **arguments) -> the runner's reply

_MEMORY_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


def setup_arguments(case: Case, device: Device, timing: Timing, batches: Sequence[int], cores: int) -> Message:
    plain = {"case": asdict(case.address), "device": asdict(device), "timing": asdict(timing)}
    return plain | {"batches": list(batches), "cores": cores}


class KernelWorker:
    """One long-lived process, started again when it is lost. `in_process` runs the same steps here instead."""

    def __init__(self, files: Sequence[Path], timing: Timing, case_timeout: float, in_process: bool = False) -> None:
        self._timing, self._timeout = timing, case_timeout + timing.max_seconds
        self.complaints: list[str] = []  # of faults that belong to no one case
        if in_process:
            os.environ.update(stand_ins_for_unwritable_caches())
        self._runner = Runner(KernelLibrary(**library_settings(files))) if in_process else None
        self._child = Child("the kernel's process", f"{__package__}.worker", library_settings(files), echo=True)
        self._environment: dict[str, str] = {}
        self._last: Case | None = None
        self._outsiders: dict[str, None] = {}  # those that have run in this process

    def declarations(self) -> list[Declaration]:
        return ask_for_declarations(self._ask)

    @contextmanager
    def opened(self, case: Case, device: Device, batches: Sequence[int], evidence: str | None = None) -> Iterator[Ask]:
        """The case's kernel, prepared. Ask for the runner's steps, and afterwards for its `findings`."""
        self._clear_up_before(case)
        steps: list[tuple[str, Message]] = []

        def ask(step: str, **arguments: Any) -> Message:
            steps.append((step, arguments))
            suspects = [name for name in self._outsiders if name != case.kernel.name]
            try:
                return self._ask(step, **arguments)
            except KernelFault as fault:
                if not (suspects and _may_be_anothers(fault, case)):
                    raise
                return self._again_in_a_new_process(steps, case, suspects, fault)
            finally:
                if self._child.is_running and not case.kernel.is_built_in:
                    self._outsiders[case.kernel.name] = None

        ask("load", kernel=case.kernel.key)
        ask("set_up", **setup_arguments(case, device, self._timing, batches, usable_cores()))
        ask("prepare", evidence=evidence)
        try:
            yield ask
        except BaseException:
            if self._runner or self._child.is_running:
                with suppress(KernelFault):
                    self._ask("close")
            raise
        ask("close")

    def timed_call(self) -> Callable[[], object]:
        """Of the open case, for a profiler. Only in this process."""
        assert self._runner
        return self._runner.timed_call()

    def close(self) -> None:
        self._child.close()

    def _ask(self, step: str, **arguments: Any) -> Message:
        if self._runner:
            return self._runner.handle({"do": step, **arguments})
        if not self._child.is_running:
            self._outsiders.clear()
            self._environment = _environment()
            self._child.ask(SETUP_TIMEOUT, do="start")
        try:
            return self._child.ask(seconds_for(step, self._timeout), do=step, **arguments)
        except ChildLost as lost:
            if lost.status is None:
                lost.args = (f"{lost}\nit hung, or needs a longer --case-timeout",)
            raise

    def _clear_up_before(self, case: Case) -> None:
        last, self._last = self._last, case
        if self._environment != _environment():  # a test has set a variable, which its kernel may read
            self._child.stop()
        is_new = last and (last.kernel, last.problem) != (case.kernel, case.problem)
        if last and is_new and not last.kernel.is_built_in and self._child.is_running:
            try:
                if self._ask("release")["is_busy"]:
                    self._child.stop()
            except KernelFault as fault:
                self.complaints.append(f"after {last.id}, as the kernel was freed, {first_line(fault)}")
        if not self._child.is_running:
            self._outsiders.clear()
        self._child.forget_output()

    def _again_in_a_new_process(
        self, steps: list[tuple[str, Message]], case: Case, suspects: list[str], fault: KernelFault
    ) -> Message:
        self._child.stop()
        self._child.forget_output()
        reply = [self._ask(step, **arguments) for step, arguments in steps][-1]
        self.complaints.append(
            f"{case.id} failed after {', '.join(suspects)} had run in its process ({first_line(fault)}), and not in a "
            "new one: run those kernels alone, and look for a stray write or a patched library"
        )
        return reply


def _may_be_anothers(fault: KernelFault, case: Case) -> bool:
    """Damaged memory shows later. An outsider's wrong answer is never tried again, or a race could pass."""
    return fault.status in _MEMORY_FAULTS if isinstance(fault, ChildLost) else case.kernel.is_built_in


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
