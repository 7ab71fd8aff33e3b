"""A server's latency under each load, and its perplexity, for the terminal."""

from collections.abc import Sequence

from quantbench.models.latency.arrivals import was_brief
from quantbench.models.latency.search import held_back_by_client, highest_within
from quantbench.models.perplexity.result import ServedPerplexity
from quantbench.phrases import counted, figure
from quantbench.report.sheet import Sheet
from quantbench.results.details import ServingResult
from quantbench.results.record import Record, grouped

_TIMES = {"ttft": "to first token", "tpot": "per output token", "itl": "inter-token", "e2e": "end to end"}
_STATISTICS = ("mean", "p50", "p90", "p99")
_ENOUGH_FOR_P99 = 100


def latency_sheets(records: Sequence[Record]) -> list[Sheet]:
    """Of the serving records among these."""
    served = [(record.serving, record.conditions.workload) for record in records if record.serving]
    sheets = []
    for heading, measured in grouped(served, lambda pair: _heading(pair[0])).items():
        sheets += [Sheet(heading), *(_one_load(result, workload) for result, workload in measured)]
        sheets += _outcome([result for result, _ in measured])
    return sheets


def perplexity_sheet(result: ServedPerplexity) -> Sheet:
    windows = f"{counted(len(result.window_losses), 'window')} of {result.window_tokens}"
    lead = [
        f"perplexity {result.perplexity:.5g}, on {result.tokens:,} tokens of {result.text}",
        f"{windows}, cut by {result.tokenizer} tokenizer; their digest is {result.inputs_sha256}",
    ]
    return Sheet(_heading(result), lead=lead, notes=[f"WARNING: {warning}" for warning in result.warnings])


def _outcome(results: Sequence[ServingResult]) -> list[Sheet]:
    judged = {result.load: result for result in results if result.latency_limits}
    if not (limits := next((result.latency_limits for result in judged.values()), None)):
        return []
    load, unit = ("request rate", " a second") if results[0].request_rate else ("concurrency", "")
    within, past = highest_within({level: bool(result.within_limits) for level, result in judged.items()})
    is_ours = past is not None and held_back_by_client(judged[past])
    doubt = ", but this client was too busy there to tell whether the server is" if is_ours else ""
    if not within:
        return [Sheet(f"No {load} is within {limits.words}: {past:g}{unit} is already past{doubt}")]
    metrics, bound = judged[within].metrics, "" if past and not is_ours else "at least "
    title = f"The highest {load} within {limits.words} is {bound}{within:g}{unit}"
    title += f", at {figure(rate)} output tokens/s" if (rate := metrics["output_tok_per_s"]) else ""
    title += f"; {past:g} is past{doubt}" if past else "; no higher one was measured"
    return [Sheet(title + (". That load was too brief to show that it lasts" if was_brief(metrics) else ""))]


def _heading(result: ServingResult | ServedPerplexity) -> str:
    server = result.server
    settings = ", ".join(f"{name}={value}" for name, value in server.settings.items())
    engine = f"{result.engine} {server.version or '(version not reported)'}"
    name = ": ".join(dict.fromkeys([result.label, result.model]))
    return f"{name} on {engine}; {settings or 'no settings reported'}"


def _one_load(result: ServingResult, workload: str | None) -> Sheet:
    metrics = {name: "-" if value is None else figure(value) for name, value in result.metrics.items()}
    rows = [
        [name.upper(), title, *(metrics[f"{name}_{statistic}_ms"] for statistic in _STATISTICS)]
        for name, title in _TIMES.items()
    ]
    title = f"{workload}: {counted(result.completed, 'request')} completed, {result.failed} failed"
    if result.request_rate:
        title += f", at most {result.concurrency} at once"
    if result.latency_limits:
        title += "; within the limits" if result.within_limits else "; past the limits"
    if result.completed < _ENOUGH_FOR_P99:
        title += "; of so few, p99 is about the slowest"
    notes = [
        f"{metrics['output_tok_per_s']} output tokens/s, {metrics['total_tok_per_s']} with prompts, "
        f"{metrics['requests_per_s']} requests/s; {metrics['output_tokens_mean']} tokens a reply",
        *(f"FAILED: {error}" for error in result.errors),
        *(f"WARNING: {warning}" for warning in result.warnings),
    ]
    return Sheet(title, ["<ms", "<", *(f"{name:>8}" for name in _STATISTICS)], rows, notes)
