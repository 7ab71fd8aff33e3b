"""`quantbench report`: saved results, side by side."""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from quantbench.errors import InputError

_FORMATS = ("table", "markdown", "csv", "json", "html")
_PAGE = Path("report.html")


class ReportCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # --html is a flag, and the page's name stands among the files.
        return super().parse_args(ctx, [word for arg in args for word in arg.split("=", arg.startswith("--html="))])


def report(
    files: Annotated[
        list[Path],
        Argument(
            help="Saved runs or their folder, a plan, a choice, perplexities, results of lm-eval or "
            "`vllm bench serve`, or rows in JSON or CSV."
        ),
    ],
    base: Annotated[
        str | None, Option(help="The label to compare with. [default: the float arm, or the first]")
    ] = None,
    accuracy: Annotated[
        list[str] | None,
        Option(help="LABEL=78%, =0.78@1319, =1029/1319, =ppl:16.5, =FILE or =FILE#VARIANT; repeatable."),
    ] = None,
    task: Annotated[str | None, Option(help="lm-eval's TASK or TASK:METRIC. [default: its only one, or gsm8k]")] = None,
    plan_row: Annotated[
        list[str] | None, Option(help="LABEL=WEIGHTS/KV, for a label that names no format; repeatable.")
    ] = None,
    choice_row: Annotated[
        list[str] | None, Option(help="LABEL=ROW, for a label that names no row of the choice; repeatable.")
    ] = None,
    output_format: Annotated[str | None, Option("--format", help="table, markdown, csv, json or html.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="For a pull request: worst first.")] = False,
    csv: Annotated[bool, Option("--csv", help="Short for --format csv; the notes go to stderr.")] = False,
    json: Annotated[bool, Option("--json", help="Short for --format json.")] = False,
    html: Annotated[bool, Option("--html", help="Write one page: to the .html file named, or report.html.")] = False,
) -> None:
    """Compare arms in latency, accuracy and capacity; and show kernel runs with their verdicts and history."""
    from quantbench.files.saving import require_writable_file, write_atomically
    from quantbench.models.compare.comparison import compare_arms
    from quantbench.models.compare.inputs import read_inputs
    from quantbench.report.documents import Report
    from quantbench.results.gate.timeline import Timeline

    chosen = _one_format(output_format, markdown=markdown, csv=csv, json=json, html=html)
    page = next((path for path in files if chosen == "html" and path.suffix.lower() in (".html", ".htm")), _PAGE)
    if chosen == "html":
        require_writable_file(page)
    gc.disable()  # hundreds of runs are millions of objects, and none is garbage
    try:
        inputs = read_inputs([path for path in files if path is not page])
    finally:
        gc.freeze()
        gc.enable()
    has_arms = inputs.arms or inputs.plan or inputs.evaluations
    wants_arms = has_arms or accuracy or base or choice_row or not (inputs.kernel_runs or inputs.choices)
    arms = compare_arms(inputs, base, accuracy or [], plan_row or [], task, choice_row or []) if wants_arms else None
    made = Report(Timeline(inputs.kernel_runs, inputs.problems), arms, inputs.choices)
    if chosen == "html":
        from quantbench.report.page import render_page  # which needs matplotlib

        write_atomically(page, render_page(made.timeline, arms, inputs.choices))
    typer.echo(f"wrote {page}" if chosen == "html" else made.render(chosen))
    if chosen == "csv" and arms:
        typer.echo(made.csv_notes(), err=True)


def _one_format(named: str | None, **flags: bool) -> str:
    chosen = {name for name, is_set in flags.items() if is_set} | (set() if named is None else {named.lower()})
    if len(chosen) > 1 or not chosen <= set(_FORMATS):
        raise InputError(
            f"the format cannot be {' and '.join(map(repr, sorted(chosen)))}: choose one of {', '.join(_FORMATS)}"
        )
    return chosen.pop() if chosen else "table"
