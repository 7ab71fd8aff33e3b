"""In the parent: the simulated GPU's workers, one for the target in hand."""

from importlib.util import find_spec
from typing import Any

from quantbench.errors import InputError, InterpreterError, NotSimulated, first_line
from quantbench.kernels.targets import SIMULATED_TARGETS
from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.simulated.requests import (
    CheckSmallCase,
    CompileCase,
    LoadOperands,
    SimulatedSettings,
    Simulation,
)
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.suite.requests import LoadKernel
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.messages import Reply, Request
from quantbench.runner.worker.parent import WorkerProcess
from quantbench.simulator.compiler_figures import Compiled
from quantbench.simulator.runtime.library import cuda_wheel


class SimulatedClient(SuiteClient):
    """`interprets` gives Triton's launches to its own interpreter. A process does that or compiles, never both."""

    def __init__(self, kernels: KernelFiles | Side, target: str, timing: Timing, timeout: float, interprets: bool):
        has_cuda = target.startswith("sm") and not interprets and cuda_wheel()
        # With no cache to outgrow, the operands have one copy that is replayed and a spare.
        self.device = Device(target, "Simulated", target, 1, "cuda:0" if has_cuda else "cpu", is_simulated=True)
        module = f"{__package__}.{'start' if has_cuda else 'worker'}"
        variables = {"TRITON_INTERPRET": str(int(interprets)), "CUDA_VISIBLE_DEVICES": ""}
        variables["OMP_WAIT_POLICY"] = "passive"  # torch's idle threads would spin beside the executor
        process = WorkerProcess("the kernel's process", module, SimulatedSettings(kernels, self.device), variables)
        super().__init__((), timing, timeout, process=process)

    def ask_about(self, case: Case, request: Request[Any, Reply]) -> Reply:
        self._clear_up_before(case)
        self.ask(LoadKernel(case.kernel.key, case.kernel.is_built_in))
        self.ask(LoadOperands(case.address))
        return self.ask(request)


class Simulator:
    """A kernel's module may ask about the device once, as it is imported. So another target gets a new process."""

    def __init__(self, kernels: KernelFiles | Side, case_timeout: float, eager: bool = False) -> None:
        self.complaints: list[str] = []  # of faults that belong to no one case
        self._kernels, self._timeout, self._timing = kernels, case_timeout, Timing(eager=eager)
        self._clients: dict[bool, SimulatedClient] = {}

    def client(self, target: str, interprets: bool = False) -> SimulatedClient:
        if not find_spec("triton"):
            raise InputError("Triton is not installed, so no GPU can be simulated: install it")
        if (client := self._clients.get(interprets)) and client.device.target == target:
            return client
        if client:
            client.close()
        client = SimulatedClient(self._kernels, target, self._timing, self._timeout, interprets)
        client.complaints, self._clients[interprets] = self.complaints, client
        return client

    def compile(self, case: Case) -> Compiled:
        """Each launch of one call, compiled for the case's target."""
        return self.client(case.target).ask_about(case, CompileCase())

    def check_small_case(
        self, case: Case, evidence: str | None = None, config: dict[str, str] | None = None
    ) -> Simulation:
        """In the PTX executor, or in Triton's interpreter where that cannot go."""
        request, gap = CheckSmallCase(evidence, config), ""
        if case.target.startswith("sm"):
            try:
                return self.client(case.target).ask_about(case, request)
            except NotSimulated as refusal:
                if case.target in SIMULATED_TARGETS:
                    raise
                gap = f", and {refusal}"
        try:
            return self.client(case.target, interprets=True).ask_about(case, request)
        except InterpreterError as error:
            self.compile(case)  # which says what is wrong, if the kernel is at fault
            cause = first_line(error)
        raise NotSimulated(f"it compiles, but Triton's interpreter cannot run it ({cause}){gap}")

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
