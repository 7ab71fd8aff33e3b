"""In the worker's process: it compiles, or it interprets, or it runs Triton's compiled code.

Triton either compiles or interprets in a process, never both. A crash then costs one case, not the run.
"""

import re
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import triton
from triton.runtime.errors import InterpreterError as TritonStopped

from quantbench.errors import InputError, InterpreterError, KernelFault, Unsupported, first_line
from quantbench.kernels.nvrtc.compiler import nvrtc_for
from quantbench.kernels.registry import Call, Declaration, Kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.runner.ab.side_library import SideLibrary
from quantbench.runner.case_loader import CaseLoader, SingleEntryCache
from quantbench.runner.cases.case import Case, CaseAddress
from quantbench.runner.checks.evidence import saving_evidence
from quantbench.runner.devices import Device
from quantbench.runner.offline.requests import CheckCase, OfflineSettings
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.child import Worker, describe_error, serve
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from quantbench.runner.worker.messages import Reply
from quantbench.simulator.absent_device import HONEST, PRETENDED, CpuAsGpu, Unanswered, stand_in_for
from quantbench.simulator.compiler_figures import Compiled
from quantbench.simulator.cuda_launches import CudaExecutor, CudaRecorder
from quantbench.simulator.triton_launches import Preference, Recorder

if TYPE_CHECKING:
    from quantbench.simulator.interpreter.interpreting import Interpreter

_HOST = Device(CPU, "the host", "", cache_bytes=1, place="cpu")


class _NeedsAGpu(Unsupported):
    """It may get further if its tensors say that they are on one."""


class OfflineWorker(Worker):
    """For one target, since a kernel's module may ask about the device once, as it is imported."""

    def __init__(self, library: KernelLibrary, target: str) -> None:
        self._library = library
        self._loader = CaseLoader(Timing(hot=True), batches=[], setup_cores=1, ragged=())
        self._pretending: set[Kernel] = set()
        stand_in_for(target)

    def list_kernels(self) -> list[Declaration]:
        with CpuAsGpu():
            return self._library.declarations()

    def load_kernel(self, key: str, is_built_in: bool) -> None:
        with CpuAsGpu():
            self._kernel = self._library.named(key, is_built_in)

    def load_operands(self, address: CaseAddress) -> None:
        self._case = address.resolve(self._kernel)
        try:
            self._loader.operands(self._case).require_room(_HOST.torch_device)
        except InputError as error:  # a small problem that the format does not fit
            raise Unsupported(str(error)) from None

    def _run(self, work: Callable[[torch.device], Reply], may_refuse_size: bool = False) -> Reply:
        """`work` takes the device that the kernel's tensors claim to be on."""
        if self._kernel not in self._pretending:
            try:
                return self._run_once(partial(work, HONEST), may_refuse_size)
            except _NeedsAGpu:
                self._pretending.add(self._kernel)
        return self._run_once(partial(work, PRETENDED), may_refuse_size)

    def _run_once(self, work: Callable[[], Reply], may_refuse_size: bool) -> Reply:
        self._loader.release()
        try:
            with self._library.running(self._kernel), torch.no_grad():
                return work()
        except (Unsupported, KernelFault, InputError):
            raise
        except Exception as error:
            explained = _explained(error)
            # Production kernels assert the sizes that they take, and these sizes are of our own making.
            is_refusal = isinstance(error, AssertionError | ValueError) and type(explained) is KernelFault
            if is_refusal and may_refuse_size:
                raise Unsupported(f"its host code refuses the size ({first_line(error)})") from None
            raise explained from None


class CompileWorker(OfflineWorker):
    def __init__(self, library: KernelLibrary, target: str) -> None:
        super().__init__(library, target)
        self._recorder, self._cuda = Recorder(target), CudaRecorder(target)
        self._prepared: SingleEntryCache[Call] = SingleEntryCache()

    def compile(self) -> Compiled:
        return self._run(partial(self._compile, self._case))

    def _compile(self, case: Case, device: torch.device) -> Compiled:
        operands, recorder = self._loader.operands(case), self._recorder
        inputs = operands.draw(Draw(case.rows, "plain"), Arithmetic(case.kernel.dtype_on(case.target)))
        prepare = _as_if_on_a_gpu(self._kernel, case.target, device)
        call = self._prepared.get(
            (case.problem, case.kernel, device), lambda: prepare(operands.copy(_HOST.torch_device, 0), CPU)
        )
        # Those that prepare the weights are not the kernel's cost.
        recorder.launches, recorder.dropped, self._cuda.seen = [], [], []
        in_cuda = self._cuda.launches(call(*inputs))
        _require_a_launch(bool(recorder.launches or in_cuda))
        compiler = ("NVRTC", nvrtc_for(case.target).version) if in_cuda else ("Triton", triton.__version__)
        return Compiled(recorder.launches + in_cuda, len(recorder.dropped), *compiler)


class CheckWorker(OfflineWorker):
    def __init__(self, library: KernelLibrary, target: str) -> None:
        super().__init__(library, target)
        self._ptx = CudaExecutor(target).ptx
        self._interpreter: Interpreter | None = None
        if triton.knobs.runtime.interpret:
            from quantbench.simulator.interpreter import interpreting

            self._interpreter = interpreting.Interpreter()
        self._triton = self._interpreter or Recorder(target, self._ptx.run_triton)

    def check(self, request: CheckCase) -> float:
        with saving_evidence(request.evidence):
            check = partial(self._check, self._case, request.config)
            return self._run(check, may_refuse_size=request.config is not None)

    def _check(self, case: Case, config: dict[str, str] | None, device: torch.device) -> float:
        self._triton.preference = Preference(case.rows, config or {})
        interpreted_before = self._interpreted()
        prepare = _as_if_on_a_gpu(self._kernel, case.target, device, self._ptx.require_defined)
        with self._ptx.of_a_case(), self._loader.prepared(case, prepare, _HOST) as prepared:
            if config is None:
                prepared.check_before_timing()
                prepared.check_after_timing()
            else:
                prepared.check_once(self._loader.trials(case)[0], "across its tiles")
        _require_a_launch(self._interpreted() > interpreted_before or self._ptx.count > 0)
        return prepared.rel_error

    def _interpreted(self) -> int:
        return self._interpreter.launches if self._interpreter else 0


def _as_if_on_a_gpu(
    kernel: Kernel, target: str, device: torch.device, inspect: Callable[[object], None] = lambda _: None
) -> Callable[[object, str], Call]:
    def prepare(operands: object, _: str) -> Call:
        with CpuAsGpu(device):
            prepared = kernel.prepare(operands, target)

        def call(*inputs: torch.Tensor) -> torch.Tensor:
            with CpuAsGpu(device):
                output = prepared(*inputs)
            inspect(output)
            return output

        return call

    return prepare


def _require_a_launch(has_launched: bool) -> None:
    if not has_launched:
        raise _NeedsAGpu("it launches no Triton kernel and no quantbench.cuda_kernel")


def _explained(error: Exception) -> Exception:
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    if isinstance(cause, KernelFault | Unsupported):
        return cause
    described = f"{type(cause).__name__}: {first_line(cause)}"
    if isinstance(error, TritonStopped) and isinstance(cause, NotImplementedError):
        return InterpreterError(first_line(cause))
    if isinstance(error, TritonStopped) and not _is_kernels_assertion(cause):
        return InterpreterError(f"{described}\n\n{describe_error(cause)}")
    if isinstance(cause, Unanswered) or _wants_a_gpu(error):
        return _NeedsAGpu(f"its host code needs a real GPU, which quantbench only stands in for ({first_line(cause)})")
    return KernelFault(f"{described}\n\n{describe_error(error)}")


def _is_kernels_assertion(error: BaseException) -> bool:
    """`assert` or tl.device_assert, and not one of Triton's own."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, AssertionError) and (not _is_in_triton(frame) or "assert" in frame.name)


def _is_in_triton(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(triton.__file__).parent)


def _wants_a_gpu(error: Exception) -> bool:
    """Raised outside Triton, by a line or with a message that speaks of the device."""
    frames = traceback.extract_tb(error.__traceback__)
    if "/torch/cuda/" in frames[-1].filename:
        return True
    is_refusal = isinstance(error, AssertionError | RuntimeError | ImportError | OSError | ValueError)
    speaks_of_it = re.search(r"(?i)cuda|gpu|nvidia|cpu", f"{frames[-1].line} {error}")
    return is_refusal and bool(speaks_of_it) and not any(map(_is_in_triton, frames))


def _make_worker(settings: OfflineSettings) -> OfflineWorker:
    kernels = settings.kernels
    library = KernelLibrary(kernels) if isinstance(kernels, KernelFiles) else SideLibrary(kernels)
    return (CompileWorker if settings.role == "compiled" else CheckWorker)(library, settings.target)


if __name__ == "__main__":
    serve(_make_worker, OfflineSettings)
