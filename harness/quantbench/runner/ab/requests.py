"""What `ab` asks of a side, beyond the suite's requests."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantbench.runner.worker.messages import Request

if TYPE_CHECKING:
    from quantbench.runner.ab.worker import AbWorker


@dataclass(frozen=True)
class TakeTurn(Request["AbWorker", float]):
    core: int | None  # None: any

    def run(self, worker: "AbWorker") -> float:
        """The median seconds of a few calls."""
        return worker.take_turn(self)
