"""Each case's newest verdict, worst first and short enough for a pull request."""

import statistics
from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from quantbench.report.arm_sheets import Sheet
from quantbench.report.results import grouped, kernel_results, manner, missing_sites, step_seconds
from quantbench.report.saved_runs import SavedRuns
from quantbench.report.text import counted, duration, figure
from quantbench.report.verdict_table import WORST_FIRST, short_name

_MOST_CASES, _MOST_UNCHANGED, _MOST_STEPS = 12, 3, 6


def verdict_sheets(saved: SavedRuns) -> list[Sheet]:
    return [sheet for sheet in (_cases(saved), _steps(saved)) if sheet]


def _cases(saved: SavedRuns) -> Sheet:
    cases: list[dict[str, Any]] = [{"name": name, "outcome": outcome} for name, outcome in saved.failures.items()]
    for record in saved.newest:
        verdict = record["extra_info"].get("verdict", {"outcome": "new"})
        cases.append(verdict | {"name": record["name"], "seconds": record["stats"]["median"]})
    cases.sort(key=lambda case: (WORST_FIRST.index(case["outcome"]), -case.get("ratio", 0)))
    outcomes, compared = Counter(case["outcome"] for case in cases), sum("ratio" in case for case in cases)
    counts = [f"{count} {outcome}" for outcome, count in outcomes.items()]
    title = ", ".join(counts if compared else ["nothing was compared", *counts])

    notable = sum(count for outcome, count in outcomes.items() if outcome not in ("same", "new"))
    shown = cases[: min(max(notable, min(compared, _MOST_UNCHANGED)), _MOST_CASES)]
    notes = [f"{counted(len(cases) - len(shown), 'more case')}, none worse than these"] * (0 < len(shown) < len(cases))
    if limits := [case["limit"] - 1 for case in cases if "limit" in case]:
        notes.append(f"smallest slowdown that could be seen: {statistics.median(limits):.1%} for the middle case")
    notes += saved.notes
    if not compared:
        notes.append("give an earlier run too, or save one with `ab --save` or under --benchmark-compare")
    last = "interval" if any("low" in case for case in cases) else "fails past"
    return Sheet(f"Kernels: {title}", ["<verdict", "<case", "time", "time / base", last], list(map(_row, shown)), notes)


def _row(case: Mapping[str, Any]) -> list[str]:
    ratio, limit = (f"{case[name]:.2f}x" if name in case else "-" for name in ("ratio", "limit"))
    doubt = f"{case['low']:.2f}-{case['high']:.2f}" if "low" in case else limit
    return [
        case["outcome"],
        short_name(case["name"]),
        duration(case["seconds"]) if "seconds" in case else "-",
        ratio,
        doubt,
    ]


def _steps(saved: SavedRuns) -> Sheet | None:
    results = [each for each in kernel_results(saved.newest) if "ratio" in each.get("verdict", {})]
    steps = []
    kind_of_step = itemgetter("model", "tp", "variant", "kernel", "M")
    for (_, (model, world, variant, kernel, batch)), own in grouped(
        results, lambda r: (manner(r), kind_of_step(r))
    ).items():
        now = step_seconds(own)
        before = step_seconds(each | {"seconds": each["seconds"] / each["verdict"]["ratio"]} for each in own)
        row = [f"{model} tp{world}", variant, kernel, str(batch), figure(now * 1e3) + " *" * bool(missing_sites(own))]
        steps.append((now / before, [*row, f"{now / before - 1:+.1%}"]))
    if not steps:
        return None
    rows = [row for _, row in sorted(steps, reverse=True)[:_MOST_STEPS]]
    notes = ["linear layers only. A change here is an estimate: the verdicts above say which are real"]
    notes += ["* some of the model's shape classes are not in the sum"] * any("*" in row[4] for row in rows)
    notes += [f"{len(steps) - len(rows)} more, none worse than these"] * (len(rows) < len(steps))
    return Sheet("One decode step", ["<model", "<format", "<kernel", "M", "ms", "change"], rows, notes)
