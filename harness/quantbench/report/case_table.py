"""One table per model, with a row for each timed case."""

from collections import Counter
from operator import itemgetter

from quantbench.report.results import Result, grouped
from quantbench.report.text import counted, duration, figure, table, wrapped

_HEADERS = ["<shape", "K", "N", "M", "<format", "<kernel", "time", "GB/s", "of\nbw", "vs\ndense"]
_HEADERS += ["kernel\nerror", "format\nerror"]
_same_product = itemgetter("device", "K", "N", "rows")


def case_tables(results: list[Result]) -> list[str]:
    # A dense kernel of any model in the run will do: a float checkpoint can stand beside a quantized one.
    dense = grouped((result for result in results if result["format"] == "dense"), _same_product)
    fastest_dense = {product: min(result["seconds"] for result in group) for product, group in dense.items()}
    is_compared = any("verdict" in result for result in results)
    lines = []
    for group in grouped(results, itemgetter("target", "model", "tp")).values():
        rows = []
        for site in grouped(group, itemgetter("shape")).values():
            previous = None
            for result in sorted(site, key=itemgetter("M", "seconds")):
                rows.append(_row(result, result["M"] != previous, fastest_dense.get(_same_product(result))))
                if is_compared:
                    ratio = result.get("verdict", {}).get("ratio")
                    rows[-1].append("-" if ratio is None else f"{ratio:.2f}x")
                previous = result["M"]
        lines += ["", *_heading(group), *table(_HEADERS + ["time/\nbase"] * is_compared, rows)]
        if any(result["routing_estimated"] for result in group):
            lines += wrapped("M~R: one expert, timed on the R rows that it is estimated to see at batch size M.")
    return lines


def _heading(group: list[Result]) -> list[str]:
    first = group[0]
    threads = f", threads {first['threads']}" if "threads" in first else ""
    layers = ", ".join(f"{site} {count}" for site, count in first["model_sites"].items())
    return [
        *wrapped(f"{first['model']} ({first['weights']} weights), rank 0 of TP={first['tp']}, on {first['device']}"),
        f"{first['timer']} timer, {first['cache']} cache{threads}, "
        f"measured bandwidth {figure(first['ceiling_gbps'])} GB/s",
        *wrapped(f"layers: {layers}"),
        *_clocks([result for result in group if "sm_mhz" in result]),
    ]


def _clocks(results: list[Result]) -> list[str]:
    if not results:
        return []
    speeds = [result["sm_mhz"] for result in results]
    throttled = Counter(reason for result in results for reason in result["throttled_by"])
    reasons = ", ".join(f"{counted(count, 'case')} throttled by {reason}" for reason, count in throttled.items())
    return wrapped(f"SM clock {min(speeds)} to {max(speeds)} MHz, {reasons or 'no throttling seen'}")


def _row(result: Result, starts_group: bool, dense_seconds: float | None) -> list[str]:
    batch = f"{result['M']}~{result['rows']}" if result["routing_estimated"] else str(result["M"])
    return [
        *([result["shape"], str(result["K"]), str(result["N"]), batch] if starts_group else [""] * 4),
        result["scheme"],
        result["kernel"],
        duration(result["seconds"]),
        f"{result['gbps']:.{0 if result['gbps'] >= 100 else 1}f}",
        f"{result['bandwidth_share']:.0%}",
        "-" if dense_seconds is None else f"{dense_seconds / result['seconds']:.2f}x",
        f"{result['rel_error']:.0e}",
        "-" if result["format_error"] is None else f"{result['format_error']:.1%}",
    ]
