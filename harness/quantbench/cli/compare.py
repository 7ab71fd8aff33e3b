"""`quantbench compare`: the gate's verdicts on two saved runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

FailInconclusive = Annotated[bool, typer.Option("--fail-inconclusive", help="Exit 1 if most cases are inconclusive.")]


def compare(
    base: Annotated[Path, typer.Argument(help="The baseline.")],
    head: Annotated[Path, typer.Argument(help="The run to judge.")],
    history: Annotated[
        list[Path] | None,
        typer.Option(help="A run, or a folder of them, to learn the noise from; repeatable. Default: the device's."),
    ] = None,
    limits: Annotated[Path | None, typer.Option(help="Per-case limits. Default: baselines/limits.toml.")] = None,
    fail_inconclusive: FailInconclusive = False,
    allow_unchecked: Annotated[bool, typer.Option("--allow-unchecked", help="Pass although a case is gone.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Judge a saved run against another, as the gate does. Exits 1 if a case is slower or gone, or none compared."""
    from quantbench.report.rendering import as_text
    from quantbench.report.verdict_table import comparison_sheets
    from quantbench.results.gate.comparison import compare_runs

    comparison = compare_runs(base, head, history or [], limits, fail_inconclusive, allow_unchecked)
    if as_json:
        cases = [{"name": name, **verdict.as_stored()} for name, verdict in comparison.verdicts.items()]
        gone = [case.name for case in comparison.gone]
        rest = {"failures": comparison.failures, "missing": comparison.missing + gone, "notes": comparison.notes}
        rest |= {"complaints": comparison.complaints, "reasons": comparison.run.reasons, "gone": gone}
        counted = [{"name": name, **vars(verdict)} for name, verdict in comparison.work.items()]
        typer.echo(json.dumps({"cases": cases, "counted": counted, **rest}, indent=2))
    else:
        typer.echo(as_text(comparison_sheets(comparison)))
    raise typer.Exit(int(comparison.has_failed))
