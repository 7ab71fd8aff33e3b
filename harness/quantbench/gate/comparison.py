"""The gate's verdicts on a run that is already saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError
from quantbench.gate.baseline import Baseline, entries_of
from quantbench.gate.history import History, recent_runs
from quantbench.gate.limits import read_limits
from quantbench.gate.runs import HISTORY, read_run
from quantbench.gate.verdict import Judge, Verdict


@dataclass(frozen=True)
class Comparison:
    verdicts: dict[str, Verdict]
    failures: dict[str, str]  # the later run's cases that failed before they had a time
    missing: list[str]  # only the baseline has these
    notes: list[str]

    @property
    def has_failed(self) -> bool:
        verdicts = self.verdicts.values()
        return (
            bool(self.failures)
            or any(each.complaint for each in verdicts)
            or all(each.ratio is None for each in verdicts)
        )


def compare_runs(base: Path, head: Path, history_paths: Sequence[Path] = (), limits: Path | None = None) -> Comparison:
    baseline, stored = Baseline([base]), read_run(head)
    run, failures = entries_of(stored, head), stored.get("failures", {})
    failures |= {name: "lost" for name in map(str, stored.get("skipped", [])) if name in baseline}
    if base.samefile(head):
        raise InputError(f"{head} is given twice, which compares nothing: give the baseline, and then a later run")
    devices = {str(entry.record["extra_info"].get("device")) for entry in run}
    folder = base.absolute().parent
    folder = folder.parent if folder.name == HISTORY else folder
    storage = folder.parent if folder.name in devices else Path("baselines")

    if absent := [path for path in history_paths if not path.exists()]:
        raise InputError(f"there is no {absent[0]}: give --history a saved run, or a folder of them")
    given = [each for path in history_paths for each in (recent_runs([path]) if path.is_dir() else [path])]
    history = History(given if history_paths else recent_runs(storage / device for device in sorted(devices)))
    history.forget_from(run)
    judge = Judge(baseline, history, read_limits(limits, storage))
    verdicts = {entry.record["name"]: judge.judge(entry.record) for entry in run}
    missing = [name for name in baseline.entries if name not in verdicts and name not in failures]
    return Comparison(verdicts, failures, missing, judge.notes)
