"""What the simulated GPU's worker is asked, beyond the suite's own steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantbench.results.work import CallWork
from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.devices import Device
from quantbench.runner.suite.requests import SETUP_TIMEOUT
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.messages import Request
from quantbench.simulator.compiler_figures import Compiled
from quantbench.simulator.coverage import SourceLines

if TYPE_CHECKING:
    from quantbench.runner.simulated.worker import SimulatedWorker


@dataclass(frozen=True)
class SimulatedSettings:
    kernels: KernelFiles | Side
    device: Device


@dataclass(frozen=True)
class Simulation:
    """Of a case that passed. It has no time."""

    rel_error: float
    lines: SourceLines


@dataclass(frozen=True)
class RunAsIfTimed(Request["SimulatedWorker", CallWork]):
    """In the place of `TakeSamples`. It counts the work of that one call."""

    def run(self, worker: "SimulatedWorker") -> CallWork:
        return worker.run_as_if_timed()


@dataclass(frozen=True)
class GetSimulation(Request["SimulatedWorker", Simulation]):
    """In the place of `GetMetrics`."""

    def run(self, worker: "SimulatedWorker") -> Simulation:
        return worker.simulation()


@dataclass(frozen=True)
class LoadOperands(Request["SimulatedWorker", None]):
    """Before each of the two below."""

    least_timeout = SETUP_TIMEOUT
    case: CaseAddress

    def run(self, worker: "SimulatedWorker") -> None:
        worker.load_operands(self.case)


@dataclass(frozen=True)
class CompileCase(Request["SimulatedWorker", Compiled]):
    def run(self, worker: "SimulatedWorker") -> Compiled:
        return worker.compile()


@dataclass(frozen=True)
class CheckSmallCase(Request["SimulatedWorker", Simulation]):
    evidence: str | None = None  # the file for the tensors of a check that fails
    config: dict[str, str] | None = None  # one call on this autotune config. None: all the checks of a timed case

    def run(self, worker: "SimulatedWorker") -> Simulation:
        return worker.check_small_case(self)
