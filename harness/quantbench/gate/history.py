"""The earlier runs of each case, which the gate learns its noise from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from quantbench.errors import InputError
from quantbench.gate.baseline import Entry, read_entries
from quantbench.gate.runs import HISTORY, numbered_runs

MOST_RUNS = 30


def recent_runs(device_folders: Iterable[Path]) -> list[Path]:
    folders = [each for folder in device_folders for each in (folder, folder / HISTORY)]
    return [path for folder in folders for path in numbered_runs(folder)[-MOST_RUNS:]]


class History:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.problems: list[str] = []  # a damaged file costs some knowledge of the noise, and stops nothing
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for path in paths:
            try:
                self.add(read_entries(path))
            except InputError as error:
                self.problems.append(f"left out of the history: {error}")

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries[entry.record["name"]].append(entry)

    def forget_from(self, run: Sequence[Entry]) -> None:
        """Drop that run and all later ones, which the gate could not know when it judged it."""
        for judged in run:
            entries = self._entries[judged.record["name"]]
            entries[:] = [each for each in entries if each.saved <= judged.saved and each.identity != judged.identity]

    def around(self, accepted: Entry) -> tuple[list[Entry], int]:
        """The runs under the same conditions, oldest first, and the place of the accepted one among them."""
        conditions = accepted.record["extra_info"]
        alike = [each for each in self._entries[accepted.record["name"]] if not each.differences(conditions)]
        # One run can be saved twice, as a baseline and as history.
        distinct = {each.identity: each for each in (accepted, *alike)}
        ordered = sorted(distinct.values(), key=lambda each: each.saved)
        return ordered, [each.identity for each in ordered].index(accepted.identity)
