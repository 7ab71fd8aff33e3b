"""One measurement, of any kind. It is stored as an entry of pytest-benchmark's JSON, with our fields in extra_info."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from quantbench.files.schema import WrongField, read_as
from quantbench.phrases import setting_words
from quantbench.results import version1
from quantbench.results.conditions import Conditions
from quantbench.results.verdict import Verdict

Key = TypeVar("Key", bound=Hashable)

HARMLESS_WAIT = 0.05  # as a share of the time


@dataclass(frozen=True)
class Statistics:
    """Of the samples, in seconds."""

    min: float
    max: float
    mean: float
    median: float
    stddev: float
    iqr: float
    rounds: int = 1


@dataclass(frozen=True)
class MachineState:
    """While the samples were taken."""

    yardsticks: dict[str, float] | None = None  # seconds
    waited: float | None = None  # the share of the time for which another process had the core
    levelled_noise: float | None = None
    sm_mhz: float | None = None
    memory_mhz: float | None = None
    throttled_by: list[str] | None = None
    attempts: int | None = None  # that the gate took of a suspect. These samples are the middle one's
    waits_left_out: bool | None = None  # of the samples. Formats 1 and 2 counted them

    @property
    def waited_in_samples(self) -> float:
        return 0.0 if self.waits_left_out else self.waited or 0.0


@dataclass
class KernelResult:
    """What a kernel case adds, whatever its operation. docs/reference/reports.md explains each field."""

    target: str
    model: str
    weights: str
    tp: int
    shape: str
    site: str
    model_sites: dict[str, int]
    format: str
    variant: str
    bits_per_weight: float
    kernel: str
    backend: str
    M: int
    calls_per_step: float
    routing_estimated: bool
    rel_error: float
    format_error: float | None
    gbps: float
    tflops: float
    ceiling_gbps: float
    bandwidth_share: float
    params: dict = field(default_factory=dict)
    paro_role: str | None = None
    noise: float | None = None
    copies: int | None = None
    flushed: bool | None = None  # too small for copies, so the cache was flushed before each call. From format 3 on
    bare_read_seconds: float | None = None  # of a launch that only reads the same bytes
    phase: str = "decode"  # or "prefill"
    compute_type: str | None = None  # that `ceiling_tflops` was measured in
    ceiling_tflops: float | None = None
    roofline_share: float | None = None

    def set_ceilings(self, gbps: float, tflops: float | None) -> None:
        """The roofline is the time that memory or arithmetic needs, whichever is longer."""
        self.ceiling_gbps, self.ceiling_tflops = gbps, tflops
        self.bandwidth_share = self.gbps / gbps
        self.roofline_share = max(self.bandwidth_share, self.tflops / tflops) if tflops else None


@dataclass(frozen=True)
class RanksResult:
    """What an MLP on real ranks adds."""

    model: str
    tp: int
    format: str
    kernel: str
    M: int
    backend: str  # torch.distributed's
    compute_seconds: float
    all_reduce_seconds: float
    shares_cores: bool
    rel_error: float


@dataclass
class Record:
    name: str
    stats: Statistics
    conditions: Conditions
    entry: Mapping[str, Any]  # as pytest-benchmark writes it, with the samples
    kind: str | None = None  # "paired", "ranks", "callable", "model" or "serving"
    state: MachineState = MachineState()
    kernel: KernelResult | None = None
    ranks: RanksResult | None = None
    verdict: Verdict | None = None
    details: dict[str, Any] = field(default_factory=dict)  # extra_info, for what only a model, server or user stores
    drift: float | None = None  # the logarithm of what `levelled` divided its median by. It is never stored
    traffic: float = 0.0  # likewise, of other work's memory traffic. Some kernels suffer more than `drift` allows for

    @classmethod
    def from_samples(cls, name: str, samples: Sequence[float], info: Mapping[str, Any]) -> "Record":
        from pytest_benchmark.stats import Stats

        stats = Stats()
        for sample in samples:
            stats.update(sample)
        entry: dict[str, Any] = {
            "group": None,
            "name": name,
            "fullname": name,
            "params": None,
            "param": None,
            "options": {},
        }
        return cls.from_stored(
            entry | {"extra_info": dict(info), "stats": stats.as_dict() | {"data": list(samples), "iterations": 1}}
        )

    @classmethod
    def from_stored(cls, entry: Any) -> "Record":
        """Of any format version. Raises WrongField."""
        stored = read_as(_Entry, entry, "a case")
        info = version1.upgraded(stored.extra_info)
        record = cls(stored.name, stored.stats, Conditions.from_stored(info), entry, details=stored.extra_info)
        record.kind, record.state = info.get("kind"), read_as(MachineState, info)
        if "model_sites" in info:
            record.kernel = read_as(KernelResult, info)
        if record.kind == "ranks":
            record.ranks = read_as(RanksResult, info)
        if "verdict" in info:
            record.verdict = read_as(Verdict, info["verdict"], "verdict")
        if not stored.stats.min <= stored.stats.median or min(record._positive_figures) <= 0:
            raise WrongField("a time or a ratio is not above zero, or the median is under the minimum")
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
        return "-".join([*setting_words(self.result.params), self.result.kernel]) + self.conditions.allowances

    def extra_info(self) -> dict[str, Any]:
        info = self.details | self.conditions.as_stored() | ({"kind": self.kind} if self.kind else {})
        info |= {name: value for name, value in asdict(self.state).items() if value is not None}
        if self.kernel:
            info |= {"activations": self.conditions.activations, "overlaps": self.conditions.overlaps}
            info |= asdict(self.kernel)
        if self.verdict:
            info["verdict"] = self.verdict.as_stored()
        return info

    def as_stored(self) -> dict[str, Any]:
        return {**self.entry, "name": self.name, "extra_info": self.extra_info()}

    @property
    def _positive_figures(self) -> list[float]:
        ratios = [self.verdict.ratio] if self.verdict and self.verdict.ratio is not None else []
        return [self.stats.min, self.stats.rounds, *(self.state.yardsticks or {}).values(), *ratios]


@dataclass(frozen=True)
class _Entry:
    name: str
    stats: Statistics
    extra_info: dict


def kernel_records(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if record.kernel]


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def short_name(name: str) -> str:
    """Without the test's name, where that is a built-in operation's. A case's id tells those apart."""
    test, _, case = name.partition("[")
    return case[:-1] if case and test in ("test_linear", "test_moe", "test_attention") else name
