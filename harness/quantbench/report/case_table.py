"""One table for each model and operation, with a row for each timed case."""

from collections import Counter
from collections.abc import Iterable, Sequence

from quantbench.phrases import counted, duration, figure
from quantbench.report.sheet import Sheet, times
from quantbench.results.failures import FailedKernels, trusted
from quantbench.results.record import Record, grouped
from quantbench.results.steps import by_batch

_ERRORS = ["kernel\nerror", "format\nerror"]
_FLUSHED = "too small to time on copies, so the cache was flushed before each call, which reads slower."


def by_table(records: Sequence[Record]) -> list[list[Record]]:
    """Kernel records that can stand side by side."""
    return list(grouped(records, lambda record: (record.step_key, record.conditions.op_label)).values())


def case_sheets(records: Sequence[Record], failed: FailedKernels | None = None) -> list[Sheet]:
    """A kernel that `failed` elsewhere keeps its rows, which come last and are compared with nothing."""
    failed = failed or {}
    # A dense kernel of any model in the run will do: a float checkpoint can stand beside a quantized one.
    dense = grouped((record for record in trusted(records, failed) if record.result.format == "dense"), _work)
    return [_sheet(group, dense, failed) for group in by_table(records)]


def describe_setting(records: Sequence[Record]) -> tuple[str, str]:
    """What a table is of, and how it was timed."""
    result, conditions = records[0].result, records[0].conditions
    threads = f", threads {conditions.threads}" if conditions.threads else ""
    bandwidth = f"measured bandwidth {figure(result.ceiling_gbps)} GB/s"
    phase = " prefill" if result.phase == "prefill" else ""
    return (
        f"{result.model} {conditions.op_label}{phase} ({result.weights} weights), "
        f"rank 0 of TP={result.tp}, on {conditions.device}{conditions.overlap_mark}",
        f"{conditions.timer} timer, {conditions.cache} cache{threads}, {bandwidth}",
    )


def flush_notes(records: Iterable[Record]) -> list[str]:
    """For a table of sums."""
    flushed = [record.result for record in records if record.result.flushed]
    shapes = ", ".join(dict.fromkeys(result.shape for result in flushed))
    formats = ", ".join(dict.fromkeys(result.variant for result in flushed))
    return [f"Some cases of {shapes}, in {formats}, are {_FLUSHED}"] if flushed else []


def _work(record: Record) -> str:
    conditions = record.conditions
    return f"{conditions.timing} {conditions.op_label} {conditions.dimensions} {conditions.rows}"


def _sheet(records: list[Record], dense: dict[str, list[Record]], failed: FailedKernels) -> Sheet:
    title, how = describe_setting(records)
    peers = [peer for record in records for peer in dense.get(_work(record), [])]
    # A 16-bit product is what a format replaces, and may be twice as fast.
    is_float32_only = bool(peers) and all(peer.conditions.dtype == "float32" for peer in peers)
    versus = "vs\nfp32" if is_float32_only else "vs\ndense"
    has_reads = any(record.result.bare_read_seconds for record in records)
    figures = ["time", *_rates(records[0], has_reads)]
    headers = ["<shape", *records[0].conditions.dimensions, "M", "<format", "<kernel", *figures, versus, *_ERRORS]
    rows = []
    for site in grouped(records, lambda record: (record.result.shape, str(record.conditions.dimensions))).values():
        ranked = sorted(site, key=lambda record: (record.result.M, record.result.kernel in failed, record.seconds))
        for own in by_batch(ranked).values():
            for record in own:
                has_failed = record.result.kernel in failed
                rivals = [] if has_failed else dense.get(_work(record), [])
                if not is_float32_only and all(peer.conditions.dtype == "float32" for peer in rivals):
                    rivals = []
                place = _place(record) if record is own[0] else [""] * len(_place(record))
                rows.append(place + _figures(record, rivals, has_reads, has_failed))
    if not any(record.verdict for record in records):
        rows = [row[:-1] for row in rows]
    else:
        headers.append("time/\nbase")
    lead = [how, *_compute_ceilings(records), *_layers(records[0]), *_clocks(records)]
    sheet = Sheet(title, headers, rows, lead=lead)
    if any(record.result.routing_estimated for record in records):
        sheet.notes.append("M~R: one expert, timed on the R rows that it is estimated to see at batch size M.")
    if any(record.result.kernel in failed for record in records):
        sheet.notes.append("! marks a kernel that failed elsewhere. Its times are in no step and no ranking.")
    if any(record.result.flushed for record in records):
        sheet.notes.append(f"f: {_FLUSHED}")
    if is_float32_only:
        sheet.notes.append("vs fp32: no 16-bit dense kernel was timed, and one may be faster. Name it with -k to see.")
    return sheet


def _compute_ceilings(records: list[Record]) -> list[str]:
    results = (record.result for record in records)
    by_type = {result.compute_type: result.ceiling_tflops for result in results if result.phase == "prefill"}
    listed = ", ".join(f"{name} {figure(tflops)}" for name, tflops in by_type.items() if tflops)
    return [f"measured TFLOP/s: {listed}"] if listed else []


def _layers(record: Record) -> list[str]:
    layers = ", ".join(f"{site} {count}" for site, count in record.result.model_sites.items())
    return [f"layers: {layers}"] if layers else []


def _clocks(records: list[Record]) -> list[str]:
    if not (speeds := [record.state.sm_mhz for record in records if record.state.sm_mhz]):
        return []
    throttled = Counter(reason for record in records for reason in record.state.throttled_by or ())
    reasons = ", ".join(f"{counted(count, 'case')} throttled by {reason}" for reason, count in throttled.items())
    return [f"SM clock {min(speeds)} to {max(speeds)} MHz, {reasons or 'no throttling seen'}"]


def _place(record: Record) -> list[str]:
    result, conditions = record.result, record.conditions
    batch = f"{result.M}~{conditions.rows}" if result.routing_estimated else str(result.M)
    return [result.shape, *map(str, conditions.dimensions.values()), batch]


def _rates(record: Record, has_reads: bool) -> dict[str, str]:
    """By their headers. Memory bounds decode, and arithmetic bounds prefill."""
    result = record.result
    if result.phase == "prefill":
        return {"TFLOP/s": figure(result.tflops), "of\nroofline": f"{result.roofline_share or 0:.0%}"}
    rates = {"GB/s": f"{result.gbps:.{0 if result.gbps >= 100 else 1}f}", "of\nbw": f"{result.bandwidth_share:.0%}"}
    if has_reads:
        rates["of\nread"] = f"{result.bare_read_seconds / record.seconds:.0%}" if result.bare_read_seconds else "-"
    return rates


def _figures(record: Record, dense: list[Record], has_reads: bool, has_failed: bool) -> list[str]:
    result = record.result
    return [
        str(record.conditions.scheme),
        record.kernel_label + (" !" if has_failed else ""),
        duration(record.seconds) + (" f" if result.flushed else ""),
        *_rates(record, has_reads).values(),
        f"{min(peer.seconds for peer in dense) / record.seconds:.2f}x" if dense else "-",
        f"{result.rel_error:.0e}",
        "-" if result.format_error is None else f"{result.format_error:.1%}",
        times(record.verdict.ratio if record.verdict else None),
    ]
