"""All operations of a step added up, with what is still left out."""

from collections.abc import Sequence

from quantbench.phrases import figure
from quantbench.report.case_table import flush_notes
from quantbench.report.sheet import Footnotes, Sheet
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped
from quantbench.results.steps import WholeStep, whole_steps

_NEVER_TIMED = (
    "norms, rotary embedding, activations outside the experts, routers, writing the KV cache, the embedding, sampling"
)


def whole_step_sheets(records: Sequence[Record]) -> list[Sheet]:
    """One for each model of which more than one part was timed."""
    of_models = (record for record in levelled(records) if record.result.model_sites)
    groups = grouped(of_models, lambda record: record.step_key)
    return [_sheet(group[0], steps) for group in groups.values() if (steps := whole_steps(group))]


def _sheet(first: Record, steps: list[WholeStep]) -> Sheet:
    result, footnotes = first.result, Footnotes()
    parts = [part for part in steps[0].parts if any(step.parts[part].records for step in steps)]
    rows, above = [], None
    for step in steps:
        names = [step.weights, step.cache or "-"]
        cells = [_cell(step, part) for part in parts]
        total = figure(step.seconds * 1e3)
        rows.append([*(["", ""] if names == above else names), step.M, *cells, total, footnotes.mark(step.lacking)])
        above = names
    title = (
        f"A whole {result.phase} step of {result.model} on {result.target}, TP={result.tp}"
        f"{first.conditions.overlap_mark}: ms, with the fastest kernel for each layer"
    )
    notes = footnotes.notes
    if any(step.is_estimate for step in steps):
        notes.append("~ estimated from one expert, as if routing were even. --op=moe times them.")
    if heads := dict.fromkeys(record.result.variant for step in steps for record in step.parts["lm_head"].records):
        notes.append(f"lm_head is {' or '.join(heads)}.")
    records = [record for step in steps for part in step.parts.values() for record in part.records]
    notes += flush_notes(records)
    if any(record.drift is not None for record in records):
        notes.append("Times are levelled for the CPU's speed, so they may differ from those of the cases.")
    between = "the all-reduce between ranks, " if result.tp > 1 else ""
    notes.append(f"Always left out: {_NEVER_TIMED}, {between}and the time between kernels.")
    return Sheet(title, ["<weights", "<KV cache", "M", *parts, "step", "<"], rows, notes)


def _cell(step: WholeStep, part: str) -> str:
    if not step.parts[part].records:
        return "-"
    return ("~" if part == "experts" and step.is_estimate else "") + figure(step.parts[part].seconds * 1e3)
