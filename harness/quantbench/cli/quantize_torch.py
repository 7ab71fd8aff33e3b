"""`quantbench quantize torch`: dynamic INT8 of a language model, for the CPU."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import quantbench
from quantbench.cli import language_options as shared
from quantbench.files.saving import require_writable_file
from quantbench.models.language import settings


def quantize_torch(
    model: Annotated[str, typer.Argument(help="A float causal language model: a folder or a hub id.")],
    out: Annotated[Path | None, typer.Option(help="The folder to save it in.")] = None,
    text: shared.Text = None,
    calibration: shared.Calibration = None,
    budget: shared.Budget = f"{settings.BUDGET:.0%}",
    keep: shared.Keep = None,
    backend: Annotated[str, typer.Option(help=f"One of {', '.join(settings.BACKENDS)}.")] = "auto",
    tokens: shared.Tokens = settings.EVALUATION_TOKENS,
    samples: shared.Samples = settings.INT8_SAMPLES,
    sample_tokens: shared.SampleTokens = None,
    threads: shared.Threads = None,
    save: shared.Save = None,
    as_json: shared.AsJson = False,
) -> None:
    """Quantize a language model's linear layers to dynamic INT8. It runs on the CPU, even beside a GPU."""
    if save:
        require_writable_file(save, [text, calibration])
    settings.parse_budget(budget)
    settings.require_sizes(tokens=tokens, samples=samples, sample_tokens=sample_tokens)
    quantize = partial(
        quantbench.quantize_torch,
        model,
        text,
        calibration=calibration,
        out=out,
        budget=budget,
        keep=keep or (),
        backend=backend,
        tokens=tokens,
        samples=samples,
        sample_tokens=sample_tokens,
    )
    raise typer.Exit(0 if shared.run_and_report(quantize, out, threads, save, as_json) else 1)
