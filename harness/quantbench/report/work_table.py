"""The work that the simulated GPU counted, and how it compares with a base's. It shows no time, and ranks nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from quantbench.phrases import counted, figure
from quantbench.report.sheet import Sheet, listing, none_worse, times
from quantbench.results.record import grouped, short_name
from quantbench.results.work import COMPARED, CallWork, CountedCase, WorkVerdict

_WARP = 32
_MOST_CASES_WITH_ROWS, _MOST_EXPLAINED = 12, 3
_COUNTS = ["instructions\na weight", "bytes a byte\nof operands", "wavefronts\n/ fewest", "launches"]
_RATIOS = ["instructions", "global\nbytes", "shared\nwavefronts", "launches", "torch's\nbytes", "torch's\ncalls"]


def work_sheets(cases: Sequence[CountedCase], has_rows: bool = False) -> list[Sheet]:
    """Without `has_rows`, the layers of a long run share a row."""
    sheets = []
    for target, own in grouped(cases, lambda case: case.result.target).items():
        if has_rows or len(own) <= _MOST_CASES_WITH_ROWS:
            headers: list[str] = ["<case"]
            rows: list[list[object]] = [[_label(case), *_count_cells([case.call])] for case in own]
        else:
            headers = ["<kernel", "<format", "M", "layers"]
            by_kernel = grouped(own, lambda case: (case.kernel_label, case.result.variant, case.result.M))
            rows = [[*key, len(alike), *_count_cells([one.call for one in alike])] for key, alike in by_kernel.items()]
        title = f"Work of one call on a simulated {target}. These are counts, not times"
        sheets.append(Sheet(title, [*headers, *_COUNTS], rows))
    return sheets


def _label(case: CountedCase) -> str:
    return short_name(case.name) + case.conditions.allowances


def _count_cells(calls: Sequence[CallWork]) -> list[object]:
    def share(part: int, whole: int) -> str:
        return figure(part / whole) if whole else "-"

    launches = sorted({call.work.launches for call in calls})
    return [
        share(_WARP * sum(call.work.instructions for call in calls), sum(call.weight_count for call in calls)),
        share(sum(call.work.global_bytes for call in calls), sum(call.operand_bytes for call in calls)),
        share(sum(call.work.shared_wavefronts for call in calls), sum(call.fewest_wavefronts for call in calls)),
        "-".join(map(str, dict.fromkeys([launches[0], launches[-1]])))
        + (" + torch" if any(call.torch_operators for call in calls) else ""),
    ]


def operator_sheets(cases: Sequence[CountedCase]) -> list[Sheet]:
    """A kernel that leaves its work to torch would otherwise look good."""
    lines = []
    for kernel, own in grouped(
        (case for case in cases if case.call.torch_operators), lambda c: c.result.kernel
    ).items():
        names = ", ".join(dict.fromkeys(name for case in own for name in case.call.torch_operators))
        most = max(case.call.counts["torch_bytes"] / max(case.call.operand_bytes, 1) for case in own)
        lines.append(f"{kernel}: {names}, on up to {most:.2g} bytes for each byte of operands")
    return listing("Not in these counts, since these operators have no PTX:", lines)


def work_verdicts(cases: Sequence[CountedCase]) -> dict[str, WorkVerdict]:
    return {case.name: case.verdict for case in cases if case.verdict}


def work_verdict_sheets(
    verdicts: Mapping[str, WorkVerdict], most: int | None = None, replays: Mapping[str, str] | None = None
) -> list[Sheet]:
    """Worst first. Below the table are the lines that grew, in each kernel's worst case."""
    ordered = sorted(verdicts.items(), key=lambda pair: pair[1].rank)
    names = [name for name in COMPARED if any(name in verdict.ratios for verdict in verdicts.values())]
    rows = [
        [short_name(case), *(_ratio(verdict, name) for name in names), times(verdict.limit), verdict.outcome]
        for case, verdict in ordered[:most]
    ]
    if not rows:
        return []
    headers = ["<case", *(header for name, header in zip(COMPARED, _RATIOS, strict=True) if name in names)]
    outcomes: Counter[str] = Counter(verdict.outcome for verdict in verdicts.values())
    counts = [f"{outcomes[name]} {name}" for name in ("more work", "same work", "less work", "new")]
    counts += [f"{outcomes['incomparable']} incomparable"] if outcomes["incomparable"] else []
    title = f"Work over the base's: {sum(verdict.is_compared for verdict in verdicts.values())} compared"
    notes = none_worse(len(ordered) - len(rows))
    notes += dict.fromkeys(
        f"{_kernel(case)} has other arithmetic: {one.changes}" for case, one in ordered if one.changes
    )
    sheets = [Sheet(", ".join([title, *counts]), [*headers, "fails\npast", "<verdict"], rows, notes)]
    by_kernel = grouped((pair for pair in ordered if pair[1].outcome == "more work"), lambda pair: _kernel(pair[0]))
    for (case, verdict), *_ in list(by_kernel.values())[: most and _MOST_EXPLAINED]:
        replay = [replays[case]] if replays and case in replays else []
        sheets.append(Sheet(notes=[f"{short_name(case)}: {verdict.complaint}"], verbatim=[*verdict.grown, *replay]))
    return sheets


def stale_work_sheets(verdicts: Mapping[str, WorkVerdict]) -> list[Sheet]:
    if not (less := sum(verdict.outcome == "less work" for verdict in verdicts.values())):
        return []
    advice = "so the baseline is stale and would hide more: accept a run with --benchmark-save=NAME"
    return [Sheet(notes=[f"less work in {counted(less, 'case')}, {advice}"])]


def _kernel(case: str) -> str:
    """A case's id ends with its kernel's name."""
    return case.rpartition("-")[2].removesuffix("]")


def _ratio(verdict: WorkVerdict, name: str) -> str:
    if name not in verdict.ratios:
        return "-"
    return "from 0" if (ratio := verdict.ratios[name]) is None else f"{ratio:.2f}x"


def work_figures(case: CountedCase) -> dict[str, Any]:
    """For CSV and JSON, beside the fields that name a case."""
    return case.as_stored() | case.call.counts | {"outcome": case.verdict and case.verdict.outcome}
