"""What `quantbench report` writes, from files of any mix of kinds. page/ writes the HTML."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantbench.errors import InputError
from quantbench.models.choose.result import Choice
from quantbench.models.compare.comparison import ArmComparison
from quantbench.models.compare.inputs import REPORT_FILE
from quantbench.report.callable_table import callable_sheets
from quantbench.report.case_table import case_sheets
from quantbench.report.choice_table import choice_figures, choice_sheets, headed_sheet
from quantbench.report.comment import comment_sheets
from quantbench.report.compare_table import FILL_IN, arm_figures, arm_sheets
from quantbench.report.rank_table import rank_sheets
from quantbench.report.rendering import as_csv, as_markdown, as_text
from quantbench.report.sheet import Sheet
from quantbench.report.step_table import step_sheets
from quantbench.report.sweep_table import sweep_sheets
from quantbench.report.work_table import work_figures, work_sheets
from quantbench.results.conditions import LINEAR_DIMENSIONS
from quantbench.results.failures import trusted
from quantbench.results.gate.timeline import Timeline
from quantbench.results.record import kernel_records
from quantbench.results.work import COMPARED

_BEFORE_DIMENSIONS = ("device", "timer", "cache", "threads", "model", "tp", "shape")
_AFTER_DIMENSIONS = ("M", "scheme", "kernel", "gbps", "rel_error", "format_error", "outcome", "ratio")
# Last, so that the released columns keep their places.
_NEWER = ("op", "dtype", "activations", "accumulate", "zero_points", "changes", "overlaps", "kernel_failed")


@dataclass(frozen=True)
class Report:
    timeline: Timeline
    arms: ArmComparison | None
    choices: Sequence[Choice] = ()

    def render(self, output_format: str) -> str:
        writers = {"table": self._table, "markdown": self._markdown, "csv": self._csv, "json": self._json}
        return writers[output_format]()

    def csv_notes(self) -> str:
        return as_text(sheet.spaced()[-1] for sheet in self._arm_sheets)

    @property
    def _arm_sheets(self) -> list[Sheet]:
        return arm_sheets(self.arms) if self.arms else []

    @property
    def _sheets(self) -> list[Sheet]:
        return (comment_sheets(self.timeline) if self.timeline.runs else []) + self._arm_sheets

    def _table(self) -> str:
        failed = self.timeline.failed_kernels
        sound = trusted(self.timeline.newest, failed)
        records = kernel_records(sound)
        spaced = [part for sheet in self._sheets for part in sheet.spaced()]
        return as_text(
            case_sheets(kernel_records(self.timeline.newest), failed)
            + sweep_sheets(records)
            + step_sheets(records)
            + callable_sheets(self.timeline.newest)
            + rank_sheets(sound)
            + work_sheets(self.timeline.counted, has_rows=True)
            + spaced
            + [sheet for choice in self.choices for sheet in choice_sheets(choice)]
        )

    def _markdown(self) -> str:
        return as_markdown([*map(headed_sheet, self.choices), *self._sheets])

    def _csv(self) -> str:
        if self.arms and self.timeline.runs:
            raise InputError(
                "kernel cases and arms have other columns, and one CSV cannot hold both: report them apart"
            )
        if self.choices and (self.timeline.runs or (self.arms and not self.arms.predictions)):
            raise InputError("a choice has columns of its own, and one CSV cannot hold others: report it apart")
        rows = self._cases() + [row for choice in self.choices for row in choice_figures(choice)]
        if self.arms:
            rows = [row | {"accuracy": FILL_IN} if row["accuracy_command"] else row for row in arm_figures(self.arms)]
        return as_csv(Sheet.of_rows("", rows))

    def _json(self) -> str:
        notes = [note for sheet in self._arm_sheets for note in sheet.notes]
        arms = {"rows": arm_figures(self.arms) if self.arms else [], "notes": notes}
        cases = {"cases": self._cases()} if self.timeline.runs else {}
        choices = {"choices": [choice.as_stored() for choice in self.choices]} if self.choices else {}
        return json.dumps(REPORT_FILE.stamped({"kind": "report", **arms, **cases, **choices}), indent=2)

    def _cases(self) -> list[dict[str, Any]]:
        newest, failed = self.timeline.newest, self.timeline.failed_kernels
        cases = [
            record.extra_info()
            | (record.verdict.as_stored() if record.verdict else {})
            | {"name": record.name, "seconds": record.seconds}
            | ({"kernel_failed": record.result.kernel in failed} if record.kernel else {})
            for record in newest
        ]
        cases += map(work_figures, counted := self.timeline.counted)
        cases += [{"name": name, "outcome": how} for name, how in self.timeline.failures.items()]
        conditions = [record.conditions for record in newest] + [case.conditions for case in counted]
        named = (name for own in conditions for name in own.dimensions)
        dimensions = dict.fromkeys([*LINEAR_DIMENSIONS, *named])
        columns = ["name", "seconds", *_BEFORE_DIMENSIONS, *dimensions, *_AFTER_DIMENSIONS, *_NEWER]
        columns += COMPARED if counted else []
        return [{column: case.get(column) for column in columns} for case in cases]
