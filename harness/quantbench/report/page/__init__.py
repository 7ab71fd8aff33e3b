"""One self-contained HTML page: no script, and nothing fetched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from quantbench.report.arm_comparison import Comparison
from quantbench.report.arm_sheets import Sheet, arm_sheets
from quantbench.report.page import charts
from quantbench.report.page.drawing import Chart
from quantbench.report.rank_table import HEADERS as RANK_HEADERS
from quantbench.report.rank_table import rank_groups
from quantbench.report.results import Result, grouped, kernel_results, manner
from quantbench.report.saved_runs import SavedRuns
from quantbench.report.text import counted, duration
from quantbench.report.verdict_sheets import verdict_sheets
from quantbench.report.verdict_table import short_name


@dataclass
class Section:
    title: str
    subtitle: str = ""
    sheets: Sequence[Sheet] = ()
    charts: Sequence[Chart] = ()
    folded: Sequence[Sheet] = ()


def render_page(saved: SavedRuns, arms: Comparison | None) -> str:
    sections = []
    if saved.runs:
        newest = f"The newest run is {saved.runs[-1].name}, of {saved.runs[-1].saved[:16].replace('T', ' ')} UTC"
        sections.append(Section("Verdicts", newest, verdict_sheets(saved)))
    for results in grouped(kernel_results(saved.newest), lambda r: (manner(r), r["model"], r["tp"])).values():
        title = f"{results[0]['model']}, TP={results[0]['tp']}"
        sections.append(
            Section(title, _describe(results), charts=charts.of_kernels(results), folded=[_every_case(results)])
        )
    if histories := saved.histories():
        chart = charts.history(histories, [run.saved for run in saved.runs])
        sections.append(Section("History", counted(len(saved.runs), "run"), charts=[chart], folded=_regressions(saved)))
    if groups := rank_groups(saved.newest):
        sections.append(
            Section("Real ranks", sheets=[Sheet(title, RANK_HEADERS, rows, []) for title, rows in groups.items()])
        )
    if arms:
        sections.append(Section("Models and serving", sheets=arm_sheets(arms), charts=charts.of_arms(arms)))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8"))
    return template.render(sections=sections)


def _describe(results: list[Result]) -> str:
    first = results[0]
    threads = f", {counted(first['threads'], 'thread')}" if "threads" in first else ""
    how = f"{first['timer']} timer, {first['cache']} cache{threads}"
    return f"{first['weights']} weights, rank 0, on {first['device']}: {how}"


def _every_case(results: list[Result]) -> Sheet:
    headers = ["<shape", "K", "N", "M", "<format", "<kernel", "time", "GB/s", "kernel error", "format error"]
    rows = [
        [
            *(str(each[name]) for name in ("site", "K", "N", "M", "scheme", "kernel")),
            duration(each["seconds"]),
            f"{each['gbps']:.1f}",
            f"{each['rel_error']:.0e}",
            "-" if each["format_error"] is None else f"{each['format_error']:.1%}",
        ]
        for each in sorted(results, key=lambda each: (each["site"], each["M"], each["seconds"]))
    ]
    return Sheet(f"All {counted(len(rows), 'case')}", headers, rows, [])


def _regressions(saved: SavedRuns) -> list[Sheet]:
    rows = [
        [str(place + 1), run.name, short_name(entry.record["name"]), f"{verdict['ratio']:.2f}x"]
        for place, run in reversed(list(enumerate(saved.runs)))
        for entry in run.entries
        if (verdict := entry.record["extra_info"].get("verdict", {})).get("outcome") == "slower"
    ]
    return [Sheet(counted(len(rows), "regression"), ["run", "<file", "<case", "time / base"], rows, [])] if rows else []
