"""`quantbench doctor`: what runs on this machine, and why the rest does not."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer


def doctor(
    kernel_file: Annotated[list[Path] | None, typer.Option(help="A file of your own kernels; repeatable.")] = None,
    named: Annotated[str, typer.Option("-k", help="Also try these slow peers: gemlite, flashinfer.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Show the devices and versions, and try every kernel on a small layer. Exits 1 if one fails."""
    from quantbench.report.health_table import health_sheets
    from quantbench.report.rendering import as_text
    from quantbench.runner.devices import Machine, cpu_device, gpu_device
    from quantbench.runner.doctor import examine

    with redirect_stdout(sys.stderr):  # a kernel may print
        report = examine(Machine(cpu_device(), gpu_device()), kernel_file or [], named)
    typer.echo(json.dumps(report, indent=2) if as_json else as_text(health_sheets(report)))
    raise typer.Exit(int(any(kernel["status"] == "fails" for kernel in report["kernels"])))
