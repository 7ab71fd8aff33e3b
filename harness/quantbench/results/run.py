"""A run: its records, the cases that left none, and where and when it was taken."""

import platform
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, TypeVar

from quantbench.files.schema import WrongField, read_as
from quantbench.results.failure_details import FaultLine
from quantbench.results.record import Record
from quantbench.results.scope import RunScope
from quantbench.results.work import CountedCase

_PACKAGES = ("torch", "triton", "onnxruntime", "transformers", "nvidia-modelopt", "tensorrt_llm", "quantbench")
_MOST_REASON_CHARACTERS = 2000

Kept = TypeVar("Kept", Record, CountedCase)  # what a run keeps of a case that was right
Failure = Literal["wrong", "lost", "failed"]
SimulatedOutcome = Literal["passed", "failed", "refused", "not run"]


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def as_reason(message: str) -> str:
    """Fit to be shared: short, and with each path cut down to its file's name."""
    return re.sub(r"(?<![\w/.:])(?:/[^\s/\"']+)+/(?=[^\s/])", "", message.strip())[:_MOST_REASON_CHARACTERS]


@dataclass
class Commit:
    id: str | None = "unversioned"
    time: str | None = None
    dirty: bool | None = False

    def __str__(self) -> str:
        if not re.fullmatch(r"[0-9a-f]{7,}", self.id or ""):
            return "no known commit"
        return f"commit {str(self.id)[:7]}{' with uncommitted changes' if self.dirty else ''}"


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    target: str | None
    cache_bytes: int
    bandwidth_gbps: float
    bandwidth_probe: str


@dataclass
class MachineInfo:
    """No host name and no path, since runs are shared."""

    system: str = ""
    machine: str = ""
    python_version: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    backends: dict[str, dict[str, str]] = field(default_factory=dict)  # the packages of each that took part
    devices: dict[str, DeviceInfo] = field(default_factory=dict)


@dataclass(frozen=True)
class CompilerChange:
    """Of one function, at its worst launch. Each pair is before and after."""

    target: str
    kernel: str
    function: str
    registers: list[int]
    spill_bytes: list[int]
    shared_bytes: list[int]
    cases: int


@dataclass
class Run:
    datetime: str = ""  # in UTC
    version: str = ""  # pytest-benchmark's
    commit_info: Commit = field(default_factory=Commit)
    machine_info: MachineInfo = field(default_factory=MachineInfo)
    complete: bool = True  # False if it was interrupted
    failures: dict[str, Failure] = field(default_factory=dict)  # the cases that failed before they had a time
    reasons: dict[str, str] = field(default_factory=dict)  # why each of them failed
    untimed_checks: list[str] = field(default_factory=list)  # those of them that never have one
    gone: list[str] = field(default_factory=list)  # those of them that only the baseline or the base has
    fault_lines: dict[str, FaultLine] = field(default_factory=dict)  # of those whose reason points at one
    replays: dict[str, str] = field(
        default_factory=dict
    )  # the command for each of them, and for each that the gate failed
    simulated: dict[str, dict[str, SimulatedOutcome]] = field(default_factory=dict)  # by target, and by case
    skipped: list[str] = field(default_factory=list)
    disturbed: list[str] = field(default_factory=list)  # right, but other processes left them no true time
    hazards: list[str] = field(default_factory=list)  # each HazardWarning
    gaps: list[str] = field(default_factory=list)  # what kernels refuse, or could not be checked on
    notes: list[str] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)  # what it was compared with, in words
    compiler_changes: list[CompilerChange] = field(default_factory=list)
    scope: RunScope | None = None  # of a run of the suite's kernel cases
    records: list[Record] = field(default_factory=list)
    counted: list[CountedCase] = field(default_factory=list)  # on the simulated GPU, in the place of records
    source: str = ""  # the file's name

    @classmethod
    def of(cls, records: Iterable[Record], **fields: Any) -> "Run":
        return cls(records=list(records), **fields).taken_now()

    def taken_now(self) -> "Run":
        """A copy with this moment and this machine."""
        packages = installed_versions(_PACKAGES)
        machine = MachineInfo(platform.system(), platform.machine(), platform.python_version(), packages)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        return replace(self, datetime=now, version=version("pytest-benchmark"), machine_info=machine)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Run":
        """Raises WrongField."""
        run = read_as(cls, stored | {"benchmarks": [], "records": [], "counted": []})
        run.records = _cases_in("benchmarks", stored.get("benchmarks"), Record.from_stored)
        run.counted = _cases_in("counted", stored.get("counted", []), CountedCase.from_stored)
        return run

    @property
    def identity(self) -> tuple[object, ...]:
        """One run can be saved twice."""
        times, counted = (record.seconds for record in self.records), (case.name for case in self.counted)
        return self.datetime, *self.failures, *times, *counted

    @property
    def label(self) -> str:
        return f"{self.source} at {self.commit_info}"

    def as_stored(self) -> dict[str, Any]:
        stored = asdict(replace(self, records=[], counted=[]))
        del stored["records"], stored["counted"], stored["source"]
        stored["benchmarks"] = [record.as_stored() for record in self.records]
        return stored | ({"counted": [case.as_stored() for case in self.counted]} if self.counted else {})


def _cases_in(name: str, entries: Any, read: Callable[[Any], Kept]) -> list[Kept]:
    if not isinstance(entries, list):
        raise WrongField(f"{name} is no list")
    cases = []
    for number, entry in enumerate(entries, 1):
        try:
            cases.append(read(entry))
        except WrongField as error:
            raise WrongField(f"in case {number}, {error}") from None
    return cases
