"""What `quantbench ab` prints."""

from collections import Counter

from quantbench.phrases import counted, duration, percent
from quantbench.report.comment import arithmetic_notes, caveat_sheets, compiler_change_sheets
from quantbench.report.sheet import Sheet, listing
from quantbench.report.step_table import change_sheets
from quantbench.report.work_table import operator_sheets, work_sheets, work_verdict_sheets, work_verdicts
from quantbench.results.verdict import WORST_FIRST, doubt_about
from quantbench.runner.ab.intervals import CONFIDENCE
from quantbench.runner.ab.results import PairedCase, PairedResult
from quantbench.runner.ab.simulating import SideOutcome

_SIDE_WORDS = {"passed": "right", "failed": "wrong", "refused": "skips", "not run": "not run"}


def paired_sheets(result: PairedResult) -> list[Sheet]:
    shown = [paired for paired in result.cases if paired.verdict.outcome != "skipped"]
    shown.sort(key=lambda paired: paired.verdict.rank)
    title = (
        f"{result.head.label} against {result.base.label}. Least effect {percent(result.rule.least_effect)}; "
        f"slower and faster are corrected for {counted(result.rule.cases, 'case')}."
    )
    headers = ["<case", "base", "head/\nbase", f"{CONFIDENCE:.0%}\ninterval", "pairs", "<verdict"]
    skips = Counter(paired.verdict.complaint for paired in result.cases if paired.verdict.outcome == "skipped")
    skips.update(pair.head.reason for pair in result.simulated if pair.is_skipped)
    errors = [f"ERROR: {complaint}" for complaint in result.complaints]
    has_timing = bool(result.cases or not result.simulated)
    if result.is_empty and not errors and not result.has_failed_case:
        errors.append("ERROR: nothing was compared: select cases that both sides run, under the same kernel's name")
    return [
        Sheet(f"WARNING: {doubt}" if (doubt := doubt_about(paired.verdict for paired in shown)) else ""),
        Sheet(title, headers, list(map(_row, shown))) if has_timing else Sheet(),
        *(
            _failure(paired.case.id, paired.verdict.outcome, paired.verdict.complaint)
            for paired in shown
            if paired.verdict.has_failed and paired.verdict.complaint
        ),
        *_simulated_sheets(result),
        *listing("lost, since HEAD has no such kernel or format:", (case.id for case in result.gone_cases)),
        *listing("only in the base:", result.gone),
        *listing("skipped on both sides:", (f"{count}: {reason}" for reason, count in skips.items())),
        Sheet(notes=arithmetic_notes(result.records) + (_summary(shown, len(result.records)) if has_timing else [])),
        *change_sheets(result.steps),
        *compiler_change_sheets(result.compiler_changes),
        *caveat_sheets(result.all_caveats.hazards, result.all_caveats.gaps),
        Sheet(notes=errors),
    ]


def _row(paired: PairedCase) -> list[object]:
    verdict, name = paired.verdict, paired.case.id + paired.conditions.allowances
    if not (verdict.ratio and verdict.base_seconds):
        return [name, "-", "-", "-", "-", verdict.outcome]
    figures = [f"{verdict.ratio:.3f}", f"{verdict.low:.3f}-{verdict.high:.3f}", verdict.pairs]
    return [name, duration(verdict.base_seconds), *figures, verdict.wording]


def _failure(case: str, outcome: str, complaint: str) -> Sheet:
    what = "runs on the base, and now skips:" if outcome == "lost" else "is wrong in"
    first, *rest = complaint.splitlines()
    return Sheet(f"{case} {what} {first}", verbatim=rest)


def _simulated_sheets(result: PairedResult) -> list[Sheet]:
    shown = [pair for pair in result.simulated if not pair.is_skipped]
    if not shown:
        return []
    shown.sort(key=lambda pair: (not pair.failure, pair.head.outcome == "passed"))
    targets = " and ".join(dict.fromkeys(pair.case.target for pair in shown))
    title = f"{result.head.label} against {result.base.label}, on a simulated {targets}."
    rows = [[pair.case.id, *_side_cells(pair.base), *_side_cells(pair.head)] for pair in shown]
    sheets = [Sheet(title, ["<case", "<base", "error", "<head", "error"], rows)]
    for pair in shown:
        if pair.failure:
            side = f"{result.head.label}: " if pair.failure == "wrong" else ""
            sheets.append(_failure(pair.case.id, pair.failure, side + pair.head.reason))
    right = sum(pair.head.outcome == "passed" for pair in shown)
    summary = f"HEAD is right in {right} of {counted(len(shown), 'case')}. Nothing was timed, with no {targets} GPU."
    work = work_sheets(result.counted) + operator_sheets(result.counted)
    work += work_verdict_sheets(work_verdicts(result.counted))
    return [*sheets, *work, Sheet(notes=[*result.base_notes, summary])]


def _side_cells(side: SideOutcome | None) -> list[str]:
    if side is None:
        return ["-", "-"]
    return [_SIDE_WORDS[side.outcome], "-" if side.rel_error is None else f"{side.rel_error:.0e}"]


def _summary(shown: list[PairedCase], compared: int) -> list[str]:
    pairs = dict.fromkeys((paired.case.kernel.key, paired.base_kernel.key) for paired in shown if paired.base_kernel)
    lines = [f"{head} is set against {base}" for head, base in pairs if head != base]
    wordings = Counter({"slower": 0})
    wordings.update(paired.verdict.wording for paired in shown)
    in_order = sorted(wordings, key=lambda wording: list(map(str, WORST_FIRST)).index(wording.split()[0]))
    counts = [f"{wordings[wording]} {wording}" for wording in in_order]
    lines.append(", ".join([f"{compared} compared", *counts]))
    if any(paired.verdict.outcome == "inconclusive" for paired in shown):
        lines.append("For the inconclusive cases, raise --seconds or --least-effect, or use a quieter machine.")
    return lines
