"""What `quantize torch` and `quantize nvfp4` share: their options, and how they end."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantbench.errors import InputError

if TYPE_CHECKING:
    from quantbench.models.language.result import Quantized

Text = Annotated[Path | None, typer.Option(help="Text or JSON Lines to measure accuracy on. [default: bundled prose]")]
Calibration = Annotated[
    Path | None, typer.Option(help="Other text, to calibrate and choose layers on. [default: bundled prose]")
]
Budget = Annotated[str, typer.Option(help="The largest rise in perplexity. Past it, the exit code is 1.")]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Layers to leave in float, such as '*.0.*'; repeatable.")
]
Tokens = Annotated[int, typer.Option(help="Tokens to measure accuracy on. Half as many choose the layers.")]
Samples = Annotated[int, typer.Option(help="Calibration samples.")]
SampleTokens = Annotated[int | None, typer.Option(help="Tokens in each. [default: 64 on a CPU, 512 on a GPU]")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. [default: torch's]")]
Save = Annotated[Path | None, typer.Option(help="Save the measurements as pytest-benchmark JSON.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON only, with every layer's sensitivity and format.")]


def run_and_report(
    quantize: Callable[[], "Quantized"], out: Path | None, threads: int | None, save: Path | None, as_json: bool
) -> bool:
    """Whether the budget held."""
    import torch

    from quantbench.report.language_table import language_json, language_sheets
    from quantbench.report.rendering import as_text
    from quantbench.results.run import Run
    from quantbench.results.saved_run import save_run
    from quantbench.runner.devices import torch_threads, usable_cores

    if threads is not None and not 1 <= threads <= usable_cores():
        raise InputError(f"--threads cannot be {threads}: use a whole number from 1 to {usable_cores()}")
    with redirect_stdout(sys.stderr), torch_threads(threads or min(torch.get_num_threads(), usable_cores())):
        result = quantize()
    if as_json:
        # JSON has no infinity, which is the perplexity of a model that broke.
        typer.echo(json.dumps(json.loads(json.dumps(language_json(result)), parse_constant=lambda _: None), indent=2))
    else:
        typer.echo(
            "\n".join([as_text(language_sheets(result)), f"Saved in {out}." if out else "Not saved: give --out DIR."])
        )
    if save:
        save_run(save, Run.of(result.measured))
    return result.within_budget
