"""The earlier runs of each case, which the gate learns its noise from."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from quantbench.errors import InputError
from quantbench.results.gate.baseline import SavedRecord, saved_by_name
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import HISTORY, numbered_runs, read_run

MOST_RUNS = 30


def recent_runs(device_folders: Iterable[Path]) -> list[Path]:
    folders = [place for folder in device_folders for place in (folder, folder / HISTORY)]
    return [path for folder in folders for path in numbered_runs(folder)[-MOST_RUNS:]]


class History:
    def __init__(self, runs: Iterable[Run], problems: Sequence[str] = ()) -> None:
        self.problems = list(problems)
        self._entries = saved_by_name(runs)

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

    def around(self, accepted: SavedRecord) -> tuple[list[Record], int]:
        """The records under the same conditions, oldest first, and the place of the accepted one among them."""
        name, conditions = accepted.record.name, accepted.record.conditions
        alike = [saved for saved in self._entries.get(name, []) if not saved.record.conditions.differences(conditions)]
        distinct = {saved.identity: saved for saved in (accepted, *alike)}
        ordered = sorted(distinct.values(), key=lambda saved: saved.run.datetime)
        return [saved.record for saved in ordered], [saved.identity for saved in ordered].index(accepted.identity)
