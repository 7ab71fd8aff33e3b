"""What a person came for: the best kernel of each format, and which format is fastest."""

import statistics
from collections.abc import Sequence

from quantbench.kernels.backends import OUTSIDE
from quantbench.phrases import duration
from quantbench.report.attribution_table import attribution_sheets
from quantbench.report.case_table import by_table, case_sheets
from quantbench.report.sheet import Sheet
from quantbench.report.step_table import operation_step_sheets
from quantbench.report.whole_step_table import whole_step_sheets
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped
from quantbench.results.steps import Step, by_batch, by_kernel, fastest, of_layers, without_estimates


def conclusion_sheets(records: Sequence[Record], is_brief: bool = False) -> list[Sheet]:
    """Of kernel records. `is_brief` gives a whole step at its smallest M alone, and first, where it is never cut."""
    records = levelled(records)
    least = min((record.result.M for record in records), default=0)
    whole = whole_step_sheets([record for record in records if not is_brief or least == record.result.M])
    shares = operation_step_sheets(best_kernels(records))
    return [*(whole + shares if is_brief else shares + whole), *attribution_sheets(records, with_calls=False)]


def own_layer_sheets(records: Sequence[Record]) -> list[Sheet]:
    """Layers that were given by their sizes make no step, so the best kernels' own rows stand in."""
    return case_sheets(best_kernels([record for record in records if not record.result.model_sites]))


def best_kernels(records: Sequence[Record]) -> list[Record]:
    """Of each format, the kernels that are fastest at some M, at their best settings. A user's own are all kept."""
    kept = []
    for table in by_table(records):
        for of_format in grouped(table, lambda record: record.result.variant).values():
            winners = {_best_step(own).records[0].result.kernel for own in by_batch(of_format).values()}
            for kernel, own in grouped(of_format, lambda record: record.result.kernel).items():
                if kernel in winners or own[0].result.backend == OUTSIDE.name:
                    kept += fastest(own)
    return kept


def one_kernel_a_format(records: Sequence[Record]) -> list[Record]:
    """Of one table: the kernel that runs the most cases, and among those the fastest, with every M counting alike."""

    def rank(own: list[Record]) -> tuple[int, float]:
        return -len(own), statistics.geometric_mean(Step(step).seconds for step in by_batch(own).values())

    formats = grouped(records, lambda record: record.result.variant).values()
    rivals = (map(fastest, grouped(own, lambda record: record.result.kernel).values()) for own in formats)
    return [record for kernels in rivals for record in min(kernels, key=rank)]


def _best_step(records: Sequence[Record]) -> Step:
    """At one M. A kernel that skips a layer has not beaten one that runs it."""
    rivals = by_kernel(of_layers(records) or records).values()
    return min((Step(fastest(own)) for own in rivals), key=lambda step: (-len(step.records), step.seconds))


def headlines(records: Sequence[Record]) -> list[str]:
    """A sentence for each model and operation, at its smallest M. Those on overlapped times come last."""
    lines, tables = [], by_table(without_estimates(of_layers(levelled(records))))
    for table in sorted(tables, key=lambda table: table[0].conditions.overlaps):
        least, own = min(by_batch(table).items())
        best, dense = _best_step(own), [record for record in own if record.result.format == "dense"]
        first, result = best.records[0], best.records[0].result
        sites = {record.result.site for record in best.records}
        if sites != {record.result.site for record in own}:  # as in a mixed checkpoint, where nothing competes
            continue
        scope = f"in {', '.join(sorted(sites))} alone" if best.lacking else f"in {first.conditions.op_label} layers"
        rivals = by_kernel(own).values()
        line = (
            f"{result.model} on {result.target}, TP={result.tp}, M={least}{first.conditions.overlap_mark}: "
            f"{result.variant} with {result.kernel} "
            f"{'takes' if len(rivals) == 1 else 'is fastest, at'} {duration(best.seconds)} a step {scope}"
        )
        if dense and result.format != "dense" and len((base := _best_step(dense)).records) == len(best.records):
            line += f", {base.seconds / best.seconds:.2f}x as fast as dense {base.records[0].conditions.dtype}"
        is_partial = any(len(fastest(rival)) < len(best.records) for rival in rivals)
        lines.append(f"{line}." + (" Kernels that lack a layer are not counted." if is_partial else ""))
    return lines


def accuracy_advice(records: Sequence[Record]) -> list[str]:
    """Where formats compete, the fastest is easily taken for the best."""
    if len({record.result.format for record in of_layers(records) if record.conditions.op == "linear"}) < 2:
        return []
    return ["The fastest format may cost too much accuracy: quantbench choose weighs the two."]
