"""A comparison of arms: sheets for people, and the unrounded figures for programs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from quantbench.models.compare.arm import MODEL, SERVING
from quantbench.models.compare.comparison import ArmComparison, Compared, search_of
from quantbench.models.compare.scores import BARE, PREDICTED, TYPED, Score
from quantbench.phrases import blend, figure
from quantbench.report.prediction_table import prediction_figures, prediction_sheet
from quantbench.report.sheet import Sheet, times

FILL_IN = "FILL IN"
_PERPLEXITY = " ppl"  # in a column that also has other measures

Columns = dict[str, Callable[[Compared], str]]  # by header


def arm_sheets(comparison: ArmComparison) -> list[Sheet]:
    """One for the serving arms and one for whole models, of those that there are."""
    served, whole = ([row for row in comparison.rows if row.arm.kind == kind] for kind in (SERVING, MODEL))
    sheets = [_serving_sheet(served, comparison)] if served else []
    sheets += [prediction_sheet(comparison.predictions.values())] if comparison.predictions else []
    sheets += [_capacity_sheet(comparison)] if comparison.sustained else []
    sheets += [_model_sheet(whole)] if whole else []
    sheets[0].notes[:0] = comparison.notes
    return sheets


def _sheet(title: str, columns: Columns, rows: Sequence[Compared], notes: list[str]) -> Sheet:
    cells = {header: [cell(row) for row in rows] for header, cell in columns.items()}
    scores = [row.score for row in rows if row.score]
    renamed = {"accuracy": "perplexity"} if scores and all(score.is_perplexity for score in scores) else {}
    kept = {renamed.get(header, header): column for header, column in cells.items() if any(column)}
    if renamed and "perplexity" in kept:
        kept["perplexity"] = [cell.replace(_PERPLEXITY, "") for cell in kept["perplexity"]]
    return Sheet(title, list(kept), [[cell or "-" for cell in row] for row in zip(*kept.values(), strict=True)], notes)


def _time(name: str) -> Callable[[Compared], str]:
    def cell(row: Compared) -> str:
        value = row.arm.times[name]
        if value is None:
            return ""
        return f"{figure(value)}*" if row.arm.is_plain and name == "tpot_mean_ms" else figure(value)

    return cell


def _serving_sheet(rows: Sequence[Compared], comparison: ArmComparison) -> Sheet:
    columns: Columns = {
        "<label": lambda row: row.arm.label,
        "<engine": lambda row: row.arm.engine,
        "clients": lambda row: str(row.arm.concurrency or ""),
        "requests/s": lambda row: f"{row.arm.request_rate:g}" if row.arm.request_rate else "",
        "TTFT ms": _time("ttft_p50_ms"),
        "TPOT ms": _time("tpot_mean_ms"),
        "E2E ms": _time("e2e_p50_ms"),
        "tokens/s": _time("output_tok_per_s"),
        **_AGAINST_BASE,
        "KV tokens": _capacity,
    }
    notes = ["TTFT and E2E are medians and TPOT is a mean; the speed-up is the base arm's E2E over this arm's"]
    notes = notes if any(row.arm.is_timed for row in rows) else []
    if plain := _labels(rows, lambda row: row.arm.is_plain and row.arm.times["tpot_mean_ms"] is not None):
        notes.append(f"* TPOT from plain rows may include prefill: {plain}")
    if unstated := _labels(rows, _lacks_its_load):
        notes.append(f"lengths or concurrency (taken as 1) are not stated, and so not checked: {unstated}")
    notes += _accuracy_notes(rows)
    ties = {f"{row.arm.label} as {row.plan_row.name}": None for row in rows if row.plan_row}
    if ties and (plan := comparison.plan):
        notes.append(
            f"KV tokens are arithmetic, not measured: {plan.model} on {plan.tp} x {plan.vram_gib:g} GiB, in "
            f"requests of {plan.context_len:,} tokens; {', '.join(ties)}"
        )
    if bounded := _labels(rows, lambda row: row.plan_row and row.plan_row.is_upper_bound):
        notes.append(f"KV tokens are upper bounds, since the plan was made without --engine: {bounded}")
    if comparison.commands:
        notes.append(f"{FILL_IN}: no accuracy was given. Measure GSM8K, then add --accuracy LABEL=VALUE@QUESTIONS")
    sheet = _sheet(f"Serving, against {rows[0].base}", columns, rows, notes)
    for command in dict.fromkeys(comparison.commands.values()):
        labels = (label for label, own in comparison.commands.items() if own == command)
        sheet.verbatim += [f"# {', '.join(labels)}", command]
    return sheet


def _lacks_its_load(row: Compared) -> bool:
    arm = row.arm
    return arm.is_timed and not ((all(arm.lengths) or all(arm.counted)) and (arm.concurrency or arm.request_rate))


def _capacity_sheet(comparison: ArmComparison) -> Sheet:
    sustained = comparison.sustained

    def highest(row: Compared) -> str:
        own = sustained[search_of(row)]
        return f"at least {own.level:g}" if own.is_lower_bound else f"{own.level:g}" if own.level else "none"

    def requests(row: Compared) -> str:
        return f"{int(row.plan_row.concurrency):,}" if row.plan_row and row.plan_row.concurrency is not None else ""

    columns: Columns = {
        "<label": lambda row: row.arm.label,
        "<limits": lambda row: row.arm.limits.words if row.arm.limits else "",
        "clients within them": lambda row: "" if row.arm.request_rate else highest(row),
        "requests/s within them": lambda row: highest(row) if row.arm.request_rate else "",
        "tokens/s there": lambda row: _time("output_tok_per_s")(row) if row.arm.is_within_limits else "",
        "KV requests": requests,
        "KV tokens": _capacity,
    }
    rows = [own.row for own in sustained.values()]
    stated = (row.arm.lengths for row in rows if all(row.arm.lengths))
    lengths = dict.fromkeys(f"{prompt:g} tokens in and {reply:g} out" for prompt, reply in stated)
    notes = [f"loads are measured, with {'; or '.join(lengths)}"] if lengths else []
    if comparison.plan:
        notes.append(f"KV requests are arithmetic: those of {comparison.plan.context_len:,} tokens that fit at once")
    return _sheet("Capacity", columns, rows, notes)


def _model_sheet(rows: Sequence[Compared]) -> Sheet:
    columns: Columns = {
        "<model": lambda row: row.arm.model,
        "<method": lambda row: row.arm.engine,
        "<label": lambda row: blend(row.arm.label, row.arm.shares),
        "MB": lambda row: figure(row.arm.size_bytes / 1e6) if row.arm.size_bytes else "",
        "median ms": _time("e2e_p50_ms"),
        **_AGAINST_BASE,
    }
    bases = ", ".join(dict.fromkeys(row.base for row in rows))
    return _sheet(f"Whole models, each against the {bases} of its own run", columns, rows, _accuracy_notes(rows))


def _labels(rows: Sequence[Compared], holds: Callable[[Compared], object]) -> str:
    return ", ".join(dict.fromkeys(row.arm.label for row in rows if holds(row)))


def _accuracy_notes(rows: Sequence[Compared]) -> list[str]:
    origins: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        if score := row.score:
            count = f", {score.samples:,} samples" if score.samples else ""
            source = "" if score.metric == TYPED else f" from {score.source}"
            sense = " (lower is better)" if any(word in score.metric for word in ("perplexity", "error")) else ""
            origins[f"{score.metric}{sense}{source}{count}"][row.arm.label] = None
    notes = [f"accuracy of {', '.join(labels)}: {origin}" for origin, labels in origins.items()]
    if within := _labels(rows, lambda row: row.is_within_error):
        notes.append(f"~ the difference is within its 95% interval, so these samples do not show one: {within}")
    if beyond := _labels(rows, lambda row: row.is_within_error is False):
        notes.append(f"the difference is beyond its 95% interval: {beyond}")
    if uncounted := _labels(rows, lambda row: row.score and row.score.metric == TYPED and not row.score.samples):
        notes.append(f"without a sample count, as in 0.78@1319, a difference may be chance: {uncounted}")
    return notes


def _value(score: Score) -> str:
    unit = (_PERPLEXITY if score.is_perplexity else "") + (" predicted" if score.metric == PREDICTED else "")
    return f"{score.value:.1%}" if score.is_share else f"{score.value:.4g}{unit}"


def _interval(row: Compared) -> str:
    interval = row.score and row.score.interval
    return f"{interval[0] * 100:.1f}-{interval[1] * 100:.1f}" if interval else ""


def _difference(row: Compared) -> str:
    if row.difference is None or row.score is None:
        return ""
    doubt = " ~" if row.is_within_error else ""
    if row.relative_difference is not None:
        relative = f"{row.relative_difference:+.1%}"
        return f"{row.difference:+.3g} ({relative})" if row.score.metric == BARE else relative + doubt
    amount = f"{row.difference * 100:+.1f} pt" if row.score.is_share else f"{row.difference:+.3g}"
    return amount + doubt


def _capacity(row: Compared) -> str:
    if not row.plan_row:
        return ""
    fits = row.plan_row.fits
    return "unknown" if fits is None else f"{row.plan_row.tokens:,}" if fits else "no fit"


_AGAINST_BASE: Columns = {
    "speed-up": lambda row: times(row.speedup),
    "accuracy": lambda row: _value(row.score) if row.score else FILL_IN if row.arm.kind == SERVING else "",
    "95% interval": _interval,
    "difference": _difference,
}


def arm_figures(comparison: ArmComparison) -> list[dict[str, Any]]:
    sustained = comparison.sustained
    levels = [sustained[search_of(row)].level if row.arm.limits else None for row in comparison.rows]
    return [_figures(row, comparison, level) for row, level in zip(comparison.rows, levels, strict=True)]


def _figures(row: Compared, comparison: ArmComparison, highest: float | None) -> dict[str, Any]:
    arm, score, capacity = row.arm, row.score, row.plan_row
    label = arm.label if arm.kind == SERVING else ""
    measured = comparison.perplexities.get(label)
    low, high = (score and score.interval) or (None, None)
    return {
        "label": arm.label,
        "kind": arm.kind,
        "engine": arm.engine or None,
        "model": arm.model or None,
        "concurrency": arm.concurrency,
        "input_len": arm.lengths[0] and round(arm.lengths[0]),
        "output_len": arm.lengths[1] and round(arm.lengths[1]),
        **arm.times,
        "tpot_may_include_prefill": arm.is_plain,
        "size_bytes": arm.size_bytes and round(arm.size_bytes),
        "base": row.base,
        "speedup": row.speedup,
        "accuracy": score and score.value,
        "accuracy_metric": score and score.metric,
        "accuracy_samples": score and score.samples,
        "accuracy_low": low,
        "accuracy_high": high,
        "accuracy_difference": row.difference,
        "difference_within_interval": row.is_within_error,
        "accuracy_command": comparison.commands.get(arm.label) if arm.kind == SERVING else None,
        "plan_row": capacity and capacity.name,
        "plan_tokens": capacity and capacity.tokens,
        "plan_concurrency": capacity and capacity.concurrency,
        "plan_is_upper_bound": capacity and capacity.is_upper_bound,
        "accuracy_relative_difference": row.relative_difference,
        "latency_limits": arm.limits and arm.limits.words,
        "within_limits": arm.is_within_limits if arm.limits else None,
        "highest_concurrency_within_limits": None if arm.request_rate else highest,
        "request_rate": arm.request_rate,
        "highest_request_rate_within_limits": highest if arm.request_rate else None,
        "measured_perplexity": measured and measured.perplexity,
        **prediction_figures(comparison.predictions.get(label)),
    }
