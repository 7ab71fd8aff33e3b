"""The linear layers' share of one decode step, for each kernel and M, with all models side by side."""

from collections.abc import Iterator
from operator import itemgetter

from quantbench.report.results import Result, grouped, missing_sites, step_seconds
from quantbench.report.text import figure, table, wrapped

_BATCHES_PER_TABLE = 5


def step_tables(results: list[Result]) -> list[str]:
    lines = []
    for (target, world), group in grouped(results, itemgetter("target", "tp")).items():
        lines += ["", f"One decode step on {target}, TP={world}: ms in linear layers only (time x calls per step)"]
        batches = sorted({result["M"] for result in group})
        gaps: dict[str, int] = {}  # what a sum lacks -> its footnote
        for start in range(0, len(batches), _BATCHES_PER_TABLE):
            lines += _table(group, batches[start : start + _BATCHES_PER_TABLE], gaps)
        for lacking, number in gaps.items():
            lines += wrapped(f"*{number} incomplete: lacks {lacking}")
        if any(result["routing_estimated"] for result in group):
            lines += wrapped(
                "MoE is an estimate: active experts and their rows follow from M and top-k, if routing is even."
            )
    return lines


def _table(group: list[Result], batches: list[int], gaps: dict[str, int]) -> list[str]:
    def cell(results: list[Result]) -> str:
        if not results:
            return "-"
        lacking = ", ".join(missing_sites(results))
        return figure(step_seconds(results) * 1e3) + (f" *{gaps.setdefault(lacking, len(gaps) + 1)}" if lacking else "")

    models = grouped(group, itemgetter("model"))
    rows = [
        [*[model] * (len(models) > 1), *labels, *(cell([r for r in results if r["M"] == batch]) for batch in batches)]
        for model, model_results in models.items()
        for labels, results in _sums(model_results)
    ]
    headers = ["<model"] * (len(models) > 1) + ["<format", "<kernel", "<x as", *(f"M={batch}" for batch in batches)]
    return table(headers, rows)


def _sums(results: list[Result]) -> Iterator[tuple[list[str], list[Result]]]:
    by_kernel = grouped(results, itemgetter("variant", "kernel"))
    for (variant, kernel), own in by_kernel.items():
        yield [variant, kernel, own[0]["activations"] or own[0]["dtype"]], own
    # In a mixed-precision checkpoint no one kernel runs every layer.
    variants_by_site = [{result["variant"] for result in own} for own in grouped(results, itemgetter("site")).values()]
    if not set.intersection(*variants_by_site):
        rivals = grouped(results, itemgetter("site", "M")).values()
        yield ["mixed", "fastest for each layer", ""], [min(each, key=itemgetter("seconds")) for each in rivals]
