"""What the gate says of a run."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from quantbench.phrases import counted, printable
from quantbench.report.sheet import Sheet, listing, times
from quantbench.report.work_table import work_verdict_sheets
from quantbench.results.gate.comparison import RunComparison
from quantbench.results.gate.gone import GoneCase
from quantbench.results.record import Record, grouped, short_name
from quantbench.results.verdict import Verdict, doubt_about

_ENOUGH_HISTORY = 4


def comparison_sheets(comparison: RunComparison) -> list[Sheet]:
    verdicts, run = comparison.verdicts, comparison.run
    complaints = (f"{short_name(name)}: {verdict.complaint}" for name, verdict in verdicts.items() if verdict.complaint)
    return [
        *(verdict_sheets(verdicts, run.records) if verdicts or not comparison.work else []),
        *work_verdict_sheets(comparison.work),
        *listing("failed:", complaints),
        *listing("failed in that run, before they had a time:", failure_lines(comparison.failures, run.reasons)),
        *gone_sheets(comparison.gone),
        *listing("only in the baseline:", comparison.missing),
        Sheet(notes=comparison.notes + [f"ERROR: {complaint}" for complaint in comparison.complaints]),
    ]


def failure_lines(names: Iterable[str], reasons: Mapping[str, str]) -> list[str]:
    return [f"{name}: {printable(reasons[name].splitlines()[0])}" if reasons.get(name) else name for name in names]


def verdict_sheets(verdicts: Mapping[str, Verdict], records: Iterable[Record]) -> list[Sheet]:
    """Worst first."""
    allowances = {record.name: record.conditions.allowances for record in records}
    rows = []
    for name in sorted(verdicts, key=lambda name: verdicts[name].rank):
        verdict = verdicts[name]
        ratios = map(times, (verdict.ratio, verdict.limit, verdict.machine))
        rows.append([short_name(name) + allowances[name], *ratios, verdict.outcome])
    stale = (f"{name}: {times(verdict.ratio)}" for name, verdict in verdicts.items() if verdict.outcome == "faster")
    new = (name for name, verdict in verdicts.items() if verdict.outcome == "new")
    doubt = doubt_about(verdicts.values())
    return [
        Sheet(f"WARNING: {doubt}. Accept a baseline on a quiet machine, or add history" if doubt else ""),
        Sheet("", ["<case", "time/\nbase", "fails\npast", "machine\ntaken out", "<verdict"], rows),
        Sheet(notes=_summary(list(verdicts.values()))),
        *listing(
            "faster, so the baseline is stale and would hide a slowdown; accept a run with --benchmark-save:", stale
        ),
        *listing("new, and so not gated:", new, None),
    ]


def gone_sheets(gone: Sequence[GoneCase]) -> list[Sheet]:
    def title(case: GoneCase) -> str:
        return f"in the baseline{'' if case.is_selected else ' and not asked for'}, but their {case.what} is gone:"

    lists = grouped(sorted(gone, key=lambda case: not case.is_selected), title)
    return [sheet for heading, cases in lists.items() for sheet in listing(heading, (case.name for case in cases))]


def _summary(verdicts: list[Verdict]) -> list[str]:
    outcomes: Counter[str] = Counter(verdict.outcome for verdict in verdicts)
    compared = [verdict for verdict in verdicts if verdict.ratio is not None]
    counts = [f"{outcomes[name]} {name}" for name in ("slower", "same", "inconclusive", "faster", "new")]
    lines = [", ".join([f"{len(compared)} compared", *counts])]  # scripts read this line
    if limits := sorted(verdict.limit - 1 for verdict in compared if verdict.limit):
        history = statistics.median_low(verdict.history or 0 for verdict in compared)
        learned = f"learned from {counted(history, 'other run')}" if history else "guessed, with no other run"
        advice = ": add to the history with --benchmark-autosave" if history < _ENOUGH_HISTORY else ""
        lines.append(
            f"smallest slowdown that could be seen: {statistics.median(limits):.1%} for the middle case, "
            f"{limits[-1]:.1%} at worst. The noise is {learned}{advice}"
        )
    return lines
