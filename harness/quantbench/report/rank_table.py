"""An MLP on real ranks: the slowest rank's time, with the all-reduce apart."""

from collections.abc import Iterable
from operator import itemgetter

from quantbench.gate.runs import Record
from quantbench.report.results import Result, grouped, results_of_kind
from quantbench.report.text import duration, table, wrapped

HEADERS = [
    "M",
    "<format",
    "<kernel",
    "slowest\nrank",
    "compute",
    "all-\nreduce",
    "its\nshare",
    "error against\nunsharded",
]


def rank_tables(records: Iterable[Record]) -> list[str]:
    lines = []
    for heading, rows in rank_groups(records).items():
        lines += ["", *wrapped(heading), *table(HEADERS, rows)]
    return lines


def rank_groups(records: Iterable[Record]) -> dict[str, list[list[str]]]:
    groups = grouped(results_of_kind(records, "ranks"), _heading)
    return {heading: list(map(_row, sorted(each, key=itemgetter("M", "seconds")))) for heading, each in groups.items()}


def _heading(result: Result) -> str:
    crowded = ". There are more ranks' threads than cores, so these times say little" * result["shares_cores"]
    return (
        f"{result['model']}: one MLP ({result['K']} -> {result['N']} a rank -> {result['K']}) on {result['tp']} "
        f"{result['backend']} ranks, {result['cache']} cache, on {result['device']}{crowded}"
    )


def _row(result: Result) -> list[str]:
    times = (duration(result[name]) for name in ("seconds", "compute_seconds", "all_reduce_seconds"))
    share = result["all_reduce_seconds"] / result["seconds"]
    return [str(result["M"]), result["scheme"], result["kernel"], *times, f"{share:.0%}", f"{result['rel_error']:.0e}"]
