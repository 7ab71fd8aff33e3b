"""A server's latency at each concurrency, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantbench.gate.runs import Record
from quantbench.report.markup import printable
from quantbench.report.text import counted, figure, table, wrapped

_TIMES = {"ttft": "to first token", "tpot": "per output token", "itl": "inter-token", "e2e": "end to end"}
_STATISTICS = ("mean", "p50", "p90", "p99")
_ENOUGH_FOR_P99 = 100


def latency_tables(records: Sequence[Record]) -> list[str]:
    """Of the serving records among these."""
    lines: list[str] = []
    heading = ""
    for info in (record["extra_info"] for record in records if record["extra_info"].get("kind") == "serving"):
        if heading != (heading := _heading(info)):
            lines += wrapped(heading)
        lines += ["", *_one_concurrency(info)]
    return lines


def _heading(info: Mapping[str, Any]) -> str:
    server = info["server"]
    settings = ", ".join(f"{name}={value}" for name, value in server["settings"].items())
    engine = f"{info['engine']} {server['version'] or '(version not reported)'}"
    name = ": ".join(dict.fromkeys([info["label"], info["model"]]))
    return printable(f"{name} on {engine}; {settings or 'no settings reported'}")


def _one_concurrency(info: Mapping[str, Any]) -> list[str]:
    metrics = {name: "-" if value is None else figure(value) for name, value in info["metrics"].items()}
    rows = (
        [name.upper(), title, *(metrics[f"{name}_{each}_ms"] for each in _STATISTICS)] for name, title in _TIMES.items()
    )
    lines = [f"{info['workload']}: {counted(info['completed'], 'request')} completed, {info['failed']} failed"]
    lines[0] += "; of so few, p99 is about the slowest" * (info["completed"] < _ENOUGH_FOR_P99)
    lines += table(["<ms", "<", *(f"{name:>8}" for name in _STATISTICS)], rows)
    lines.append(
        f"{metrics['output_tok_per_s']} output tokens/s, {metrics['total_tok_per_s']} with prompts, "
        f"{metrics['requests_per_s']} requests/s; {metrics['output_tokens_mean']} tokens a reply"
    )
    notes = [f"FAILED: {error}" for error in info["errors"]] + [f"WARNING: {each}" for each in info["warnings"]]
    return lines + notes
