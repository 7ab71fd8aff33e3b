"""What `quantbench ab` prints."""

from collections import Counter

from quantbench.paired.intervals import CONFIDENCE
from quantbench.paired.results import PairedCase, PairedResult
from quantbench.phrases import counted, duration
from quantbench.records.steps import step_changes
from quantbench.records.verdict import WORST_FIRST
from quantbench.report.sheet import Sheet, listing
from quantbench.report.step_table import change_sheets


def paired_sheets(result: PairedResult) -> list[Sheet]:
    shown = sorted((each for each in result.cases if each.verdict.outcome != "skipped"), key=lambda e: e.verdict.rank)
    title = (
        f"{result.head} against {result.base}. Least effect {result.rule.least_effect * 100:g}%; "
        f"slower and faster are corrected for {counted(result.rule.cases, 'case')}."
    )
    headers = ["<case", "base", "head/\nbase", f"{CONFIDENCE:.0%}\ninterval", "pairs", "<verdict"]
    skips = Counter(each.verdict.complaint for each in result.cases if each.verdict.outcome == "skipped")
    errors = [f"ERROR: {complaint}" for complaint in result.complaints]
    if not result.records and not errors and not any(each.verdict.has_failed for each in shown):
        errors.append("ERROR: nothing was compared: select cases that both sides run, under the same kernel's name")
    return [
        Sheet(title, headers, list(map(_row, shown))),
        *(_failure(each) for each in shown if each.verdict.has_failed and each.verdict.complaint),
        *listing("only in the base:", result.gone),
        *listing("skipped on both sides:", (f"{count}: {reason}" for reason, count in skips.items())),
        Sheet(notes=_summary(shown, len(result.records))),
        *change_sheets(step_changes(result.records)),
        Sheet(notes=errors),
    ]


def _row(paired: PairedCase) -> list[object]:
    verdict = paired.verdict
    if not (verdict.ratio and verdict.base_seconds):
        return [paired.case.id, "-", "-", "-", "-", verdict.outcome]
    figures = [f"{verdict.ratio:.3f}", f"{verdict.low:.3f}-{verdict.high:.3f}", verdict.pairs]
    return [paired.case.id, duration(verdict.base_seconds), *figures, verdict.outcome]


def _failure(paired: PairedCase) -> Sheet:
    what = "runs on the base, and now skips:" if paired.verdict.outcome == "lost" else "is wrong in"
    first, *rest = str(paired.verdict.complaint).splitlines()
    return Sheet(f"{paired.case.id} {what} {first}", verbatim=rest)


def _summary(shown: list[PairedCase], compared: int) -> list[str]:
    pairs = dict.fromkeys((each.case.kernel.name, each.base_kernel.name) for each in shown if each.base_kernel)
    lines = [f"{head} is set against {base}" for head, base in pairs if head != base]
    outcomes = Counter(each.verdict.outcome for each in shown)
    counts = [f"{outcomes[name]} {name}" for name in WORST_FIRST if outcomes[name] or name == "slower"]
    lines.append(", ".join([f"{compared} compared", *counts]))
    if outcomes["inconclusive"]:
        lines.append("For the inconclusive cases, raise --seconds or --least-effect, or use a quieter machine.")
    return lines
