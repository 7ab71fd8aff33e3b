"""An MLP on real ranks: the slowest rank's time, with the all-reduce apart."""

from collections import defaultdict
from collections.abc import Iterable

from quantbench.phrases import duration
from quantbench.report.sheet import Sheet
from quantbench.results.details import RanksResult
from quantbench.results.record import Record

_HEADERS = ["M", "<format", "<kernel", "slowest\nrank", "compute", "all-\nreduce", "its\nshare"]
_HEADERS += ["error against\nunsharded"]


def rank_sheets(records: Iterable[Record]) -> list[Sheet]:
    rows = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.ranks.M if record.ranks else 0, record.seconds)):
        if ranks := record.ranks:
            times = map(duration, (record.seconds, ranks.compute_seconds, ranks.all_reduce_seconds))
            figures = *times, f"{ranks.all_reduce_seconds / record.seconds:.0%}", f"{ranks.rel_error:.0e}"
            rows[_title(record, ranks)].append(
                [ranks.M, record.conditions.scheme, ranks.kernel + record.conditions.allowances, *figures]
            )
    return [Sheet(title, _HEADERS, own) for title, own in rows.items()]


def _title(record: Record, ranks: RanksResult) -> str:
    conditions = record.conditions
    sizes = ", ".join(f"{name}={size}" for name, size in conditions.dimensions.items())
    crowded = ". There are more ranks' threads than cores, so these times say little" if ranks.shares_cores else ""
    return (
        f"{ranks.model}: one MLP ({sizes} a rank) on {ranks.tp} {ranks.backend} ranks, "
        f"{conditions.cache} cache, on {conditions.device}{conditions.overlap_mark}{crowded}"
    )
