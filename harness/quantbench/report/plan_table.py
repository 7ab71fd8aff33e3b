"""A capacity plan, for the terminal."""

from quantbench.checkpoints.architectures.kv import KvLayout
from quantbench.models.capacity.plan import GIB, LogComparison, Plan, PlanRow
from quantbench.models.capacity.starting import float_name
from quantbench.phrases import counted, figure
from quantbench.report.sheet import Sheet, times

_HEADERS = ("<weights", "<KV", "weights GiB", "KV budget GiB", "KV bytes/token", "tokens", "vs {}", "concurrency")


def plan_sheets(plan: Plan) -> list[Sheet]:
    usable = plan.vram_gib * plan.util - plan.overhead_gib
    heading = [
        "Capacity by arithmetic, not measured. Every figure is for one card.",
        f"{plan.model}: {plan.params:,} parameters, from {plan.params_from}; {_layout(plan.kv_layout)}",
        f"{counted(plan.tp, 'card')} of {plan.vram_gib:g} GiB x {plan.util:g} - {plan.overhead_gib:g} GiB "
        f"of overhead = {usable:.2f} GiB; concurrency is requests of {plan.context_len:,} tokens"
        + (f", by the rules of {plan.engine}" if plan.engine else ""),
    ]
    logged = plan.engine_log
    # llama.cpp allocates the tokens that it is told to, not those that fit.
    logged_tokens = logged.tokens if logged and logged.engine != "llamacpp" else None
    headers = [header.format(float_name(plan.target)) for header in _HEADERS]
    headers += [*(["vs log"] if logged_tokens else []), "<"]
    notes = [*(_log_notes(logged, plan) if logged else []), *plan.notes]
    notes.append(f"not modelled: {'; '.join(plan.not_modelled)}")
    rows = [_cells(row, logged_tokens) for row in plan.rows]
    if starts := [row.start for row in plan.rows if row.start]:
        engines = " and ".join(dict.fromkeys(start.engine for start in starts))
        heading.append(f"Each kernel is the one that {engines} takes on {plan.target}, by its source")
        headers.insert(-1, "<kernel")
        for cells, row in zip(rows, plan.rows, strict=True):
            cells.insert(-1, (row.start and row.start.kernel) or "does not start")
    return Sheet("", headers, rows, notes, lead=heading).spaced()


def _layout(kv: KvLayout) -> str:
    if not kv.is_known:
        return f"its KV is unknown, since {kv.heads}"
    kinds = [f"{kv.full_layers} full-attention layers"] if kv.full_layers else []
    if kv.sliding_layers:
        reach = "chunks" if kv.is_chunked else "a window"
        kinds.append(f"{kv.sliding_layers} layers with {reach} of {kv.window:,}")
    layout = f"{' and '.join(kinds) or 'no attention layers'}, {kv.heads}"
    if kv.state_layers:
        layout += f"; {kv.state_layers} {kv.state_kind} layers with {_size(kv.state_bytes)} of state a request"
    return layout


def _cells(row: PlanRow, logged_tokens: int | None) -> list[str]:
    short = _size(row.short_by_gib * GIB)
    verdict = f"one request does not fit: {short} short" if row.kv_budget_gib else f"does not fit: {short} short"
    sizes = [row.weights, row.kv, f"{row.weights_gib:.2f}", f"{row.kv_budget_gib:.2f}"]
    if row.tokens is None or row.concurrency is None:
        return [*sizes, "unknown", *["-"] * (4 if logged_tokens else 3), "" if row.kv_budget_gib else verdict]
    return [
        *sizes,
        f"{row.kv_bytes_per_token:,.0f}",
        f"{row.tokens:,}",
        times(row.ratio_to_bf16),
        f"{row.concurrency * 100 // 1 / 100:,.2f}",  # rounded down, so that 0.999 does not read as one request
        *([f"{row.tokens / logged_tokens:.2f}x"] if logged_tokens else []),
        verdict if not row.fits else "upper bound" if row.is_upper_bound else "",
    ]


def _log_notes(logged: LogComparison, plan: Plan) -> list[str]:
    size = f" in {_size(logged.kv_bytes)}" if logged.kv_bytes else ""
    planned = ", ".join(f"{_size(size)} in {kv}" for kv, size in logged.planned_kv_bytes.items())
    kind = f" of {logged.kv}" if logged.kv else ""
    notes = [f"the {logged.engine} log has {logged.tokens:,} tokens{size}{kind}", *logged.warnings]
    if planned:
        notes[0] += f"; this arithmetic gives {planned}"
    depends_on_length = plan.kv_layout.sliding_layers or plan.kv_layout.state_layers
    if depends_on_length and logged.context_len not in (None, plan.context_len):
        notes.append(f"the log is for another length: use --context-len {logged.context_len} to compare tokens")
    return notes


def _size(size: float) -> str:
    return f"{figure(size / GIB)} GiB" if size >= GIB else f"{size / 2**20:.2f} MiB"
