"""The callables that `checked_benchmark` timed."""

from collections.abc import Iterable

from quantbench.phrases import duration
from quantbench.report.sheet import Sheet
from quantbench.results.record import Record, grouped


def callable_sheets(records: Iterable[Record]) -> list[Sheet]:
    sheets, callables = [], (record for record in records if record.callable)
    for own in grouped(callables, lambda record: record.conditions.timing).values():
        conditions = own[0].conditions
        title = f"Callables on {conditions.device}: {conditions.timer} timer, {conditions.cache} cache"
        sheets.append(Sheet(title, ["<test", "<inputs", "time", "error"], list(map(_row, own))))
    return sheets


def _row(record: Record) -> list[object]:
    assert record.callable
    name, error = record.name + record.conditions.allowances, f"{record.callable.rel_error:.0e}"
    return [name, record.conditions.workload, duration(record.seconds), error]
