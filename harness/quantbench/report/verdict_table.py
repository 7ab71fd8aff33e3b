"""What the gate says of a run."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping

from quantbench.gate.comparison import Comparison
from quantbench.gate.verdict import Verdict
from quantbench.report.text import counted, table, wrapped

MOST_LISTED = 24
WORST_FIRST = ("wrong", "lost", "failed", "slower", "incomparable", "inconclusive", "faster", "same", "new")
_ENOUGH_HISTORY = 4


def short_name(name: str) -> str:
    return name.removeprefix("test_linear[")[:-1] if name.startswith("test_linear[") else name


def comparison_lines(comparison: Comparison) -> list[str]:
    verdicts = comparison.verdicts
    lines = [*verdict_table(verdicts), ""]
    lines += listing("failed:", (f"{short_name(name)}: {v.complaint}" for name, v in verdicts.items() if v.complaint))
    lines += listing("failed in that run, before they had a time:", comparison.failures)
    lines += verdict_summary(verdicts) + listing("only in the baseline:", comparison.missing) + comparison.notes
    if all(verdict.ratio is None for verdict in verdicts.values()):
        lines.append("ERROR: nothing was compared: give two runs of the same cases, taken under the same conditions")
    return lines


def verdict_table(verdicts: Mapping[str, Verdict], most: int | None = None) -> list[str]:
    """Worst first."""
    ordered = sorted(verdicts.items(), key=lambda each: (WORST_FIRST.index(each[1].outcome), -(each[1].ratio or 0)))
    rows = [
        [short_name(name), *(f"{x:.2f}x" if x else "-" for x in (v.ratio, v.limit, v.machine)), v.outcome]
        for name, v in ordered[:most]
    ]
    rest = [f"and {len(ordered) - len(rows)} more"] * (len(rows) < len(ordered))
    return table(["<case", "time/\nbase", "fails\npast", "machine\ntaken out", "<verdict"], rows) + rest


def verdict_summary(verdicts: Mapping[str, Verdict]) -> list[str]:
    outcomes = Counter(verdict.outcome for verdict in verdicts.values())
    compared = [verdict for verdict in verdicts.values() if verdict.ratio is not None]
    counts = [f"{outcomes[name]} {name}" for name in ("slower", "same", "inconclusive", "faster", "new")]
    lines = [", ".join([f"{len(compared)} compared", *counts])]
    if limits := sorted(verdict.limit - 1 for verdict in compared if verdict.limit):
        history = statistics.median_low(verdict.history for verdict in compared)
        learned = f"learned from {counted(history, 'other run')}" if history else "guessed, with no other run"
        advice = ": add to the history with --benchmark-autosave" * (history < _ENOUGH_HISTORY)
        lines += wrapped(
            f"smallest slowdown that could be seen: {statistics.median(limits):.1%} for the middle case, "
            f"{limits[-1]:.1%} at worst. The noise is {learned}{advice}"
        )

    def named(outcome: str) -> Iterable[tuple[str, Verdict]]:
        return ((name, verdict) for name, verdict in verdicts.items() if verdict.outcome == outcome)

    stale = (f"{name}: {verdict.ratio:.2f}x" for name, verdict in named("faster"))
    lines += listing(
        "faster, so the baseline is stale and would hide a slowdown; accept a run with --benchmark-save:", stale
    )
    return lines + listing("new, and so not gated:", (name for name, _ in named("new")), None)


def listing(title: str, names: Iterable[str], most: int | None = MOST_LISTED) -> list[str]:
    listed = [f"  {name}" for name in names]
    rest = [f"  and {len(listed) - most} more"] if most and len(listed) > most else []
    return [title, *listed[:most], *rest] if listed else []
