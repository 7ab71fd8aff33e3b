"""One self-contained HTML page: no script, and nothing fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import matplotlib

from quantbench.models.choose.result import Choice
from quantbench.models.compare.comparison import ArmComparison
from quantbench.phrases import counted
from quantbench.report.case_table import by_table, case_sheets, describe_setting
from quantbench.report.choice_table import table_sheet
from quantbench.report.comment import comment_sheets
from quantbench.report.compare_table import arm_sheets
from quantbench.report.conclusion import accuracy_advice, conclusion_sheets, headlines
from quantbench.report.page import charts
from quantbench.report.page.choice_chart import trade_offs
from quantbench.report.page.drawing import STYLE, Chart
from quantbench.report.rank_table import rank_sheets
from quantbench.report.sheet import Sheet
from quantbench.report.sweep_table import sweep_sheets
from quantbench.report.work_table import work_sheets, work_verdicts
from quantbench.results.failures import trusted
from quantbench.results.gate.timeline import Timeline
from quantbench.results.record import kernel_records, short_name
from quantbench.results.verdict import FAILING

_MOST_REGRESSIONS = 500


@dataclass
class PageSection:
    title: str
    subtitle: str = ""
    sheets: Sequence[Sheet] = ()
    charts: Sequence[Chart] = ()
    folded: Sequence[Sheet] = ()
    conclusion: Sequence[str] = ()
    has_failed: bool = False
    folded_charts: Sequence[Chart] = ()


@matplotlib.rc_context(STYLE)
def render_page(timeline: Timeline, arms: ArmComparison | None, choices: Sequence[Choice] = ()) -> str:
    sections, runs, timed = list(map(_choice_section, choices)), timeline.runs, kernel_records(timeline.newest)
    failed = timeline.failed_kernels
    if runs:
        sections.append(_conclusion_section(timeline))
    for records, every_case in zip(by_table(timed), case_sheets(timed, failed), strict=True):
        result, conditions, sound = records[0].result, records[0].conditions, trusted(records, failed)
        title = f"{result.model} {conditions.op_label}, TP={result.tp}{conditions.overlap_mark}"
        folded = [replace(every_case, title=f"All {counted(len(records), 'case')}")]
        shown, others = charts.of_kernels(sound) if sound else ([], [])
        setting = ": ".join(describe_setting(records))
        sections.append(PageSection(title, setting, sweep_sheets(sound), shown, folded, folded_charts=others))
    if timeline.counted:
        sections.append(PageSection("Work", sheets=work_sheets(timeline.counted)))
    if timeline.histories:
        chart = charts.history(timeline.histories, [run.datetime for run in runs])
        sections.append(PageSection("History", counted(len(runs), "run"), (), [chart], _regressions(timeline)))
    if sheets := rank_sheets(trusted(timeline.newest, failed)):
        sections.append(PageSection("Real ranks", sheets=sheets))
    if arms:
        sections.append(PageSection("Models and serving", sheets=arm_sheets(arms), charts=charts.of_arms(arms)))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8"))
    return template.render(sections=sections, failing=FAILING)


def _conclusion_section(timeline: Timeline) -> PageSection:
    """As a run ends in a terminal: the verdict or the failures, and then the best kernel of each format."""
    run, timed = timeline.runs[-1], trusted(kernel_records(timeline.newest), timeline.failed_kernels)
    verdicts = comment_sheets(timeline)
    has_bad_verdict = any(record.verdict and record.verdict.has_failed for record in timeline.newest)
    has_bad_verdict |= any(verdict.has_failed for verdict in work_verdicts(timeline.counted).values())
    return PageSection(
        "Conclusion",
        f"As of {run.datetime[:16].replace('T', ' ')} UTC",
        [replace(verdicts[0], title=""), *verdicts[1:], *conclusion_sheets(timed)],
        conclusion=[f"{verdicts[0].title}.", *headlines(timed), *accuracy_advice(timed)],
        has_failed=bool(timeline.failures) or has_bad_verdict,
    )


def _choice_section(choice: Choice) -> PageSection:
    title, reason = f"Which format for {choice.model}", choice.recommendation.reason
    return PageSection(title, sheets=[table_sheet(choice)], charts=[trade_offs(choice)], conclusion=[reason])


def _regressions(timeline: Timeline) -> list[Sheet]:
    found = [(point, record) for record, points in timeline.histories for point in points if point.regression]
    found.sort(key=lambda pair: -pair[0].run)
    rows = [
        [point.run + 1, timeline.runs[point.run].source, short_name(record.name), f"{point.regression:.2f}x"]
        for point, record in found[:_MOST_REGRESSIONS]
    ]
    notes = [f"the newest {len(rows)} are shown"] if len(rows) < len(found) else []
    headers = ["run", "<file", "<case", "time / base"]
    return [Sheet(counted(len(found), "regression"), headers, rows, notes)] if rows else []
