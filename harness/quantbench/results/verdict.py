"""What the gate, `ab` and the reports say of one case."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from quantbench.files.schema import Positive

# Worst first. The first three are of a case that has no time.
Outcome = Literal[
    "wrong", "lost", "failed", "slower", "incomparable", "inconclusive", "faster", "same", "new", "skipped"
]
WORST_FIRST: tuple[Outcome, ...] = get_args(Outcome)
FAILING = WORST_FIRST[: WORST_FIRST.index("inconclusive")]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    ratio: Positive | None = None  # the time over the base's, with the machine's state taken out
    limit: float | None = None  # the smallest ratio that would have failed
    machine: float | None = None  # the factor that the machine's state accounts for
    history: int | None = None  # the other runs that the noise was learned from
    complaint: str | None = None
    base_seconds: float | None = None
    # From `ab`: the 95% interval of the ratio, and the pairs of turns that it rests on.
    low: float | None = None
    high: float | None = None
    pairs: int | None = None
    changes: str | None = None  # from `ab`: how the arithmetic of the two sides differs

    @property
    def wording(self) -> str:
        return f"{self.outcome} with other arithmetic" if self.changes else self.outcome

    @property
    def has_failed(self) -> bool:
        return self.outcome in FAILING

    @property
    def rank(self) -> tuple[int, float]:
        """Sorts the worst first."""
        return WORST_FIRST.index(self.outcome), -(self.ratio or 0)

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def doubt_about(verdicts: Iterable[Verdict], disturbed: int = 0) -> str | None:
    """A sentence, if the comparison is mostly inconclusive. `disturbed` counts the cases left with no time."""
    compared = [verdict.outcome for verdict in verdicts if verdict.ratio is not None]
    compared += ["inconclusive"] * disturbed
    if (unclear := compared.count("inconclusive")) * 2 <= len(compared):
        return None
    return f"mostly inconclusive: in {unclear} of {len(compared)} cases the noise could hide a slowdown"
