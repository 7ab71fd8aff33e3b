"""With no GPU: both sides' accuracy on the simulated one, at real sizes. Nothing is timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported
from quantbench.progress import tracked
from quantbench.results.run import Failure, SimulatedOutcome
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.cases.case import Case
from quantbench.runner.probing import Caveats, Probing
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.requests import GetSimulation, RunAsIfTimed
from quantbench.runner.suite.requests import CheckAfterTiming, CheckBeforeTiming


@dataclass(frozen=True)
class SideOutcome:
    outcome: SimulatedOutcome
    reason: str = ""
    rel_error: float | None = None
    caveats: Caveats = field(default_factory=Caveats)


@dataclass(frozen=True)
class SimulatedPair:
    case: Case
    base: SideOutcome | None  # None: only HEAD has the kernel
    head: SideOutcome

    @property
    def failure(self) -> Failure | None:
        """A wrong base is none, since HEAD may be what mends it."""
        if self.head.outcome == "refused" and self.base and self.base.outcome != "refused":
            return "lost"
        return "wrong" if self.head.outcome == "failed" else None

    @property
    def is_skipped(self) -> bool:
        return self.head.outcome == "refused" and not self.failure


def simulated_pairs(
    simulators: Sequence[Simulator], pairing: Pairing, cases: Sequence[Case]
) -> Iterator[SimulatedPair]:
    base, head = simulators
    batches, probing = sorted({case.batch for case in cases}), Probing()
    for case in tracked(cases, "checking both sides on a simulated GPU"):
        rival = pairing.rival_of(case)
        if case.kernel.backend.compiler:
            before = _check(base, replace(case, kernel=rival), batches) if rival else None
            yield SimulatedPair(case, before, _check(head, case, batches, probing))
        else:
            yield SimulatedPair(case, None, SideOutcome("refused", "a closed library's kernel has no PTX to run"))


def _check(simulator: Simulator, case: Case, batches: Sequence[int], probing: Probing | None = None) -> SideOutcome:
    """Only HEAD is probed, since the base's faults fail nothing."""
    client = simulator.client(case.target)
    try:
        with client.opened(case, client.device, batches):
            for step in (CheckBeforeTiming(), RunAsIfTimed(), CheckAfterTiming()):
                client.ask(step)
        rel_error, ask = (
            client.ask(GetSimulation()).rel_error,
            partial(client.ask_prepared, case, client.device, batches, None),
        )
        return SideOutcome("passed", "", rel_error, probing.run(case, client.device, ask) if probing else Caveats())
    except Unsupported as refusal:
        return SideOutcome("not run" if isinstance(refusal, NotSimulated) else "refused", str(refusal))
    except (KernelFault, InputError) as fault:
        return SideOutcome("failed", str(fault))
