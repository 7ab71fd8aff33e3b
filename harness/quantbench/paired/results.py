"""What a match found: each case as a record, and the change in time per decode step."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantbench.cases.matrix import Case
from quantbench.errors import InputError
from quantbench.gate.records import describe_run, make_record
from quantbench.gate.runs import rescue, write_run
from quantbench.paired.intervals import CONFIDENCE, Estimate, Rule

FAILING = ("wrong", "lost", "slower")


@dataclass
class Contest:
    """One case, and what is known of it so far."""

    case: Case
    base_kernel: str | None  # None: only HEAD has it, so it is checked and not timed
    rounds: list[list[float]] = field(default_factory=list)  # log(head / base) of each pair of turns
    seconds: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))  # of base's and head's turns
    info: dict[str, Any] = field(default_factory=dict)  # HEAD's extra_info in the first round
    outcome: str = "inconclusive"  # or another verdict, "wrong", "lost", "new" or "skipped"
    estimate: Estimate | None = None
    reason: str = ""

    def fail(self, reason: str) -> None:
        self.outcome, self.reason, self.estimate = "wrong", reason, None


@dataclass(frozen=True)
class Step:
    model: str
    tp: int
    format: str
    kernel: str
    M: int
    base_seconds: float
    head_seconds: float
    margin_seconds: float  # of the difference
    lacking: list[str]  # the model's kinds of layer that are not in the sum


@dataclass(frozen=True)
class MatchResult:
    base: str
    head: str
    rule: Rule
    contests: Sequence[Contest]
    gone: Sequence[str]
    complaints: Sequence[str]

    @property
    def compared(self) -> list[Contest]:
        return [each for each in self.contests if each.estimate]

    @property
    def has_failed(self) -> bool:
        return bool(self.complaints) or not self.compared or any(each.outcome in FAILING for each in self.contests)

    def steps(self) -> list[Step]:
        sums = defaultdict(list)
        for contest in self.compared:
            case, problem = contest.case, contest.case.problem
            sums[problem.model.name, problem.world, problem.request, case.kernel.name, case.batch].append(contest)
        return [Step(*key, *_sum(contests)) for key, contests in sums.items()]

    def save(self, path: Path) -> None:
        """HEAD's turns. A case that is wrong has no time, so it is kept by name, and without its traceback's paths."""
        records = [make_record(_name(e), e.seconds[1], _info(e)) for e in self.compared]
        failures = {_name(e): e.outcome for e in self.contests if e.outcome in FAILING and not e.estimate}
        notes = [*self.complaints, *(f"only the base has {kernel}" for kernel in self.gone)]
        run = describe_run() | {"benchmarks": records, "failures": failures, "notes": notes}
        try:
            write_run(path, run)
        except InputError as error:
            raise InputError(f"{error}{rescue(run)}") from None

    def as_json(self) -> dict[str, Any]:
        return {
            "base": self.base,
            "head": self.head,
            "least_effect": self.rule.least_effect,
            "cases": [describe(each) for each in self.contests],
            "steps": [asdict(step) for step in self.steps()],
            "gone": self.gone,
            "complaints": self.complaints,
        }


def base_seconds(contest: Contest) -> float:
    return statistics.median(contest.seconds[0])


def describe(contest: Contest) -> dict[str, Any]:
    described: dict[str, Any] = {"name": contest.case.id, "outcome": contest.outcome}
    if estimate := contest.estimate:
        described |= {"ratio": estimate.ratio, "low": estimate.low, "high": estimate.high}
        described |= {"base_seconds": base_seconds(contest), "pairs": len(contest.seconds[0])}
    return described | ({"complaint": contest.reason} if contest.reason else {})


def _name(contest: Contest) -> str:
    return f"test_linear[{contest.case.id}]"


def _info(contest: Contest) -> dict[str, Any]:
    # The first round's rates are brought to the median of all rounds.
    info, scale = contest.info, contest.info["seconds"] / statistics.median(contest.seconds[1])
    rates = {name: info[name] * scale for name in ("gbps", "bandwidth_share")}
    kept = {name: value for name, value in info.items() if name not in ("seconds", "noise")}
    return kept | rates | {"model": contest.case.problem.model.name, "verdict": describe(contest), "kind": "paired"}


def _sum(contests: Sequence[Contest]) -> tuple[float, float, float, list[str]]:
    base = head = variance = 0.0
    for contest in contests:
        assert contest.estimate
        seconds = base_seconds(contest) * contest.case.calls_per_step
        base, head = base + seconds, head + seconds * contest.estimate.ratio
        variance += (seconds * contest.estimate.ratio * contest.estimate.error) ** 2
    measured = {each.case.problem.site.key for each in contests}
    lacking = [site.key for site in contests[0].case.problem.model.sites if site.key not in measured]
    return base, head, statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(variance), lacking
