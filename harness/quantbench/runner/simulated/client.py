"""In the parent: asking workers to compile, to interpret and to execute."""

from importlib.util import find_spec
from typing import Any

from quantbench.errors import InputError, InterpreterError, Unsupported, first_line
from quantbench.kernels.registry import Declaration
from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import Case
from quantbench.runner.offline.requests import CheckCase, CompileCase, LoadOperands, OfflineSettings, Role
from quantbench.runner.suite.requests import ListKernels, LoadKernel
from quantbench.runner.worker.library import KernelFiles, declarations_from
from quantbench.runner.worker.messages import Reply, Request
from quantbench.runner.worker.parent import WorkerProcess
from quantbench.simulator.compiler_figures import Compiled


class InterpreterGap(Unsupported):
    """Another size would meet it too."""


class OfflineClient:
    """A process for each role, started when it is first needed, and anew for another target."""

    def __init__(self, kernels: KernelFiles | Side, case_timeout: float) -> None:
        self._kernels, self._timeout = kernels, case_timeout
        self._processes: dict[Role, WorkerProcess] = {}
        self._targets: dict[Role, str] = {}

    def declarations(self, target: str) -> list[Declaration]:
        """For kernel files that ask about the device as they are imported."""
        return declarations_from(lambda: self._process(target, "compiled").ask(ListKernels(), self._timeout))

    def compile(self, case: Case) -> Compiled:
        """Each launch of one call, compiled for the case's target."""
        return self._ask(case, "compiled", CompileCase())

    def interpret(self, case: Case, evidence: str | None = None, config: dict[str, str] | None = None) -> float:
        """The relative L2 error, after the checks."""
        try:
            return self._ask(case, "interpreted", CheckCase(evidence, config))
        except InterpreterError as error:
            gap = f"it compiles, but Triton's interpreter cannot run it ({first_line(error)})"
        self.compile(case)  # which says what is wrong, if the kernel is at fault
        if not case.target.startswith("sm"):
            raise InterpreterGap(gap)
        try:
            return self.execute(case, evidence, config)
        except Unsupported as refusal:
            raise InterpreterGap(f"{gap}, and {refusal}") from None

    def execute(self, case: Case, evidence: str | None = None, config: dict[str, str] | None = None) -> float:
        """As `interpret`, but with Triton's launches compiled, and their PTX run."""
        return self._ask(case, "executed", CheckCase(evidence, config))

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _ask(self, case: Case, role: Role, request: Request[Any, Reply]) -> Reply:
        process = self._process(case.target, role)
        process.forget_output()
        process.ask(LoadKernel(case.kernel.key, case.kernel.is_built_in), self._timeout)
        process.ask(LoadOperands(case.address), self._timeout)
        return process.ask(request, self._timeout)

    def _process(self, target: str, role: Role) -> WorkerProcess:
        if not find_spec("triton"):
            raise InputError("Triton is not installed, so nothing can be compiled or interpreted: install it")
        if self._targets.get(role) != target:
            if role in self._processes:
                self._processes[role].close()
            name, settings = f"the process that {role} it", OfflineSettings(self._kernels, target, role)
            variables = {"TRITON_INTERPRET": str(int(role == "interpreted")), "CUDA_VISIBLE_DEVICES": ""}
            self._processes[role] = WorkerProcess(name, f"{__package__}.worker", settings, variables)
            self._targets[role] = target
        return self._processes[role]
