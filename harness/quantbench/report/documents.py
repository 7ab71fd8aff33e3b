"""What `quantbench report` writes, from files of any mix of kinds."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantbench.errors import InputError, first_line
from quantbench.report import arm_output
from quantbench.report.arm_comparison import Comparison
from quantbench.report.arm_sheets import Sheet, arm_sheets
from quantbench.report.case_table import case_tables
from quantbench.report.markup import csv_table, printable
from quantbench.report.rank_table import rank_tables
from quantbench.report.results import grouped, kernel_results, manner
from quantbench.report.saved_runs import SavedRuns
from quantbench.report.step_table import step_tables
from quantbench.report.verdict_sheets import verdict_sheets

_CASE_COLUMNS = ["device", "timer", "cache", "threads", "model", "tp", "shape", "K", "N", "M", "scheme", "kernel"]
_CASE_COLUMNS += ["gbps", "rel_error", "format_error"]


@dataclass(frozen=True)
class Report:
    saved: SavedRuns
    arms: Comparison | None

    def render(self, output_format: str) -> str:
        with _blaming_the_files():
            return getattr(self, f"_{output_format}")()

    def csv_notes(self) -> list[str]:
        return arm_output.notes_as_text(self._arm_sheets)

    @property
    def _arm_sheets(self) -> list[Sheet]:
        return arm_sheets(self.arms) if self.arms else []

    @property
    def _sheets(self) -> list[Sheet]:
        return (verdict_sheets(self.saved) if self.saved.runs else []) + self._arm_sheets

    def _table(self) -> str:
        groups = grouped(kernel_results(self.saved.newest), manner).values()
        lines = [line for each in groups for line in case_tables(each) + step_tables(each)]
        lines += rank_tables(self.saved.newest)
        return "\n".join([*map(printable, lines), "", arm_output.as_text(self._sheets)]).lstrip("\n")

    def _markdown(self) -> str:
        return arm_output.as_markdown(self._sheets)

    def _html(self) -> str:
        from quantbench.report.page import render_page

        return render_page(self.saved, self.arms)

    def _csv(self) -> str:
        if self.arms and self.saved.runs:
            raise InputError(
                "kernel cases and arms have other columns, and one CSV cannot hold both: report them apart"
            )
        if self.arms:
            return arm_output.as_csv(self.arms)
        cases = self._cases()
        return csv_table(list(cases[0]), (list(case.values()) for case in cases)).rstrip("\n")

    def _json(self) -> str:
        cases = {"cases": self._cases()} if self.saved.runs else {}
        return json.dumps(arm_output.as_object(self.arms, self._arm_sheets) | cases, indent=2)

    def _cases(self) -> list[dict[str, object]]:
        timed = [(record["name"], record["stats"]["median"], record["extra_info"]) for record in self.saved.newest]
        failed = [(name, None, {"verdict": {"outcome": how}}) for name, how in self.saved.failures.items()]
        return [
            {"name": name, "seconds": seconds}
            | {column: info.get(column) for column in _CASE_COLUMNS}
            | {column: info.get("verdict", {}).get(column) for column in ("outcome", "ratio")}
            for name, seconds, info in timed + failed
        ]


@contextmanager
def _blaming_the_files() -> Iterator[None]:
    """Reading a run checks what the gate needs. A report reads far more of each case."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(
            f"a saved case lacks a field or has a wrong one ({cause}): restore the files, or run again"
        ) from None
