"""Which format to serve: one table, its notes and the recommendation."""

from dataclasses import replace

from quantbench.models.capacity.plan import GIB
from quantbench.models.choose.result import RECIPE_FILE, Choice, Export, Interval, Row
from quantbench.phrases import counted, figure, percent
from quantbench.report.sheet import Sheet


def choice_sheets(choice: Choice) -> list[Sheet]:
    """The recommendation comes last, where a terminal leaves it in view."""
    return [*table_sheet(choice).spaced(), Sheet(choice.recommendation.reason), *_export_sheets(choice.export)]


def _export_sheets(export: Export | None) -> list[Sheet]:
    if export is None:
        return []
    recipe = Sheet(
        f"Rounding to nearest usually costs more than GPTQ. This llm-compressor recipe, which is also in {RECIPE_FILE} "
        "in the export, calibrates the same formats. Give its result to --checkpoint:",
        verbatim=export.recipe,
    )
    lead = [f"{export.row} is in {export.folder}.", *export.notes, *(["Serve it with:"] if export.serve else [])]
    served = Sheet(lead=[" ".join(lead)], verbatim=[export.serve] if export.serve else [])
    return [recipe, served] if export.recipe else [served]


def headed_sheet(choice: Choice) -> Sheet:
    """For a page, which is read from the top."""
    sheet = table_sheet(choice)
    return replace(sheet, lead=[choice.recommendation.reason, *sheet.lead])


def table_sheet(choice: Choice) -> Sheet:
    rows = [_cells(row, choice) for row in choice.rows]
    # A column that no row fills is left out: with no times, no speed is shown.
    headers = [header for header in rows[0] if any(row[header] not in ("", "-") for row in rows)]
    lead = [
        f"{counted(choice.tp, 'card')} of {choice.vram_gib:g} GiB; requests of {choice.context_len:,} tokens with a "
        f"{choice.kv} KV cache; a budget of {percent(choice.budget)} in perplexity"
        + (f"; decode steps at M={choice.batch}" if choice.times_from else "")
    ]
    notes = list(choice.notes)
    if choice.tokens and "<kernel" in headers:  # with the accuracy, there is no room for the column
        headers.remove("<kernel")
        timed = (row for row in choice.rows if row.kernels and row.source != "mixed")
        notes.append(f"Kernels: {', '.join(f'{_kernels(row)} for {row.name}' for row in timed)}.")
    if any(row["<within"].endswith("?") for row in rows):
        notes.insert(0, "A question mark means that the interval lies on both sides of the budget.")
    cells = [[row[header] for header in headers] for row in rows]
    return Sheet(f"{choice.model} on {choice.device}", headers, cells, notes, lead)


def step_unit(choice: Choice) -> tuple[str, float]:
    """With what turns seconds into it."""
    return ("ms", 1e3) if max(row.step_seconds or 0 for row in choice.rows) >= 1e-3 else ("us", 1e6)


def _cells(row: Row, choice: Choice) -> dict[str, str]:
    cost, capacity, (unit, scale) = row.cost, row.capacity, step_unit(choice)
    against = None if row.source == "float" and not choice.is_kv_in_costs else cost
    requests = "-" if capacity.requests is None else f"{int(capacity.requests):,}"
    return {
        "<": "*" if row.name == choice.recommendation.row else "",
        "<format": row.name,
        "<kernel": _kernels(row),
        "<x as": ", ".join(row.activations) or "float",
        "ppl": figure(cost.perplexity) if cost else "-",
        "rise in ppl, %": _interval(against.rise, 100, "+") if against else "-",
        "KL x 1000": _interval(against.kl, 1000, "") if against else "-",
        "<within": _verdict(row, choice.budget),
        f"step {unit}": figure(row.step_seconds * scale) if row.step_seconds else "-",
        "<kernel by": ", ".join(row.kernel_makers) or "-",
        "GiB": figure(capacity.weights_bytes / GIB),
        "requests": requests if capacity.fits else "none",
        "<native": row.native or "-",
        "<starts": "-" if row.start is None else "yes" if row.starts else "no",
    }


def _kernels(row: Row) -> str:
    return " and ".join(row.kernels) or "-"


def _interval(estimate: Interval, scale: float, sign: str) -> str:
    value, low, high = (bound * scale for bound in (estimate.value, estimate.low, estimate.high))
    style = ".2g" if high >= 1e5 else ".0f" if high >= 100 else ".1f" if high >= 1 else ".2f"
    return f"{value:{sign}{style}} [{low:{style}}, {high:{style}}]"


def _verdict(row: Row, budget: float) -> str:
    if row.within_budget is None:
        return "-"
    is_unsure = row.cost and row.cost.rise.low <= budget < row.cost.rise.high
    return ("yes" if row.within_budget else "no") + ("?" if is_unsure else "")


def choice_figures(choice: Choice) -> list[dict[str, object]]:
    """Flat, for a CSV."""
    flat = []
    for row in choice.rows:
        figures: dict[str, object] = {"model": choice.model, "device": choice.device, "format": row.name}
        figures |= {"source": row.source, "activations": " ".join(row.activations), "kernels": " ".join(row.kernels)}
        figures["perplexity"] = row.cost and row.cost.perplexity
        for name in ("rise", "kl"):
            estimate = getattr(row.cost, name, None)
            figures |= {name: estimate and estimate.value}
            figures |= {f"{name}_{end}": getattr(estimate, end, None) for end in ("low", "high")}
        figures |= {"within_budget": row.within_budget, "step_seconds": row.step_seconds, **vars(row.capacity)}
        figures |= {"native": row.native, "recommended": row.name == choice.recommendation.row}
        figures |= {"kernel_makers": ", ".join(row.kernel_makers), "starts": row.start and row.starts}
        flat.append(
            figures | {"engine": row.start and row.start.engine, "engine_kernel": row.start and row.start.kernel}
        )
    return flat
