"""What the workers that need no GPU are asked, beyond listing and loading kernels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.suite.requests import SETUP_TIMEOUT
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.messages import Request
from quantbench.simulator.compiler_figures import Compiled

if TYPE_CHECKING:
    from quantbench.runner.offline.worker import CheckWorker, CompileWorker, OfflineWorker

Role = Literal["compiled", "interpreted", "executed"]


@dataclass(frozen=True)
class OfflineSettings:
    kernels: KernelFiles | Side
    target: str
    role: Role


@dataclass(frozen=True)
class LoadOperands(Request["OfflineWorker", None]):
    least_timeout = SETUP_TIMEOUT
    case: CaseAddress

    def run(self, worker: "OfflineWorker") -> None:
        worker.load_operands(self.case)


@dataclass(frozen=True)
class CompileCase(Request["CompileWorker", Compiled]):
    def run(self, worker: "CompileWorker") -> Compiled:
        return worker.compile()


@dataclass(frozen=True)
class CheckCase(Request["CheckWorker", float]):
    evidence: str | None = None  # the file for the tensors of a check that fails
    config: dict[str, str] | None = None  # one call on this autotune config. None: all the checks of a timed case

    def run(self, worker: "CheckWorker") -> float:
        """The relative L2 error."""
        return worker.check(self)
