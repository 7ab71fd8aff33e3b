"""The best of a kernel's `params` for each shape and M."""

from collections.abc import Sequence

from quantbench.phrases import duration, setting_words
from quantbench.report.case_table import by_table
from quantbench.report.sheet import Sheet
from quantbench.results.record import Record, grouped
from quantbench.results.steps import by_kernel


def sweep_sheets(records: Sequence[Record]) -> list[Sheet]:
    sheets = []
    for table in by_table([record for record in records if record.result.params]):
        for (variant, kernel), own in by_kernel(table).items():
            rivals = grouped(own, lambda record: (record.result.site, record.result.M))
            rows = [[*place, *_cells(settings)] for place, settings in rivals.items()]
            first = own[0]
            where = f"{variant}, {first.result.model}, TP={first.result.tp}"
            title = f"Best settings of {kernel}{first.conditions.allowances}: {where}"
            headers = ["<shape", "M", "<best", "time", "<runner-up", "slower by", "worst"]
            sheets.append(Sheet(title, headers, rows, ["A gap of a few percent may be noise."]))
    return sheets


def _cells(settings: list[Record]) -> list[str]:
    best, *others = sorted(settings, key=lambda record: record.seconds)
    cells = [" ".join(setting_words(best.result.params)), duration(best.seconds)]
    if not others:
        return [*cells, "-", "-", "-"]
    gaps = (f"{other.seconds / best.seconds - 1:+.1%}" for other in (others[0], others[-1]))
    return [*cells, " ".join(setting_words(others[0].result.params)), *gaps]
