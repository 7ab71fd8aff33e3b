"""The process that compiles or interprets.

Triton does one or the other in a process, never both. A crash in either then costs one case, not the run.
"""

import re
import traceback
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path

import torch
import triton

from quantbench.cases.case import Case, CaseAddress
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.registry import Call, Kernel
from quantbench.measure.devices import Device
from quantbench.measure.timers import Timing
from quantbench.measure.workbench import Latest, Workbench
from quantbench.offline.compiling import AbsentDevice, Recorder
from quantbench.offline.cpu_as_gpu import CpuAsGpu, answer_device_queries
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.targets import CPU
from quantbench.workers.library import KernelLibrary
from quantbench.workers.process import Message, describe_error, serve

_HOST = Device(CPU, "the host", "", cache_bytes=1, place="cpu")


class OfflineRunner(ABC):
    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._workbench = Workbench(Timing(hot=True), batches=[], setup_cores=1)

    def handle(self, request: Message) -> Message:
        address = CaseAddress(**request["case"])
        triton.runtime.driver.set_active(AbsentDevice(address.target))
        answer_device_queries(address.target)
        with CpuAsGpu():  # a file may ask about the device as it is imported
            kernel = self._library.named(address.kernel)
        if request["do"] == "set_up":
            self._case = address.resolve(kernel)
            try:
                self._workbench.operands(self._case)
            except InputError as error:  # a small problem that the format does not fit
                raise Unsupported(str(error)) from None
        if request["do"] != "run":
            return {}
        try:
            with self._library.running(kernel), torch.no_grad():
                return self._run(self._case, kernel)
        except (Unsupported, KernelFault, InputError):
            raise
        except Exception as error:
            raise self._explained(error) from None

    @abstractmethod
    def _run(self, case: Case, kernel: Kernel) -> Message: ...

    def _explained(self, error: Exception) -> Exception:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(self, Checker) and isinstance(cause, NotImplementedError):
            return Unsupported(f"Triton's interpreter cannot run it ({first_line(cause)})")
        if _wants_a_gpu(error):
            return Unsupported(f"its host code needs a real GPU ({first_line(error)})")
        return KernelFault(f"{type(cause).__name__}: {first_line(cause)}\n\n{describe_error(error)}")


class Compiler(OfflineRunner):
    def __init__(self, library: KernelLibrary) -> None:
        super().__init__(library)
        self._recorder = Recorder()
        self._prepared: Latest[Call] = Latest()

    def _run(self, case: Case, kernel: Kernel) -> Message:
        operands = self._workbench.operands(case)
        inputs = operands.draw(Draw(case.rows, "plain"), Arithmetic(kernel.dtype_on(case.target)))
        with CpuAsGpu():
            call = self._prepared.get(
                (case.problem, kernel, case.target),
                lambda: kernel.prepare(operands.copy(_HOST.torch_device), case.target),
            )
            self._recorder.launches.clear()  # those that prepare the weights are not the kernel's cost
            call(*inputs)
        _require_a_launch(bool(self._recorder.launches))
        return {"launches": list(map(asdict, dict.fromkeys(self._recorder.launches)))}


class Checker(OfflineRunner):
    def __init__(self, library: KernelLibrary) -> None:
        from quantbench.offline.interpreting import Interpreter

        super().__init__(library)
        self._interpreter = Interpreter()

    def _run(self, case: Case, kernel: Kernel) -> Message:
        def prepare(operands: object, _: str) -> Call:
            with CpuAsGpu():
                prepared = kernel.prepare(operands, case.target)

            def call(*inputs: torch.Tensor) -> torch.Tensor:
                with CpuAsGpu():
                    return prepared(*inputs)

            return call

        self._interpreter.launches = 0
        self._interpreter.random.seed(case.rows)
        with self._workbench.prepared(case, prepare, _HOST) as prepared:
            prepared.check_before_timing()
            prepared.check_after_timing()
        _require_a_launch(self._interpreter.launches > 0)
        return {"rel_error": prepared.rel_error}


def _require_a_launch(has_launched: bool) -> None:
    if not has_launched:
        raise Unsupported("it launches no Triton kernel")


def _wants_a_gpu(error: Exception) -> bool:
    """Raised outside Triton, by a line or with a message that speaks of the device."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(Path(frame.filename).is_relative_to(Path(triton.__file__).parent) for frame in frames):
        return False
    is_refusal = isinstance(error, AssertionError | RuntimeError | ImportError | OSError | ValueError)
    return is_refusal and bool(re.search(r"(?i)cuda|gpu|nvidia|cpu", f"{frames[-1].line} {error}"))


if __name__ == "__main__":
    serve(
        lambda **settings: (Checker if triton.knobs.runtime.interpret else Compiler)(KernelLibrary(**settings)).handle
    )
