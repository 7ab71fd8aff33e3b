"""What a rank is started with, what it is asked, and what it answers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.messages import Request

if TYPE_CHECKING:
    from quantbench.runner.ranks.worker import RankWorker


@dataclass(frozen=True)
class RankSettings:
    rank: int
    world: int
    files: KernelFiles
    timing: Timing
    batches: list[int]
    timeout: float


@dataclass(frozen=True)
class MlpResult:
    K: int
    N: int  # of one rank
    backend: str
    rel_error: float
    samples: list[float]  # seconds. None are taken of a case that is only checked
    compute_samples: list[float]  # the same, without the all-reduce


@dataclass(frozen=True)
class LostPeer:
    """A reply and no error, since the parent must wait for the error of the rank that caused it."""

    reason: str


@dataclass(frozen=True)
class RunMlp(Request["RankWorker", MlpResult | LostPeer]):
    gate_up: CaseAddress
    down: CaseAddress
    is_timed: bool
    store: str | None  # the file at which the ranks meet. None: torchrun's store
    key: str  # of this attempt, in the store

    def run(self, worker: "RankWorker") -> MlpResult | LostPeer:
        return worker.run_mlp(self)
