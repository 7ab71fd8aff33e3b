"""What each case is compared with: the newest accepted run that has it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from quantbench.errors import InputError
from quantbench.results.conditions import Conditions
from quantbench.results.record import Record, grouped
from quantbench.results.run import Kept, Run
from quantbench.results.saved_run import COMPILER, HISTORY, numbered_runs
from quantbench.results.work import CountedCase

CasesOf = Callable[[Run], list[Any]]  # one of the two below


def timed_cases(run: Run) -> list[Record]:
    return run.records


def counted_cases(run: Run) -> list[CountedCase]:
    return run.counted


@dataclass(frozen=True)
class SavedRecord(Generic[Kept]):
    record: Kept
    run: Run

    @property
    def identity(self: "SavedRecord[Record]") -> tuple[str, float]:
        """One run can be saved twice, as a baseline and as history."""
        return self.run.datetime, self.record.seconds


def saved_by_name(runs: Iterable[Run], cases_of: CasesOf = timed_cases) -> dict[str, list[SavedRecord]]:
    entries = (SavedRecord(record, run) for run in runs for record in cases_of(run))
    return grouped(entries, lambda entry: entry.record.name)


class Baseline(Generic[Kept]):
    def __init__(self, runs: Iterable[Run], cases_of: CasesOf = timed_cases) -> None:
        """Their dates decide which is the newest, since two branches can each accept a run of one number."""
        runs = sorted(runs, key=lambda run: run.datetime)
        if interrupted := [run.source for run in runs if not run.complete]:
            raise InputError(f"{interrupted[0]} was interrupted, so it is no baseline: use a run that finished")
        self.entries: dict[str, list[SavedRecord[Kept]]] = saved_by_name(runs, cases_of)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def find(self, name: str, conditions: Conditions) -> SavedRecord[Kept] | None:
        """The newest entry taken under these conditions, or else the newest under any."""
        newest_first = self.entries.get(name, [])[::-1]
        return min(newest_first, key=lambda entry: bool(entry.record.conditions.differences(conditions)), default=None)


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


def explain_no_match(baseline: Baseline[Record], conditions: Mapping[str, Conditions]) -> str | None:
    """None if one of the selected cases, each under its conditions, can be compared."""
    differences = []
    for name, here in conditions.items():
        if entry := baseline.find(name, here):
            there = entry.record.conditions
            differences.append(there.differences(here if here.op else replace(there, device=here.device)))
    if not differences:
        return (
            f"nothing to compare: the selected cases are all new, such as {next(iter(conditions))}: "
            "accept them with --benchmark-save=NAME"
        )
    if all(differences):
        return f"the baseline is not comparable ({differences[0]}): match it, or accept a run like this one"
    return None


def explain_no_baseline(storage: Path, device: str) -> str:
    folders = (path for path in storage.glob("*") if path.name not in (device, COMPILER))
    others = sorted(folder.name for folder in folders if numbered_runs(folder))
    elsewhere = f" (only for other devices: {', '.join(others)})" if others else ""
    history = " (autosaved runs are only history)" if numbered_runs(storage / device / HISTORY) else ""
    return f"no baseline for {device} in {storage}{elsewhere}{history}: accept a run with --benchmark-save=NAME"
