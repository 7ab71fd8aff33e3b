"""Each case's newest verdict, worst first and short enough for a pull request."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from quantbench.phrases import counted, duration
from quantbench.report.sheet import Sheet, listing, none_worse, times
from quantbench.report.step_table import change_sheets
from quantbench.report.work_table import operator_sheets, work_verdict_sheets, work_verdicts
from quantbench.results.failures import left_out_notes, trusted
from quantbench.results.gate.timeline import Timeline
from quantbench.results.gate.work_judge import incomparable_complaints
from quantbench.results.record import Record, short_name
from quantbench.results.run import CompilerChange
from quantbench.results.steps import step_changes
from quantbench.results.verdict import Verdict, doubt_about

_MOST_CASES, _MOST_UNCHANGED, _MOST_STEPS, _MOST_FUNCTIONS = 12, 3, 6, 12


def comment_sheets(timeline: Timeline) -> list[Sheet]:
    steps = change_sheets(step_changes(trusted(timeline.newest, timeline.failed_kernels)), _MOST_STEPS)
    newest = timeline.runs[-1]
    caveats = caveat_sheets(newest.hazards, newest.gaps, _MOST_CASES)
    return [*_cases(timeline), *_work(timeline), *caveats, *steps, *compiler_change_sheets(newest.compiler_changes)]


def caveat_sheets(hazards: Iterable[str], gaps: Iterable[str], most: int | None = None) -> list[Sheet]:
    """What a green verdict does not cover."""
    # Workers meet one hazard on different layers, so its figures differ.
    distinct = {hazard.partition(" (")[0]: hazard for hazard in hazards}
    return [
        *listing("HazardWarning: engines send what these kernels get wrong", distinct.values(), most),
        *listing("Not checked:", dict.fromkeys(gaps), most),
    ]


def _work(timeline: Timeline) -> list[Sheet]:
    verdicts = work_verdicts(timeline.counted)
    notable = sum(verdict.outcome not in ("same work", "new") for verdict in verdicts.values())
    replays = {name: command for run in timeline.runs for name, command in run.replays.items()}
    sheets = work_verdict_sheets(verdicts, min(max(notable, _MOST_UNCHANGED), _MOST_CASES), replays)
    return [*sheets, Sheet(notes=incomparable_complaints(verdicts.items())), *operator_sheets(timeline.counted)]


def _cases(timeline: Timeline) -> list[Sheet]:
    untimed = [(Verdict(how), name, None) for name, how in timeline.failures.items()]
    timed = [(record.verdict or Verdict("new"), record.name, record) for record in timeline.newest]
    cases = sorted(untimed + timed, key=lambda case: (case[0].rank[0], not case[0].changes, case[0].rank[1]))
    verdicts = [verdict for verdict, _, _ in cases]
    compared = sum(verdict.ratio is not None for verdict in verdicts)
    title = [f"{count} {wording}" for wording, count in Counter(verdict.wording for verdict in verdicts).items()]
    if doubt := doubt_about(verdicts):
        title.insert(len(title) if verdicts[0].has_failed else 0, "mostly inconclusive")
    is_only_simulated = bool(timeline.simulated or timeline.counted) and not timed
    title = _work_counts(timeline) + title + _simulated_counts(timeline)
    if is_only_simulated:
        title.append("nothing was timed")
    elif not compared:
        title.insert(0, "no time was compared" if timeline.counted else "nothing was compared")

    notable = sum(verdict.wording not in ("same", "new") for verdict in verdicts)
    shown = cases[: min(max(notable, min(compared, _MOST_UNCHANGED)), _MOST_CASES)]
    notes = [doubt] if doubt else []
    notes += arithmetic_notes(timeline.newest) + left_out_notes(timeline.newest, timeline.failed_kernels)
    if 0 < len(shown) < len(cases):
        notes.append(f"{counted(len(cases) - len(shown), 'more case')}, none worse than these")
    if limits := [verdict.limit - 1 for verdict in verdicts if verdict.limit]:
        notes.append(f"smallest slowdown that could be seen: {statistics.median(limits):.1%} for the middle case")
    if any(verdict.machine not in (None, 1) for verdict, _, _ in shown):
        notes.append("time / base has the machine's state taken out, and the two times do not")
    notes += [*_provenance(timeline), *timeline.notes]
    if not (compared or is_only_simulated):
        notes.append("give an earlier run too, or save one with `ab --save` or under --benchmark-compare")
    reach = "interval" if any(verdict.low for verdict in verdicts) else "fails past"
    headers = ["<verdict", "<case", "time", "time / base", reach, "base time"]
    columns = 2 if is_only_simulated else len(headers)
    table = Sheet(f"Kernels: {', '.join(title)}", headers[:columns], [_row(*case)[:columns] for case in shown], notes)
    return [table, *(_failure(timeline, name, verdict) for verdict, name, _ in shown if verdict.has_failed)]


def _work_counts(timeline: Timeline) -> list[str]:
    """Only what keeps it from being green."""
    verdicts = work_verdicts(timeline.counted).values()
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    parts = [f"{outcomes['more work']} with more work"] if outcomes["more work"] else []
    parts += [f"{outcomes['incomparable']} whose work cannot be compared"] if outcomes["incomparable"] else []
    is_idle = verdicts and not any(verdict.is_compared for verdict in verdicts)
    return parts or (["no work was compared"] if is_idle else [])


def _simulated_counts(timeline: Timeline) -> list[str]:
    """What keeps the run from being green comes first."""
    counts = Counter(pair for name, pair in timeline.simulated.items() if name not in timeline.failures)
    not_run = sum(count for (_, outcome), count in counts.items() if outcome == "not run")
    parts = [f"{not_run} could not be run"] if not_run else []
    if counts and not timeline.runs[-1].complete:
        parts.append("interrupted")
    elif counts and not (not_run or timeline.failures) and any(note.startswith("ERROR") for note in timeline.notes):
        parts.append("the run failed")
    passed = {target: count for (target, outcome), count in counts.items() if outcome == "passed"}
    return parts + [f"{counted(count, 'case')} right on a simulated {target}" for target, count in passed.items()]


def _failure(timeline: Timeline, name: str, verdict: Verdict) -> Sheet:
    """Why, where, and how to see it again."""
    run = timeline.last_word_on(name)
    reason = (verdict.complaint or run.reasons.get(name, "")).partition("\n")[0]
    verbatim = [str(line) for line in (run.fault_lines.get(name), run.replays.get(name)) if line]
    return Sheet(notes=[f"{name}: {reason or verdict.wording}"], verbatim=verbatim) if reason or verbatim else Sheet()


def _row(verdict: Verdict, name: str, record: Record | None) -> list[str]:
    if record is None:
        return [verdict.wording, short_name(name), "-", "-", "-", "-"]
    reach = f"{verdict.low:.2f}-{verdict.high:.2f}" if verdict.low and verdict.high else times(verdict.limit)
    base = verdict.base_seconds or (verdict.ratio and record.seconds / verdict.ratio / (verdict.machine or 1))
    figures = duration(record.seconds), times(verdict.ratio), reach, duration(base) if base else "-"
    return [verdict.wording, short_name(name) + record.conditions.allowances, *figures]


def arithmetic_notes(records: Iterable[Record]) -> list[str]:
    changes = ((record.kernel.kernel, record.verdict.changes) for record in records if record.kernel and record.verdict)
    return [f"{kernel} has other arithmetic: {change}" for kernel, change in dict.fromkeys(changes) if change]


def _provenance(timeline: Timeline) -> list[str]:
    run = timeline.runs[-1]
    devices = dict.fromkeys(str(record.conditions.device) for record in timeline.newest)
    lines = [f"on {', '.join(devices)}"] if devices else []
    return [*lines, f"newest run: {run.label}", *(f"base: {base}" for base in run.bases)]


def compiler_change_sheets(changes: Sequence[CompilerChange]) -> list[Sheet]:
    """More spills first, and then more registers."""

    def growth(pair: list[int]) -> int:
        return sum(pair[1:]) - sum(pair[:1])

    ordered = sorted(changes, key=lambda change: (-growth(change.spill_bytes), -growth(change.registers)))
    rows = []
    for change in ordered[:_MOST_FUNCTIONS]:
        pairs = change.registers, change.spill_bytes, change.shared_bytes
        usage = (" to ".join(map(str, dict.fromkeys(pair))) for pair in pairs)
        rows.append([change.target, change.kernel, change.function, *usage, change.cases])
    notes = none_worse(len(ordered) - len(rows))
    headers = ["<target", "<kernel", "<launch", "registers", "spilled bytes", "shared bytes", "cases"]
    return [Sheet("Registers and spills that changed", headers, rows, notes)] if rows else []
