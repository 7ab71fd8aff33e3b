"""What each case is compared with: the newest accepted run that has it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantbench.errors import InputError
from quantbench.gate.runs import COMPILER, HISTORY, Record, numbered_runs, read_run

# Two times mean the same only if all of these agree.
CONDITIONS = ("device", "timer", "cache", "threads", "K", "N", "rows", "scheme", "workload")


@dataclass(frozen=True)
class Entry:
    record: Record
    source: str  # the file's name
    saved: str = ""  # the run's date and time, in UTC

    @property
    def identity(self) -> tuple[str, float]:
        return self.saved, self.record["stats"]["median"]

    @property
    def conditions(self) -> tuple[str, ...]:
        return tuple(str(self.record["extra_info"].get(name)) for name in CONDITIONS)

    def differences(self, conditions: Mapping[str, Any]) -> str:
        stored = self.record["extra_info"]
        changed = [name for name in CONDITIONS if name in conditions and stored.get(name) != conditions[name]]
        return ", ".join(f"{name} {stored.get(name)} there and {conditions[name]} here" for name in changed)


def read_entries(path: Path) -> list[Entry]:
    return entries_of(read_run(path), path)


def entries_of(run: Mapping[str, Any], path: Path) -> list[Entry]:
    return [Entry(record, path.name, str(run.get("datetime", ""))) for record in run["benchmarks"]]


class Baseline:
    def __init__(self, paths: Sequence[Path]) -> None:
        """`paths` go from oldest to newest."""
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        for path in paths:
            self.add(read_entries(path))

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.entries[entry.record["name"]].append(entry)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def find(self, name: str, conditions: Mapping[str, Any]) -> Entry | None:
        """The newest entry taken under these conditions, or else the newest under any."""
        newest_first = self.entries.get(name, [])[::-1]
        return min(newest_first, key=lambda entry: bool(entry.differences(conditions)), default=None)


def accepted_runs(storage: Path, devices: Iterable[str]) -> list[Path]:
    return [path for device in devices for path in numbered_runs(storage / device)]


def named_runs(storage: Path, devices: Iterable[str], wanted: str) -> list[Path]:
    """The runs that `--benchmark-compare=WANTED` means: a file, or a run's number or name."""
    if wanted.lower().endswith(".json") and Path(wanted).is_file():
        return [Path(wanted)]

    def is_wanted(path: Path) -> bool:
        number, _, name = path.stem.partition("_")
        return wanted in (path.name, path.stem, name) or wanted.zfill(len(number)) == number

    # Accepted runs and history are numbered apart, so the history is searched only for what the former lack.
    for folders in ([storage / device for device in devices], [storage / device / HISTORY for device in devices]):
        if found := [path for folder in folders for path in numbered_runs(folder) if is_wanted(path)]:
            return found
    if Path(wanted.partition("::")[0]).exists():
        raise InputError(f"{wanted} was taken as the name of a baseline: put test paths before --benchmark-compare")
    raise InputError(f"this device has no saved run {wanted!r} in {storage}: give a run's number, name or file")


def explain_no_baseline(storage: Path, device: str) -> str:
    others = sorted(
        path.name for path in storage.glob("*") if path.name not in (device, COMPILER) and numbered_runs(path)
    )
    elsewhere = f" (only for other devices: {', '.join(others)})" if others else ""
    history = " (autosaved runs are only history)" if numbered_runs(storage / device / HISTORY) else ""
    return f"no baseline for {device} in {storage}{elsewhere}{history}: accept a run with --benchmark-save=NAME"
