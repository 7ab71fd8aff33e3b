"""`quantbench report`: saved results, side by side."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantbench.errors import InputError

_FORMATS = ("table", "markdown", "csv", "json")


def report(
    files: Annotated[
        list[Path], Argument(help="Saved runs, a plan's JSON, lm-eval results, or rows in JSON, JSON Lines or CSV.")
    ],
    base: Annotated[
        str | None, Option(help="The label to compare with. [default: the float arm, or the first]")
    ] = None,
    accuracy: Annotated[
        list[str] | None, Option(help="LABEL=0.78, =78%, =0.78@1319, =1029/1319, =FILE or =FILE#VARIANT; repeatable.")
    ] = None,
    task: Annotated[str | None, Option(help="lm-eval's TASK or TASK:METRIC. [default: its only one, or gsm8k]")] = None,
    plan_row: Annotated[
        list[str] | None, Option(help="LABEL=WEIGHTS/KV, for a label that names no format; repeatable.")
    ] = None,
    output_format: Annotated[str | None, Option("--format", help="table, markdown, csv or json.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Short for --format markdown.")] = False,
    csv: Annotated[bool, Option("--csv", help="Short for --format csv; the notes go to stderr.")] = False,
    json: Annotated[bool, Option("--json", help="Short for --format json.")] = False,
) -> None:
    """Compare arms in one table: latency, speed-up, accuracy and capacity."""
    from quantbench.report import arm_output
    from quantbench.report.arm_comparison import compare_arms
    from quantbench.report.arm_files import read_inputs
    from quantbench.report.arm_sheets import arm_sheets

    chosen = _one_format(output_format, markdown=markdown, csv=csv, json=json)
    comparison = compare_arms(read_inputs(files), base, accuracy or [], plan_row or [], task)
    sheets = arm_sheets(comparison)
    if chosen == "csv":
        typer.echo(arm_output.as_csv(comparison))
        typer.echo("\n".join(arm_output.notes_as_text(sheets)), err=True)
    elif chosen == "json":
        typer.echo(arm_output.as_json(comparison, sheets))
    else:
        typer.echo(arm_output.as_markdown(sheets) if chosen == "markdown" else arm_output.as_text(sheets))


def _one_format(named: str | None, **flags: bool) -> str:
    chosen = {name for name, is_set in flags.items() if is_set} | (set() if named is None else {named.lower()})
    if len(chosen) > 1 or not chosen <= set(_FORMATS):
        raise InputError(
            f"the format cannot be {' and '.join(map(repr, sorted(chosen)))}: choose one of {', '.join(_FORMATS)}"
        )
    return chosen.pop() if chosen else "table"
