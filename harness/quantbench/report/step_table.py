"""One operation's share of a decode step: for each kernel and M, and as a change from a base."""

import math
import statistics
from collections.abc import Iterator, Sequence

from quantbench.phrases import figure
from quantbench.report.case_table import flush_notes
from quantbench.report.sheet import Footnotes, Sheet, none_worse
from quantbench.report.whole_step_table import whole_step_sheets
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped
from quantbench.results.steps import Step, StepChange, by_kernel, fastest, is_mixed, of_layers, without_estimates

_BATCHES_PER_TABLE = 5
_LEAST_SAMPLES = 3


def step_sheets(records: Sequence[Record]) -> list[Sheet]:
    return operation_step_sheets(records) + whole_step_sheets(records)


def operation_step_sheets(records: Sequence[Record]) -> list[Sheet]:
    """Each operation's share, with all models side by side."""
    sheets = []
    for group in grouped(without_estimates(of_layers(levelled(records))), _setting).values():
        batches, footnotes, first = sorted({record.result.M for record in group}), Footnotes(), group[0]
        starts = range(0, len(batches), _BATCHES_PER_TABLE)
        own = [_sheet(group, batches[start : start + _BATCHES_PER_TABLE], footnotes) for start in starts]
        own[0].title = (
            f"One {first.result.phase} step on {first.result.target}, TP={first.result.tp}"
            f"{first.conditions.overlap_mark}: ms in {first.conditions.op_label} layers only (time x calls per step)"
        )
        own[-1].notes = [*footnotes.notes, _noise_note(group), *flush_notes(group)]
        if any(record.result.routing_estimated for record in group):
            own[-1].notes.append(
                "MoE is an estimate: active experts and their rows follow from M and top-k, if routing is even."
            )
        sheets += own
    return sheets


def _noise_note(group: list[Record]) -> str:
    cells = (grouped(own, lambda record: record.result.M).values() for _, own in _sums(group))
    margins = [2 * Step(step).noise for row in cells for step in row]
    note = f"Noise is +-{statistics.median(margins):.1%} for the middle step, and +-{max(margins):.1%} at worst."
    if any(record.stats.rounds < _LEAST_SAMPLES for record in group):
        note = "Some cases have too few samples to show their noise."
    if drifts := [record.drift for record in group if record.drift is not None]:
        note += f" Times are levelled for the CPU's speed, which moved {math.exp(max(drifts) - min(drifts)):.2f}x."
    return note


def _setting(record: Record) -> tuple[object, ...]:
    return record.conditions.timing, record.conditions.op_label, record.result.tp, record.result.phase


def _sheet(group: list[Record], batches: list[int], footnotes: Footnotes) -> Sheet:
    def cell(records: list[Record], batch: int) -> str:
        step = Step([record for record in records if batch == record.result.M])
        return f"{figure(step.seconds * 1e3)} {footnotes.mark(step.lacking)}".strip() if step.records else "-"

    models = grouped(group, lambda record: record.result.model)
    headers = ["<model", "<format", "<kernel", "<x as", *(f"M={batch}" for batch in batches)]
    rows = [
        [model, *labels, *(cell(records, batch) for batch in batches)]
        for model, own in models.items()
        for labels, records in _sums(own)
    ]
    first = 0 if len(models) > 1 else 1
    return Sheet("", headers[first:], [row[first:] for row in rows])


def _sums(records: list[Record]) -> Iterator[tuple[list[str], list[Record]]]:
    for (variant, kernel), own in by_kernel(records).items():
        conditions = own[0].conditions
        label = f"{kernel}, best settings" if own[0].result.params else kernel
        yield [variant, label + conditions.allowances, str(conditions.activations or conditions.dtype)], fastest(own)
    if is_mixed(records):
        yield ["mixed", "fastest for each layer", ""], fastest(records)


def change_sheets(changes: Sequence[StepChange], most: int | None = None) -> list[Sheet]:
    """With `most`, the worst first."""
    shown = sorted(changes, key=lambda step: -step.change)[:most] if most else changes
    footnotes = Footnotes()
    rows = [
        [
            *(f"{step.model} tp{step.tp}", step.format, step.kernel, step.M),
            *(figure(step.base_seconds * 1e3), figure(step.head_seconds * 1e3), f"{step.change:+.1%}"),
            f"{step.margin_seconds / step.base_seconds:.1%}" if step.margin_seconds else "-",
            footnotes.mark(step.lacking),
        ]
        for step in shown
    ]
    notes = ["A change here is an estimate: the verdicts say which are real.", *footnotes.notes]
    notes += none_worse(len(changes) - len(shown))
    headers = ["<model", "<format", "<kernel", "M", "base", "head", "change", "+-", "<"]
    phases = " or ".join(sorted({step.phase for step in shown}))
    title = f"One {phases} step: ms in these layers only (time x calls per step)"
    return [Sheet(title, headers, rows, notes)] if rows else []
