"""Where a run of the suite is saved."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from quantbench.errors import InputError
from quantbench.files.saving import DEVICE_FOLDER, require_writable, require_writable_file
from quantbench.results.record import grouped
from quantbench.results.run import Run
from quantbench.results.saved_run import HISTORY, add_run, rescue, write_run


@dataclass(frozen=True)
class Destinations:
    storage: Path
    accepted: str | None  # the name to accept it under
    history: str | None  # the name to add it to the history under
    file: Path | None

    @property
    def any(self) -> bool:
        return bool(self.accepted or self.history or self.file)

    def require_writable(self, inputs: Iterable[Path | None]) -> None:
        """Find out before the run, not after it."""
        if self.accepted or self.history:
            require_writable(self.storage)
        if self.file:
            folder = self.file.resolve().parent
            folder = folder.parent if folder.name == HISTORY else folder
            if folder.parent == self.storage.resolve() and re.fullmatch(DEVICE_FOLDER, folder.name):
                raise InputError(
                    f"{self.file} would be taken for a baseline: use --benchmark-save=NAME, or another folder"
                )
            require_writable_file(self.file, inputs)

    def save(self, run: Run, own_device: str) -> tuple[list[Path], list[str]]:
        """The files that were written, and complaints."""
        accepted, history, complaints = self.accepted, self.history, []
        if accepted and not run.complete:
            accepted, history = None, history or f"{accepted}-incomplete"
            complaints.append("the run was interrupted, so it is kept as history and not accepted: run it again")
        saves: list[Callable[[], Path]] = []
        # A run of failures alone is no baseline, but without it a report would show the last good one.
        for device, own in (_by_device(run) or {own_device: run}).items():
            if accepted and (own.records or own.counted):
                saves.append(partial(add_run, self.storage / device, accepted, own))
            if history and (own.records or own.counted or run.failures):
                saves.append(partial(add_run, self.storage / device / HISTORY, history, own))
        if self.file:
            saves.append(partial(write_run, self.file, run))
        saved, problems = [], []
        for save in saves:
            try:
                saved.append(save())
            except InputError as error:
                problems.append(str(error))
        return saved, complaints + ([problems[0] + rescue(run)] if problems else [])


def _by_device(run: Run) -> dict[str, Run]:
    timed = grouped(run.records, lambda record: str(record.conditions.device))
    counted = grouped(run.counted, lambda case: str(case.conditions.device))
    return {
        device: replace(run, records=timed.get(device, []), counted=counted.get(device, []))
        for device in (*timed, *counted)
    }
