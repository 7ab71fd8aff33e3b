"""Each case's newest verdict, worst first and short enough for a pull request."""

import statistics
from collections import Counter

from quantbench.gate.timeline import Timeline
from quantbench.phrases import counted, duration
from quantbench.records.record import short_name
from quantbench.records.steps import step_changes
from quantbench.records.verdict import Verdict
from quantbench.report.sheet import Sheet
from quantbench.report.step_table import change_sheets
from quantbench.report.verdict_table import times

_MOST_CASES, _MOST_UNCHANGED, _MOST_STEPS = 12, 3, 6


def comment_sheets(timeline: Timeline) -> list[Sheet]:
    return [_cases(timeline), *change_sheets(step_changes(timeline.newest), _MOST_STEPS)]


def _cases(timeline: Timeline) -> Sheet:
    cases: list[tuple[Verdict, str, float | None]] = [
        (Verdict(how), name, None) for name, how in timeline.failures.items()
    ]
    cases += [(record.verdict or Verdict("new"), record.name, record.seconds) for record in timeline.newest]
    cases.sort(key=lambda case: case[0].rank)
    verdicts = [verdict for verdict, _, _ in cases]
    compared = sum(verdict.ratio is not None for verdict in verdicts)
    counts = [f"{count} {outcome}" for outcome, count in Counter(verdict.outcome for verdict in verdicts).items()]
    title = ", ".join(counts if compared else ["nothing was compared", *counts])

    notable = sum(verdict.outcome not in ("same", "new") for verdict in verdicts)
    shown = cases[: min(max(notable, min(compared, _MOST_UNCHANGED)), _MOST_CASES)]
    notes = (
        [f"{counted(len(cases) - len(shown), 'more case')}, none worse than these"]
        if 0 < len(shown) < len(cases)
        else []
    )
    if limits := [verdict.limit - 1 for verdict in verdicts if verdict.limit]:
        notes.append(f"smallest slowdown that could be seen: {statistics.median(limits):.1%} for the middle case")
    notes += timeline.notes
    if not compared:
        notes.append("give an earlier run too, or save one with `ab --save` or under --benchmark-compare")
    last = "interval" if any(verdict.low for verdict in verdicts) else "fails past"
    return Sheet(
        f"Kernels: {title}", ["<verdict", "<case", "time", "time / base", last], [_row(*each) for each in shown], notes
    )


def _row(verdict: Verdict, name: str, seconds: float | None) -> list[str]:
    doubt = f"{verdict.low:.2f}-{verdict.high:.2f}" if verdict.low and verdict.high else times(verdict.limit)
    return [verdict.outcome, short_name(name), duration(seconds) if seconds else "-", times(verdict.ratio), doubt]
