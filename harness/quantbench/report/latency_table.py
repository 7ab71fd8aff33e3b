"""A server's latency at each concurrency, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantbench.models.latency.search import LatencyLimits, highest_within
from quantbench.phrases import counted, figure
from quantbench.report.sheet import Sheet
from quantbench.results.record import Record, grouped

_TIMES = {"ttft": "to first token", "tpot": "per output token", "itl": "inter-token", "e2e": "end to end"}
_STATISTICS = ("mean", "p50", "p90", "p99")
_ENOUGH_FOR_P99 = 100


def latency_sheets(records: Sequence[Record]) -> list[Sheet]:
    """Of the serving records among these."""
    servers = grouped(
        (record for record in records if record.kind == "serving"), lambda record: _heading(record.details)
    )
    return [
        sheet
        for heading, own in servers.items()
        for sheet in (Sheet(heading), *(_one_concurrency(record.details) for record in own), *_outcome(own))
    ]


def _outcome(records: Sequence[Record]) -> list[Sheet]:
    judged = {record.details["concurrency"]: record.details for record in records if "within_limits" in record.details}
    if not judged:
        return []
    limits = LatencyLimits(**next(iter(judged.values()))["latency_limits"])
    within, past = highest_within({level: info["within_limits"] for level, info in judged.items()})
    is_ours = past is not None and judged[past].get("is_client_bound")
    doubt = ", but this client was too busy there to tell whether the server is" if is_ours else ""
    if not within:
        return [Sheet(f"No concurrency is within {limits.words}: {past} is already past{doubt}")]
    rate = judged[within]["metrics"]["output_tok_per_s"]
    title = f"The highest concurrency within {limits.words} is {'' if past and not is_ours else 'at least '}{within}"
    title += f", at {figure(rate)} output tokens/s" if rate else ""
    return [Sheet(f"{title}; {past} is past{doubt}" if past else f"{title}; no higher one was measured")]


def _heading(info: Mapping[str, Any]) -> str:
    server = info["server"]
    settings = ", ".join(f"{name}={value}" for name, value in server["settings"].items())
    engine = f"{info['engine']} {server['version'] or '(version not reported)'}"
    name = ": ".join(dict.fromkeys([info["label"], info["model"]]))
    return f"{name} on {engine}; {settings or 'no settings reported'}"


def _one_concurrency(info: Mapping[str, Any]) -> Sheet:
    metrics = {name: "-" if value is None else figure(value) for name, value in info["metrics"].items()}
    rows = [
        [name.upper(), title, *(metrics[f"{name}_{each}_ms"] for each in _STATISTICS)] for name, title in _TIMES.items()
    ]
    title = f"{info['workload']}: {counted(info['completed'], 'request')} completed, {info['failed']} failed"
    if "within_limits" in info:
        title += "; within the limits" if info["within_limits"] else "; past the limits"
    if info["completed"] < _ENOUGH_FOR_P99:
        title += "; of so few, p99 is about the slowest"
    notes = [
        f"{metrics['output_tok_per_s']} output tokens/s, {metrics['total_tok_per_s']} with prompts, "
        f"{metrics['requests_per_s']} requests/s; {metrics['output_tokens_mean']} tokens a reply",
        *(f"FAILED: {error}" for error in info["errors"]),
        *(f"WARNING: {each}" for each in info["warnings"]),
    ]
    return Sheet(title, ["<ms", "<", *(f"{name:>8}" for name in _STATISTICS)], rows, notes)
