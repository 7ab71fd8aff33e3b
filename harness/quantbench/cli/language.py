"""`quantbench quantize torch` and `quantbench quantize nvfp4`: a whole language model, and what that cost."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import quantbench
from quantbench.errors import InputError
from quantbench.files.saving import require_writable_file
from quantbench.models.language import settings
from quantbench.models.language.output import MANIFEST, require_replaceable

if TYPE_CHECKING:
    from quantbench.models.language.result import Quantized

Text = Annotated[Path | None, Option(help="Text or JSON Lines to measure accuracy on. [default: bundled prose]")]
Calibration = Annotated[
    Path | None, Option(help="Other text, to calibrate and choose layers on. [default: bundled prose]")
]
Budget = Annotated[str, Option(help="The largest rise in perplexity. Past it, the exit code is 1.")]
Keep = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Layers to leave in float, such as '*.0.*'; repeatable.")
]
Tokens = Annotated[int, Option(help="Tokens to measure accuracy on. Half as many choose the layers.")]
Samples = Annotated[int, Option(help="Calibration samples.")]
SampleTokens = Annotated[int | None, Option(help="Tokens in each. [default: 64 on a CPU, 512 on a GPU]")]
Threads = Annotated[int | None, Option(help="CPU threads. [default: torch's]")]
Save = Annotated[Path | None, Option(help="Save the measurements as pytest-benchmark JSON.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON only, with every layer's sensitivity and format.")]


def quantize_torch(
    model: Annotated[str, Argument(help="A float causal language model: a folder or a hub id.")],
    out: Annotated[Path | None, Option(help="The folder to save it in.")] = None,
    text: Text = None,
    calibration: Calibration = None,
    budget: Budget = f"{settings.BUDGET:.0%}",
    keep: Keep = None,
    backend: Annotated[str, Option(help=f"One of {', '.join(settings.BACKENDS)}.")] = "auto",
    tokens: Tokens = settings.EVALUATION_TOKENS,
    samples: Samples = settings.INT8_SAMPLES,
    sample_tokens: SampleTokens = None,
    threads: Threads = None,
    save: Save = None,
    as_json: AsJson = False,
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
    raise typer.Exit(0 if _run_and_report(quantize, out, threads, save, as_json) else 1)


def quantize_nvfp4(
    model: Annotated[
        str, Argument(help="A float causal language model: a folder or a hub id. Or an export, to serve or build.")
    ],
    out: Annotated[Path | None, Option(help="The folder to export to.")] = None,
    text: Text = None,
    calibration: Calibration = None,
    budget: Budget = f"{settings.BUDGET:.0%}",
    fp8: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Layers for FP8, beside lm_head and *mtp*; repeatable.")
    ] = None,
    keep: Keep = None,
    fallback: Annotated[str, Option(help="What heads and sensitive layers are kept in: fp8 or float.")] = "fp8",
    device: Annotated[str, Option(help=f"One of {', '.join(settings.DEVICES)}.")] = "auto",
    tokens: Tokens = settings.EVALUATION_TOKENS,
    samples: Samples = settings.NVFP4_SAMPLES,
    sample_tokens: SampleTokens = None,
    threads: Threads = None,
    save: Save = None,
    as_json: AsJson = False,
    engine: Annotated[
        Path | None, Option(help="Build a TensorRT engine here (TensorRT-LLM 1.2 only; never run).")
    ] = None,
    serve: Annotated[bool, Option("--serve", help="End by starting trtllm-serve (never run).")] = False,
    port: Annotated[int, Option(help="The port for --serve.")] = 8000,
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
        if not _run_and_report(quantize, export, threads, save, as_json):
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


def _run_and_report(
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
        typer.echo(as_text(language_sheets(result)))
        typer.echo(f"Saved in {out}." if out else "Not saved: give --out DIR.")
    if save:
        save_run(save, Run.of(result.measured))
    return result.within_budget
