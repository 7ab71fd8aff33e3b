"""The work of one call on the simulated GPU. These are counts, and nothing here is a time."""

import math
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, get_args

from quantbench.files.schema import Bounds, WrongField, read_as
from quantbench.results.conditions import Conditions, conditions_in
from quantbench.results.details import CaseFacts

Count = Annotated[int, Bounds(ge=0)]
WorkOutcome = Literal["more work", "incomparable", "less work", "same work", "new"]  # worst first

# What is compared -> its name in words
COMPARED = {
    "instructions": "instructions",
    "global_bytes": "global bytes",
    "shared_wavefronts": "shared wavefronts",
    "launches": "launches",
    "torch_bytes": "bytes with no PTX",
    "torch_calls": "calls with no PTX",
}


def simulated_device(target: str) -> str:
    """The folder under baselines/."""
    return f"{target}-simulated"


@dataclass(frozen=True)
class WorkTotals:
    """Of the launches that come with their PTX. simulator/counting.py defines each."""

    instructions: Count
    global_bytes: Count
    shared_wavefronts: Count
    launches: Count


class LineWork(NamedTuple):
    file: str  # its name alone
    number: int  # 0 for code that has no source, whose `file` is its function
    text: str
    instructions: Count
    global_bytes: Count
    shared_wavefronts: Count


class OperatorWork(NamedTuple):
    """Of what has no PTX: one of torch's operators, cuBLAS, a copy or a memset."""

    calls: Count
    tensor_bytes: Count


@dataclass(frozen=True)
class CallWork:
    work: WorkTotals
    fewest_wavefronts: Count  # with no bank conflict
    weight_count: Count  # that the call must read. For attention, the cache's elements
    operand_bytes: Count  # of those, as they are stored
    compilers: dict[str, str]  # the version of each
    is_autotuned: bool
    torch_operators: dict[str, OperatorWork]
    torch_build: str  # the two builds split some operators differently
    lines: list[LineWork]

    @property
    def counts(self) -> dict[str, int]:
        """As COMPARED names them."""
        operators = self.torch_operators.values()
        return vars(self.work) | {
            "torch_bytes": sum(operator.tensor_bytes for operator in operators),
            "torch_calls": sum(operator.calls for operator in operators),
        }


@dataclass(frozen=True)
class WorkVerdict:
    outcome: WorkOutcome
    # Over the base's, of each count that either side has. None: the base has none of it.
    ratios: dict[str, float | None] = field(default_factory=dict)
    limit: float | None = None  # the ratio past which it fails
    complaint: str | None = None
    grown: list[str] = field(default_factory=list)  # the source lines and operators that grew the most
    changes: str | None = None  # from `ab`: how the arithmetic of the two sides differs

    @property
    def is_compared(self) -> bool:
        return self.limit is not None

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("more work", "incomparable")

    @property
    def rank(self) -> tuple[int, float]:
        """Sorts the worst first."""
        growth = max((math.inf if ratio is None else ratio for ratio in self.ratios.values()), default=0)
        return get_args(WorkOutcome).index(self.outcome), -growth


@dataclass
class CountedCase:
    """A real case that was right on the simulated GPU. It is kept apart from records, which are times."""

    name: str
    result: CaseFacts
    conditions: Conditions
    call: CallWork
    verdict: WorkVerdict | None = None

    @classmethod
    def from_stored(cls, stored: Any) -> "CountedCase":
        """Raises WrongField."""
        if not isinstance(stored, dict):
            raise WrongField("it is no object")
        parts = {"result": stored, "conditions": conditions_in(stored, is_free=False), "call": stored}
        return read_as(cls, parts | {name: stored[name] for name in ("name", "verdict") if name in stored})

    def as_stored(self) -> dict[str, Any]:
        verdict = {"verdict": asdict(self.verdict)} if self.verdict else {}
        return {"name": self.name, **asdict(self.result), **self.conditions.as_stored(), **verdict, **asdict(self.call)}

    @property
    def kernel_label(self) -> str:
        return self.result.kernel_key + self.conditions.allowances

    def differences(self, here: "CountedCase") -> str:
        """Empty if the two can be compared. A kernel may move to another compiler, but not to another version."""
        old, new = self.call, here.call
        pairs = {name: (old.compilers[name], new.compilers[name]) for name in old.compilers if name in new.compilers}
        if old.torch_operators and new.torch_operators:
            pairs["torch's build"] = old.torch_build, new.torch_build
        found = [f"{name} {there} there and {now} here" for name, (there, now) in pairs.items() if there != now]
        return ", ".join(filter(None, [*found, self.conditions.differences(here.conditions)]))
