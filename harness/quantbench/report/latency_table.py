"""A server's latency at each concurrency, for the terminal."""

from collections.abc import Sequence

from quantbench.models.latency.search import highest_within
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
        sheets += [Sheet(heading), *(_one_concurrency(result, workload) for result, workload in measured)]
        sheets += _outcome([result for result, _ in measured])
    return sheets


def _outcome(results: Sequence[ServingResult]) -> list[Sheet]:
    judged = {result.concurrency: result for result in results if result.latency_limits}
    if not (limits := next((result.latency_limits for result in judged.values()), None)):
        return []
    within, past = highest_within({level: bool(result.within_limits) for level, result in judged.items()})
    is_ours = past is not None and judged[past].is_client_bound
    doubt = ", but this client was too busy there to tell whether the server is" if is_ours else ""
    if not within:
        return [Sheet(f"No concurrency is within {limits.words}: {past} is already past{doubt}")]
    rate = judged[within].metrics["output_tok_per_s"]
    title = f"The highest concurrency within {limits.words} is {'' if past and not is_ours else 'at least '}{within}"
    title += f", at {figure(rate)} output tokens/s" if rate else ""
    return [Sheet(f"{title}; {past} is past{doubt}" if past else f"{title}; no higher one was measured")]


def _heading(result: ServingResult) -> str:
    server = result.server
    settings = ", ".join(f"{name}={value}" for name, value in server.settings.items())
    engine = f"{result.engine} {server.version or '(version not reported)'}"
    name = ": ".join(dict.fromkeys([result.label, result.model]))
    return f"{name} on {engine}; {settings or 'no settings reported'}"


def _one_concurrency(result: ServingResult, workload: str | None) -> Sheet:
    metrics = {name: "-" if value is None else figure(value) for name, value in result.metrics.items()}
    rows = [
        [name.upper(), title, *(metrics[f"{name}_{statistic}_ms"] for statistic in _STATISTICS)]
        for name, title in _TIMES.items()
    ]
    title = f"{workload}: {counted(result.completed, 'request')} completed, {result.failed} failed"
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
