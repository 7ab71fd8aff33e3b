"""The gate's verdicts on a run that is already saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError
from quantbench.results.gate.baseline import Baseline, counted_cases
from quantbench.results.gate.gone import GoneCase, complaint_about, gone_cases
from quantbench.results.gate.history import History, recent_runs
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import read_tolerances
from quantbench.results.gate.warnings import warnings_about
from quantbench.results.gate.work_judge import WorkJudge, incomparable_complaints
from quantbench.results.record import Record
from quantbench.results.run import Failure, Run
from quantbench.results.saved_run import HISTORY, read_run
from quantbench.results.verdict import Verdict, doubt_about
from quantbench.results.work import CountedCase, WorkVerdict


@dataclass(frozen=True)
class RunComparison:
    run: Run  # the later one
    verdicts: dict[str, Verdict]
    failures: dict[str, Failure]  # the later run's cases that failed before they had a time
    missing: list[str]  # only the baseline has these
    notes: list[str]
    complaints: list[str]
    gone: list[GoneCase]  # likewise, and the later run could not have had them
    work: dict[str, WorkVerdict]  # of the cases that were counted

    @property
    def has_failed(self) -> bool:
        verdicts: list[Verdict | WorkVerdict] = [*self.verdicts.values(), *self.work.values()]
        return bool(self.failures or self.complaints) or any(verdict.has_failed for verdict in verdicts)


def compare_runs(
    base: Path,
    head: Path,
    history_paths: Sequence[Path] = (),
    limits: Path | None = None,
    fail_inconclusive: bool = False,
    allow_unchecked: bool = False,
) -> RunComparison:
    accepted, run = read_run(base), read_run(head)
    if base.samefile(head) or ((run.records or run.counted) and accepted.identity == run.identity):
        raise InputError(
            f"the run in {head} is given twice, which compares nothing: give the baseline, and then a later run"
        )
    baseline: Baseline[Record] = Baseline([accepted])
    work_baseline: Baseline[CountedCase] = Baseline([accepted], counted_cases)
    devices = {str(record.conditions.device) for record in run.records}
    folder = base.absolute().parent
    folder = folder.parent if folder.name == HISTORY else folder
    storage = (
        folder.parent if folder.name in {*devices, *(c.conditions.device for c in run.counted)} else Path("baselines")
    )

    if absent := [path for path in history_paths if not path.exists()]:
        raise InputError(f"there is no {absent[0]}: give --history a saved run, or a folder of them")
    given = [file for path in history_paths for file in (recent_runs([path]) if path.is_dir() else [path])]
    history = History.read(given if history_paths else recent_runs(storage / device for device in sorted(devices)), run)
    tolerances = read_tolerances(limits, storage)
    timed = {record.name for record in run.records}
    judge = Judge(baseline, history, tolerances, selected=timed, counted=work_baseline.entries)
    verdicts = {record.name: judge.judge(record) for record in run.records}
    work = {case.name: WorkJudge(work_baseline, tolerances).judge(case) for case in run.counted}
    # The GPU of the baseline may have died, and work is no stand-in for its times.
    untimed = [name for name in (*run.skipped, *work) if name in baseline]
    lost: dict[str, Failure] = dict.fromkeys(untimed + [name for name in run.skipped if name in work_baseline], "lost")
    gone = gone_cases(baseline, run.scope) + gone_cases(work_baseline, run.scope)
    gone_names = {case.name for case in gone}
    failures = {name: how for name, how in (run.failures | lost).items() if name not in gone_names}
    accounted_for = {*verdicts, *work, *failures, *run.disturbed, *gone_names}
    missing = [name for name in (*baseline.entries, *work_baseline.entries) if name not in accounted_for]
    complaints = [] if run.complete else [f"{head} was interrupted, so it lacks some cases: run it again"]
    complaints += [note.removeprefix("ERROR: ") for note in run.notes if note.startswith("ERROR: ")]
    if (selected := [case.name for case in gone if case.is_selected]) and not allow_unchecked:
        complaints.append(complaint_about(selected))
    has_compared_work = any(verdict.is_compared for verdict in work.values())
    if incomparable := incomparable_complaints(work.items()):
        complaints += incomparable
    elif all(verdict.ratio is None for verdict in verdicts.values()) and not has_compared_work:
        complaints.append("nothing was compared: give two runs of the same cases, taken under the same conditions")
    if fail_inconclusive and (doubt := doubt_about(verdicts.values(), len(run.disturbed))):
        complaints.append(doubt)
    notes = judge.notes + warnings_about(run, judge.bases)
    return RunComparison(run, verdicts, failures, missing, notes, complaints, gone, work)
