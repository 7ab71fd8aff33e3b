"""In the worker's process: the suite's worker, on a simulated GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
import triton

from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported, first_line
from quantbench.files.cache import cache_folder
from quantbench.kernels.nvrtc.compiler import nvrtc_for
from quantbench.kernels.registry import Call, Declaration
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.results.work import CallWork
from quantbench.runner.ab.side_library import SideLibrary
from quantbench.runner.case_loader import CaseLoader, SingleEntryCache
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.checks.evidence import saving_evidence
from quantbench.runner.simulated.call_work import NotingOperators, call_work
from quantbench.runner.simulated.explaining import explained
from quantbench.runner.simulated.requests import CheckSmallCase, SimulatedSettings, Simulation
from quantbench.runner.suite.requests import SetUpCase
from quantbench.runner.suite.worker import SuiteWorker
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.child import serve
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from quantbench.runner.worker.messages import Reply, Request
from quantbench.simulator.compiler_figures import Compiled
from quantbench.simulator.counting import CountedWork, counting
from quantbench.simulator.cuda_launches import CudaLauncher
from quantbench.simulator.ptx import repeats
from quantbench.simulator.runtime.bridge import RuntimeGpu
from quantbench.simulator.thin_front import ThinGpu
from quantbench.simulator.triton_launches import Preference, TritonLauncher

if TYPE_CHECKING:
    from quantbench.simulator.interpreter.interpreting import Interpreter

_NO_LAUNCH = "it launches no GPU code that comes with its PTX"
_LAST_BLOCKS = 2


class SimulatedWorker(SuiteWorker):
    def __init__(self, settings: SimulatedSettings) -> None:
        kernels, self._device = settings.kernels, settings.device
        self._gpu = (ThinGpu if self._device.place == "cpu" else RuntimeGpu)(str(self._device.target))
        CudaLauncher(self._gpu)
        repeats.folder = cache_folder() / "launches"
        self._triton: TritonLauncher | Interpreter
        if triton.knobs.runtime.interpret:
            from quantbench.simulator.interpreter import interpreting

            self._triton = interpreting.Interpreter(self._gpu)
        else:
            self._triton = TritonLauncher(self._gpu)
        super().__init__(KernelLibrary(kernels) if isinstance(kernels, KernelFiles) else SideLibrary(kernels))
        self._last_blocks_only = partial(counting, first_blocks=_LAST_BLOCKS, from_the_end=True)
        self._small_loader = CaseLoader(Timing(), batches=[], setup_cores=1, ragged=())
        self._compiled_call: SingleEntryCache[Call] = SingleEntryCache()

    def handle(self, request: Request[Self, Reply]) -> Reply:
        with self._explaining():
            return super().handle(request)

    def list_kernels(self) -> list[Declaration]:
        with self._gpu.host_code():
            return super().list_kernels()

    def load_kernel(self, key: str, is_built_in: bool) -> None:
        with self._gpu.host_code():
            self._kernel = self._library.named(key, is_built_in)

    def set_up(self, request: SetUpCase) -> None:
        super().set_up(request)
        self._begin()

    def run_as_if_timed(self) -> CallWork:
        """A sample is one call here, since the operands have one copy and no variations."""
        counted: list[CountedWork] = []
        is_thin = isinstance(self._gpu, ThinGpu)

        @contextmanager
        def counting_it() -> Iterator[None]:
            with counting() as work, NotingOperators() if is_thin else nullcontext():
                counted.append(work)
                yield

        self._checked.sample("where it would be timed", counting_it())
        of_triton = self._triton.launches if isinstance(self._triton, TritonLauncher) else []
        names = {launch.compiler for launch in self._gpu.seen} | ({"Triton"} if of_triton else set())
        return call_work(
            counted[0],
            self._loader.operands(self._case),
            self._case.rows,
            compilers={name: self._version_of(name) for name in sorted(names)},
            is_autotuned=any(launch.config for launch in of_triton),
            torch_build="CPU" if is_thin else "CUDA",
        )

    def check_after_timing(self) -> None:
        super().check_after_timing()
        self._require_a_launch()

    def simulation(self) -> Simulation:
        return Simulation(self._rel_error, self._gpu.lines)

    def load_operands(self, address: CaseAddress) -> None:
        self._case = address.resolve(self._kernel)
        try:
            self._small_loader.operands(self._case).require_room(self._device.torch_device)
        except InputError as error:  # a small problem that the format does not fit
            raise Unsupported(str(error)) from None

    def compile(self) -> Compiled:
        try:
            with self._running(is_executing=False):
                return self._compile()
        except (RuntimeError, IndexError, ValueError):  # its host code may have read what no launch wrote
            self._compiled_call.clear()
        with self._running():
            return self._compile()

    def check_small_case(self, request: CheckSmallCase) -> Simulation:
        self._small_loader.release()
        try:
            with saving_evidence(request.evidence), self._running(config=request.config):
                return self._check_small_case(is_one_call=request.config is not None)
        except (AssertionError, ValueError, RuntimeError) as error:
            # Production kernels assert the sizes that they take, and these sizes are of our own making.
            is_ours = isinstance(error, KernelFault | InputError) or request.config is None
            if is_ours or type(explained(error, isinstance(self._gpu, RuntimeGpu))) is not KernelFault:
                raise
            raise Unsupported(f"its host code refuses the size ({first_line(error)})") from None

    def _check_small_case(self, is_one_call: bool) -> Simulation:
        with self._small_loader.prepared(self._case, self._preparing, self._device) as checked:
            if is_one_call:
                checked.check_once(self._small_loader.trials(self._case)[0], "across its tiles")
            else:
                checked.check_before_timing()
                checked.check_after_timing()
        self._require_a_launch()
        return Simulation(checked.rel_error, self._gpu.lines)

    def _compile(self) -> Compiled:
        case, place, triton_side = self._case, self._device.torch_device, self._triton
        assert isinstance(triton_side, TritonLauncher)
        operands = self._small_loader.operands(case)
        inputs = operands.draw(Draw(case.rows, "plain"), Arithmetic(case.kernel.dtype_on(case.target)))
        key = case.problem, case.kernel
        call = self._compiled_call.get(key, lambda: self._preparing(operands.copy(place, 0), case.target))
        output = call(*(tensor.to(place) for tensor in inputs))
        shape = output.shape if isinstance(output, torch.Tensor) and output.ndim > 1 else (1, 1)
        if not (launches := triton_side.launches + [launch.tiled_for(shape) for launch in self._gpu.seen]):
            raise NotSimulated(_NO_LAUNCH)
        compiler = max((launch.compiler for launch in self._gpu.seen), default="Triton")
        return Compiled(launches, len(triton_side.dropped), compiler, self._version_of(compiler))

    def _version_of(self, compiler: str) -> str:
        version = {"Triton": triton.__version__, "CUDA": torch.version.cuda}.get(compiler)
        return version or nvrtc_for(self._case.target).version

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """A launch's own fault comes before whatever the host code made of it."""
        try:
            yield
        except Exception as error:
            fault = explained(error, has_cuda=isinstance(self._gpu, RuntimeGpu))
            if isinstance(fault, KernelFault) and (doubt := self._gpu.first_doubt) and str(doubt) not in str(fault):
                fault.args = (f"{fault}\nThis may be the cause:\n{doubt}",)
            raise fault from None
        finally:
            self._gpu.raise_fault()

    def _preparing(self, operands: object, target: str) -> Call:
        with self._gpu.host_code():
            call = super()._preparing(operands, target)
        self._gpu.launch_count = 0
        self._forget_launches()  # those that prepare the weights are not the kernel's cost
        return partial(self._gpu.call, call) if callable(call) else call

    @contextmanager
    def _running(self, is_executing: bool = True, config: dict[str, str] | None = None) -> Iterator[None]:
        self._begin(is_executing, config)
        with self._library.running(self._kernel), torch.no_grad():
            yield

    def _begin(self, is_executing: bool = True, config: dict[str, str] | None = None) -> None:
        self._gpu.begin_case()
        self._gpu.is_executing = is_executing
        self._triton.preference = Preference(self._case.rows, config or {})
        self._forget_launches()

    def _forget_launches(self) -> None:
        self._gpu.seen = []
        if isinstance(self._triton, TritonLauncher):
            self._triton.launches, self._triton.dropped = [], []

    def _require_a_launch(self) -> None:
        if not self._gpu.launch_count:
            raise NotSimulated(_NO_LAUNCH)


if __name__ == "__main__":
    serve(SimulatedWorker, SimulatedSettings)
