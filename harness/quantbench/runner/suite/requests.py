"""The steps of a case, in their order. Only `PrepareKernel` and those after it run a kernel's code."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantbench.kernels.registry import Declaration
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.devices import Device
from quantbench.runner.recording import CaseMetrics
from quantbench.runner.timing.sampling import Measurement
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.messages import Request

if TYPE_CHECKING:
    from quantbench.runner.suite.worker import SuiteWorker

SETUP_TIMEOUT = 3600.0  # for our own work, such as loading a checkpoint
_IMPORT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Start(Request[object, None]):
    least_timeout = SETUP_TIMEOUT

    def run(self, worker: object) -> None:
        """It is answered once our own imports are done."""


@dataclass(frozen=True)
class ListKernels(Request["SuiteWorker", list[Declaration]]):
    least_timeout = _IMPORT_TIMEOUT

    def run(self, worker: "SuiteWorker") -> list[Declaration]:
        return worker.list_kernels()


@dataclass(frozen=True)
class LoadKernel(Request["SuiteWorker", None]):
    least_timeout = _IMPORT_TIMEOUT
    key: str
    is_built_in: bool

    def run(self, worker: "SuiteWorker") -> None:
        worker.load_kernel(self.key, self.is_built_in)


@dataclass(frozen=True)
class SetUpCase(Request["SuiteWorker", None]):
    least_timeout = SETUP_TIMEOUT
    case: CaseAddress
    device: Device
    timing: Timing
    batches: list[int]  # all that were selected, since small ones share one pass of the reference
    cores: int  # for our own work

    def run(self, worker: "SuiteWorker") -> None:
        worker.set_up(self)


@dataclass(frozen=True)
class PrepareKernel(Request["SuiteWorker", None]):
    evidence: str | None = None  # the file for the tensors of a check that fails

    def run(self, worker: "SuiteWorker") -> None:
        worker.prepare(self.evidence)


@dataclass(frozen=True)
class CheckBeforeTiming(Request["SuiteWorker", None]):
    def run(self, worker: "SuiteWorker") -> None:
        worker.check_before_timing()


@dataclass(frozen=True)
class TakeSamples(Request["SuiteWorker", Measurement]):
    def run(self, worker: "SuiteWorker") -> Measurement:
        return worker.take_samples()


@dataclass(frozen=True)
class CheckAfterTiming(Request["SuiteWorker", None]):
    def run(self, worker: "SuiteWorker") -> None:
        worker.check_after_timing()


@dataclass(frozen=True)
class RunProbe(Request["SuiteWorker", list[str]]):
    name: str

    def run(self, worker: "SuiteWorker") -> list[str]:
        """What it could not check."""
        return worker.run_probe(self.name)


@dataclass(frozen=True)
class ReplayFailure(Request["SuiteWorker", None]):
    path: str

    def run(self, worker: "SuiteWorker") -> None:
        worker.replay(self.path)


@dataclass(frozen=True)
class CloseCase(Request["SuiteWorker", None]):
    def run(self, worker: "SuiteWorker") -> None:
        worker.close_case()


@dataclass(frozen=True)
class GetMetrics(Request["SuiteWorker", CaseMetrics]):
    least_timeout = SETUP_TIMEOUT
    seconds: float  # of one call

    def run(self, worker: "SuiteWorker") -> CaseMetrics:
        return worker.metrics(self.seconds)


@dataclass(frozen=True)
class ReleaseKernel(Request["SuiteWorker", bool]):
    def run(self, worker: "SuiteWorker") -> bool:
        """Whether it has left a thread at work."""
        return worker.release_kernel()
