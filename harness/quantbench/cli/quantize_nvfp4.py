"""`quantbench quantize nvfp4`: export a language model with ModelOpt, and hand it to TensorRT-LLM."""

import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import quantbench
from quantbench.cli import language_options as shared
from quantbench.errors import InputError
from quantbench.files.saving import require_writable_file
from quantbench.models.language import settings
from quantbench.models.language.output import MANIFEST, require_replaceable


def quantize_nvfp4(
    model: Annotated[
        str,
        typer.Argument(help="A float causal language model: a folder or a hub id. Or an export, to serve or build."),
    ],
    out: Annotated[Path | None, typer.Option(help="The folder to export to.")] = None,
    text: shared.Text = None,
    calibration: shared.Calibration = None,
    budget: shared.Budget = f"{settings.BUDGET:.0%}",
    fp8: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Layers for FP8, beside lm_head and *mtp*; repeatable.")
    ] = None,
    keep: shared.Keep = None,
    fallback: Annotated[str, typer.Option(help="What heads and sensitive layers are kept in: fp8 or float.")] = "fp8",
    device: Annotated[str, typer.Option(help=f"One of {', '.join(settings.DEVICES)}.")] = "auto",
    tokens: shared.Tokens = settings.EVALUATION_TOKENS,
    samples: shared.Samples = settings.NVFP4_SAMPLES,
    sample_tokens: shared.SampleTokens = None,
    threads: shared.Threads = None,
    save: shared.Save = None,
    as_json: shared.AsJson = False,
    engine: Annotated[
        Path | None, typer.Option(help="Build a TensorRT engine here (TensorRT-LLM 1.2 only; never run).")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="End by starting trtllm-serve (never run).")] = False,
    port: Annotated[int, typer.Option(help="The port for --serve.")] = 8000,
) -> None:
    """Quantize a language model to NVFP4 and FP8 with ModelOpt, and export a Hugging Face checkpoint."""
    from quantbench.models.language import trtllm

    if save:
        require_writable_file(save, [text, calibration])
    settings.parse_budget(budget)
    settings.require_sizes(tokens=tokens, samples=samples, sample_tokens=sample_tokens)
    if not 1 <= port <= 65535:
        raise InputError(f"--port cannot be {port}: use a whole number from 1 to 65535")
    is_export = (Path(model).expanduser() / MANIFEST).is_file()
    if is_export and (out or save or as_json or not (engine or serve)):
        raise InputError(
            f"{model} is already quantized: give it with --serve or --engine alone, or give the float model"
        )
    if not (export := Path(model).expanduser() if is_export else out):
        raise InputError("--out is missing: name the folder to export to")
    if serve and as_json:
        raise InputError("--json prints JSON only, and a server prints its log: export first, then serve the export")
    if serve:
        trtllm.require_trtllm()
    if engine:
        if engine.resolve().is_relative_to(export.resolve()) or export.resolve().is_relative_to(engine.resolve()):
            raise InputError("--engine and the export share a folder: give each its own")
        require_replaceable(engine)
        with redirect_stdout(sys.stderr):
            trtllm.require_engine_builder()

    if not is_export:
        quantize = partial(
            quantbench.quantize_nvfp4,
            model,
            text,
            out=export,
            calibration=calibration,
            budget=budget,
            fp8=fp8 or (),
            keep=keep or (),
            fallback=fallback,
            device=device,
            tokens=tokens,
            samples=samples,
            sample_tokens=sample_tokens,
        )
        if not shared.run_and_report(quantize, export, threads, save, as_json):
            raise typer.Exit(1)
    with redirect_stdout(sys.stderr):
        if (engine or serve) and (warning := trtllm.head_warning(export)):
            typer.echo(f"WARNING: {warning}", err=True)
    if engine:
        with redirect_stdout(sys.stderr):
            trtllm.build_engine(export, engine)
        typer.echo(f"The engine is in {engine}.", err=as_json)
    if serve:
        command = trtllm.serve_command(export, port, engine)
        sys.stdout.flush()
        os.execv(command[0], command)  # frees our memory, and leaves signals to the server
