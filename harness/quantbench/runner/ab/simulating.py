"""With no GPU: both sides' accuracy and work on the simulated one, at real sizes. Nothing is timed."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported
from quantbench.kernels.registry import Declaration
from quantbench.progress import tracked
from quantbench.results.gate.work_judge import compare_work
from quantbench.results.run import Failure, SimulatedOutcome
from quantbench.results.work import CallWork, CountedCase, WorkVerdict
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.cases.case import Case
from quantbench.runner.probing import Caveats, Probing
from quantbench.runner.recording import counted_case
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.requests import GetSimulation, RunAsIfTimed
from quantbench.runner.suite.requests import CheckAfterTiming, CheckBeforeTiming


@dataclass(frozen=True)
class SideOutcome:
    outcome: SimulatedOutcome
    reason: str = ""
    rel_error: float | None = None
    caveats: Caveats = field(default_factory=Caveats)
    call: CallWork | None = None  # if it passed

    def as_json(self) -> dict[str, Any]:
        figures = asdict(replace(self, call=None))
        del figures["call"]
        return figures | (
            {"work": vars(self.call.work), "torch_operators": self.call.torch_operators} if self.call else {}
        )


@dataclass(frozen=True)
class SimulatedPair:
    case: Case
    base: SideOutcome | None  # None: only HEAD has the kernel
    head: SideOutcome
    counted: CountedCase | None = None  # HEAD's work, with its verdict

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
    simulators: Sequence[Simulator], pairing: Pairing, cases: Sequence[Case], tolerated: float
) -> Iterator[SimulatedPair]:
    base, head = simulators
    batches, probing = sorted({case.batch for case in cases}), Probing()
    for case in tracked(cases, "checking both sides on a simulated GPU"):
        rival = pairing.rival_of(case)
        if case.kernel.backend.compiler:
            before = _check(base, replace(case, kernel=rival), batches) if rival else None
            after = _check(head, case, batches, probing)
            counted = counted_case(case.name, case, after.call) if after.call else None
            if counted:
                counted.verdict = _judge(counted, rival, before, tolerated)
            yield SimulatedPair(case, before, after, counted)
        else:
            yield SimulatedPair(case, None, SideOutcome("refused", "a closed library's kernel has no PTX to run"))


def _judge(head: CountedCase, rival: Declaration | None, base: SideOutcome | None, tolerated: float) -> WorkVerdict:
    """The work of a wrong base is no measure, since it may leave out what makes HEAD right."""
    if not (rival and base and base.call):
        return WorkVerdict("new")
    conditions = replace(head.conditions, **rival.arithmetic_names(head.result.target))
    changes = conditions.differences(head.conditions, ("in the base", "in the head")) or None
    return replace(compare_work(base.call, head.call, tolerated, "the base"), changes=changes)


def _check(simulator: Simulator, case: Case, batches: Sequence[int], probing: Probing | None = None) -> SideOutcome:
    """Only HEAD is probed, since the base's faults fail nothing."""
    client = simulator.client(case.target)
    try:
        with client.opened(case, client.device, batches):
            client.ask(CheckBeforeTiming())
            call = client.ask(RunAsIfTimed())
            client.ask(CheckAfterTiming())
        rel_error = client.ask(GetSimulation()).rel_error
        ask = partial(client.ask_prepared, case, client.device, batches, None)
        caveats = probing.run(case, client.device, ask) if probing else Caveats()
        return SideOutcome("passed", "", rel_error, caveats, call)
    except Unsupported as refusal:
        return SideOutcome("not run" if isinstance(refusal, NotSimulated) else "refused", str(refusal))
    except (KernelFault, InputError) as fault:
        return SideOutcome("failed", str(fault))
