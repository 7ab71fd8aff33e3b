"""The earlier runs of each case, which the gate learns its noise from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from quantbench.errors import InputError
from quantbench.results.files import HISTORY, numbered_runs, read_run
from quantbench.results.gate.baseline import Entry
from quantbench.results.record import Record
from quantbench.results.run import Run

MOST_RUNS = 30


def recent_runs(device_folders: Iterable[Path]) -> list[Path]:
    folders = [each for folder in device_folders for each in (folder, folder / HISTORY)]
    return [path for folder in folders for path in numbered_runs(folder)[-MOST_RUNS:]]


class History:
    def __init__(self, runs: Iterable[Run], problems: Sequence[str] = ()) -> None:
        self.problems = list(problems)
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for run in runs:
            for record in run.records:
                self._entries[record.name].append(Entry(record, run))

    @classmethod
    def read(cls, paths: Iterable[Path], before: Run | None = None) -> "History":
        """Without `before` and all later runs, which the gate could not know when it judged that one."""
        runs, problems = [], []
        for path in paths:
            try:
                runs.append(read_run(path))
            except InputError as error:  # a damaged file costs some knowledge of the noise, and stops nothing
                problems.append(f"left out of the history: {error}")
        return cls([run for run in runs if before is None or run.datetime < before.datetime], problems)

    def around(self, accepted: Entry) -> tuple[list[Record], int]:
        """The records under the same conditions, oldest first, and the place of the accepted one among them."""
        name, conditions = accepted.record.name, accepted.record.conditions
        alike = [each for each in self._entries[name] if not each.record.conditions.differences(conditions)]
        distinct = {each.identity: each for each in (accepted, *alike)}
        ordered = sorted(distinct.values(), key=lambda each: each.run.datetime)
        return [each.record for each in ordered], [each.identity for each in ordered].index(accepted.identity)
