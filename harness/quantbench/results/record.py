"""One measurement, of any kind. It is stored as an entry of pytest-benchmark's JSON, with our fields in extra_info."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, TypeVar

from quantbench.files.schema import Bounds, Number, Positive, WrongField, read_as
from quantbench.results.conditions import Conditions, conditions_in
from quantbench.results.details import CallableResult, KernelResult, ModelResult, RanksResult, ServingResult
from quantbench.results.verdict import Verdict

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

HARMLESS_WAIT = 0.05  # as a share of the time

# A user's own test may say "kind" too, so a record is ours only if it also has this field.
_MARK_OF_KIND = {
    "ranks": "all_reduce_seconds",
    "callable": "rel_error",
    "model": "accuracy_samples",
    "serving": "metrics",
}


@dataclass(frozen=True)
class Statistics:
    """Of the samples, in seconds."""

    min: Positive
    max: float
    mean: float
    median: float
    stddev: float
    iqr: float
    rounds: Annotated[int, Bounds(gt=0)] = 1


@dataclass(frozen=True)
class MachineState:
    """While the samples were taken."""

    yardsticks: dict[str, Positive] | None = None  # seconds
    waited: float | None = None  # the share of the time for which another process had the core
    levelled_noise: float | None = None
    sm_mhz: Number | None = None
    memory_mhz: Number | None = None
    throttled_by: list[str] | None = None
    attempts: int | None = None  # that the gate took of a suspect. These samples are the middle one's
    waits_left_out: bool | None = None  # of the samples

    @property
    def waited_in_samples(self) -> float:
        return 0.0 if self.waits_left_out else self.waited or 0.0


_STATISTICS, _STATE = ([field.name for field in fields(part)] for part in (Statistics, MachineState))


@dataclass
class Record:
    name: str
    stats: Statistics
    conditions: Conditions
    entry: Mapping[str, Any] = field(default_factory=dict)  # as it was stored, with the samples and a user's fields
    state: MachineState = MachineState()
    verdict: Verdict | None = None
    kind: str | None = None  # "paired", or the name of one of the four fields after `kernel`
    # Its details: at most one of these.
    kernel: KernelResult | None = None
    ranks: RanksResult | None = None
    callable: CallableResult | None = None
    model: ModelResult | None = None
    serving: ServingResult | None = None
    drift: float | None = None  # the logarithm of what `levelled` divided its median by. It is never stored
    traffic: float = 0.0  # likewise, of other work's memory traffic. Some kernels suffer more than `drift` allows for

    @classmethod
    def of(cls, name: str, samples: Sequence[float], conditions: Conditions, **details: Any) -> "Record":
        """As in `Record.of(name, samples, conditions, model=ModelResult(...))`."""
        (kind,) = details
        return replace(cls.from_samples(name, samples, {}), conditions=conditions, kind=kind, **details)

    @classmethod
    def from_samples(cls, name: str, samples: Sequence[float], info: Mapping[str, Any]) -> "Record":
        from pytest_benchmark.stats import Stats

        stats = Stats()
        for sample in samples:
            stats.update(sample)
        names = {"group": None, "name": name, "fullname": name, "params": None, "param": None}
        figures = stats.as_dict() | {"data": list(samples), "iterations": 1}
        return cls.from_stored({**names, "options": {}, "extra_info": dict(info), "stats": figures})

    @classmethod
    def from_stored(cls, entry: Any) -> "Record":
        """Raises WrongField. Only our own fields are checked, and all in one pass: a report reads 100,000 records."""
        match entry:
            case {"name": name, "stats": dict(stats), "extra_info": dict(info)}:
                parts = {"name": name, "stats": _only(_STATISTICS, stats), "state": _only(_STATE, info)}
            case _:
                raise WrongField("its name, stats or extra_info is missing")
        if "model_sites" in info:
            parts["kernel"] = info
        if isinstance(kind := info.get("kind"), str):
            parts |= {"kind": kind, kind: info} if _MARK_OF_KIND.get(kind) in info else {"kind": kind}
        is_free = "kernel" not in parts and "ranks" not in parts
        conditions = conditions_in(info, is_free)
        record = read_as(cls, parts | {"conditions": {} if is_free else conditions, "verdict": info.get("verdict")})
        if record.stats.median < record.stats.min:
            raise WrongField("the median is under the minimum")
        if is_free:  # a user's own test may hold anything under the conditions' names
            record.conditions = Conditions(**conditions)
        record.entry = entry
        return record

    @property
    def seconds(self) -> float:
        return self.stats.median

    @property
    def samples(self) -> list[float]:
        return self.entry["stats"]["data"]

    @property
    def result(self) -> KernelResult:
        """Of a record that is known to be a kernel case's."""
        assert self.kernel
        return self.kernel

    @property
    def kernel_label(self) -> str:
        return self.result.kernel_key + self.conditions.allowances

    @property
    def step_key(self) -> tuple[str, str, int, str]:
        """Equal for the kernel cases whose times can be added up into one model's step."""
        return self.conditions.timing, self.result.model, self.result.tp, self.result.phase

    def extra_info(self) -> dict[str, Any]:
        info = self.entry["extra_info"] | self.conditions.as_stored() | ({"kind": self.kind} if self.kind else {})
        details = self.ranks or self.callable or self.model or self.serving
        own = asdict(self.state) | (asdict(details) if details else {})
        info |= {name: value for name, value in own.items() if value is not None}
        if self.kernel:
            info |= {"activations": self.conditions.activations, "overlaps": self.conditions.overlaps}
            info |= asdict(self.kernel)
        if self.verdict:
            info["verdict"] = self.verdict.as_stored()
        return info

    def as_stored(self) -> dict[str, Any]:
        return {**self.entry, "name": self.name, "extra_info": self.extra_info()}


def _only(names: Sequence[str], stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: stored[name] for name in names if name in stored}


def kernel_records(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if record.kernel]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def short_name(name: str) -> str:
    """Without the test's name, where that is a built-in operation's. A case's id tells those apart."""
    test, _, case = name.partition("[")
    return case[:-1] if case and test in ("test_linear", "test_moe", "test_attention") else name
