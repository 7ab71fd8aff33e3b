"""What `quantbench ab` prints."""

from collections import Counter

from quantbench.paired.intervals import CONFIDENCE
from quantbench.paired.results import FAILING, Contest, MatchResult, Step, base_seconds
from quantbench.report.text import counted, duration, figure, table, wrapped
from quantbench.report.verdict_table import WORST_FIRST, listing


def match_lines(result: MatchResult) -> list[str]:
    shown = [each for each in result.contests if each.outcome != "skipped"]
    shown.sort(key=lambda each: (WORST_FIRST.index(each.outcome), -(each.estimate.ratio if each.estimate else 0)))
    lines = wrapped(
        f"{result.head} against {result.base}. Least effect {result.rule.least_effect * 100:g}%; "
        f"slower and faster are corrected for {counted(result.rule.cases, 'case')}."
    )
    if shown:
        lines += table(
            ["<case", "base", "head/\nbase", f"{CONFIDENCE:.0%}\ninterval", "pairs", "<verdict"], map(_row, shown)
        )
    for each in shown:
        if each.outcome in FAILING and each.reason:
            what = "runs on the base, and now skips: " * (each.outcome == "lost")
            lines += ["", f"{each.case.id} {what or 'is wrong in '}{each.reason}"]
    renamed = dict.fromkeys((e.case.kernel.name, e.base_kernel) for e in shown if e.base_kernel)
    skips = Counter(each.reason for each in result.contests if each.outcome == "skipped")
    lines += ["", *(f"{head} is set against {base}" for head, base in renamed if head != base)]
    lines += listing("only in the base:", result.gone)
    lines += listing("skipped on both sides:", (f"{count}: {reason}" for reason, count in skips.items()))
    outcomes = Counter(each.outcome for each in shown)
    counts = [f"{outcomes[name]} {name}" for name in WORST_FIRST if outcomes[name] or name == "slower"]
    lines.append(", ".join([f"{len(result.compared)} compared", *counts]))
    if outcomes["inconclusive"]:
        lines.append("For the inconclusive cases, raise --seconds or --least-effect, or use a quieter machine.")
    lines += _step_lines(result.steps()) + [f"ERROR: {complaint}" for complaint in result.complaints]
    if not result.compared and not result.complaints and not any(each.outcome in FAILING for each in shown):
        lines.append("ERROR: nothing was compared: select cases that both sides run, under the same kernel's name")
    return lines


def _row(contest: Contest) -> list[str]:
    if not (estimate := contest.estimate):
        return [contest.case.id, "-", "-", "-", "-", contest.outcome]
    figures = [f"{estimate.ratio:.3f}", f"{estimate.low:.3f}-{estimate.high:.3f}", str(len(contest.seconds[0]))]
    return [contest.case.id, duration(base_seconds(contest)), *figures, contest.outcome]


def _step_lines(steps: list[Step]) -> list[str]:
    if not steps:
        return []
    gaps: dict[str, int] = {}  # what a sum lacks -> its footnote
    rows = []
    for step in steps:
        mark = f"*{gaps.setdefault(', '.join(step.lacking), len(gaps) + 1)}" if step.lacking else ""
        base, head = step.base_seconds, step.head_seconds
        times = [figure(base * 1e3), figure(head * 1e3), f"{head / base - 1:+.1%}", f"{step.margin_seconds / base:.1%}"]
        rows.append([f"{step.model} tp{step.tp}", step.format, step.kernel, str(step.M), *times, mark])
    return [
        "",
        "One decode step: ms in linear layers only (time x calls per step)",
        *table(["<model", "<format", "<kernel", "M", "base", "head", "change", "+-", "<"], rows),
        *(line for lacking, number in gaps.items() for line in wrapped(f"*{number} incomplete: lacks {lacking}")),
    ]
