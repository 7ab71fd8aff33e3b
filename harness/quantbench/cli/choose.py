"""`quantbench choose`: which format to serve."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from quantbench.cli.language import Text
from quantbench.errors import InputError
from quantbench.models.language import settings

if TYPE_CHECKING:
    from quantbench.models.choose.result import Choice
    from quantbench.models.choose.times import Times


def choose(
    model: Annotated[
        str, Argument(help="A float checkpoint or hub id. A config.json or a built-in name gives no accuracy.")
    ],
    vram: Annotated[float, Option(help="GiB a card.")] = 24,
    budget: Annotated[str, Option(help="The largest relative rise in perplexity.")] = "5%",
    checkpoint: Annotated[
        list[str] | None,
        Option(
            "--checkpoint", "--gguf", help="A quantized checkpoint or GGUF file of MODEL, as one more row; repeatable."
        ),
    ] = None,
    runs: Annotated[
        list[Path] | None, Option(help="Saved runs of one device, or their folder, to take times from; repeatable.")
    ] = None,
    target: Annotated[str | None, Option(help="A family with no times, such as sm120. No speed is shown.")] = None,
    formats: Annotated[
        list[str] | None, Option("--format", help="Formats or variants, such as fp8,int4:g32. [default: all]")
    ] = None,
    batch: Annotated[int, Option(help="Tokens in a decode step, M.")] = 1,
    tp: Annotated[int | None, Option(help="Cards, in tensor parallel. [default: 1, or the least in --runs]")] = None,
    context_len: Annotated[int, Option(help="Tokens in one request.")] = 8192,
    kv: Annotated[str, Option(help="The KV cache's format, as in `plan`. Its cost is in every row.")] = "bf16",
    engine: Annotated[
        str | None,
        Option(
            help="vllm, sglang or llamacpp: size the cache as it does, and recommend only what it starts. "
            "`none` allows any row. [default: what vLLM starts]"
        ),
    ] = None,
    util: Annotated[float, Option(help="The share of a card that the engine may use.")] = 0.92,
    overhead_gib: Annotated[float, Option(help="GiB a card for activations, graphs and the runtime.")] = 0,
    text: Text = None,
    calibration: Annotated[
        Path | None, Option(help="Other text, to choose the mixed row's layers on. [default: bundled prose]")
    ] = None,
    tokens: Annotated[
        int, Option(help="Tokens to measure accuracy on. Half as many choose the mixed row's layers.")
    ] = settings.EVALUATION_TOKENS,
    accuracy: Annotated[bool, Option(help="Without it, speed and capacity only, and no weight is read.")] = True,
    mixed: Annotated[bool, Option(help="Search for the mixed row.")] = True,
    kernel_file: Annotated[list[Path] | None, Option(help="Your own kernels, to time as well; repeatable.")] = None,
    threads: Annotated[int, Option(help="CPU threads for the timed kernels.")] = 1,
    export: Annotated[
        Path | None, Option(help="Write the recommended row to this folder, as a checkpoint that vLLM loads.")
    ] = None,
    row: Annotated[str | None, Option(help="The row to --export, such as int8. [default: the recommended one]")] = None,
    save: Annotated[Path | None, Option(help="Write the JSON to this file, for `quantbench report`.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON only.")] = False,
) -> None:
    """Recommend a format to serve: the fastest that fits the card and stays within a budget of accuracy."""
    from quantbench.files.saving import require_writable_file
    from quantbench.formats.schemes import FORMATS, ROTATED, parse_request
    from quantbench.models.options import listed, require_within

    fraction = settings.parse_budget(budget)
    settings.require_sizes(tokens=tokens)
    requests = ["dense" if word in ("bf16", "fp16") else word for word in listed("--format", formats or [])]
    for request in requests:
        parse_request(request)
    if runs and target:
        raise InputError("--runs and --target both name the device: drop one")
    if kernel_file and (runs or target):
        raise InputError("--kernel-file is for kernels that are timed here: drop it, or --runs and --target")
    if row is not None and not export:
        raise InputError("--row names the row to export: add --export DIR")
    files = checkpoint or []
    if save:
        given = [Path(source) for source in (model, *files)]
        require_writable_file(save, [*given, *(runs or []), *(kernel_file or []), text, calibration])

    from quantbench.models.capacity.plan import Deployment
    from quantbench.models.capacity.starting import format_named
    from quantbench.models.choose.capacity import Planner
    from quantbench.models.choose.export import export_row, require_exportable
    from quantbench.models.choose.model_files import open_original
    from quantbench.models.choose.pipeline import AccuracySettings, choose_format
    from quantbench.models.choose.times import SavedTimes
    from quantbench.models.latency.engines import engine_name
    from quantbench.plugin.options import MAX_BATCH

    require_within("--batch", batch, 1, MAX_BATCH)
    with redirect_stdout(sys.stderr):  # a kernel or a library may print
        original = open_original(model, with_weights=accuracy)
        times = _times(runs or [], target, kernel_file or [], threads)
        if tp is None:
            tp = times.least_world(original) if isinstance(times, SavedTimes) else 1
        engine = engine and engine_name(engine)
        asks_engine = engine != "none"
        deployment = Deployment(vram, util, tp, overhead_gib, context_len, engine if asks_engine else None)
        planner = Planner(model, deployment, format_named(kv, times.target))
        # No export holds a rotation.
        requests = requests or [name for name in FORMATS if not (export and name.startswith(ROTATED))]
        if export:
            export = export.expanduser()
            require_exportable(export, row, original, requests, engine, planner.kv, [*files, save])
        measuring = AccuracySettings(text, calibration, tokens, mixed, bool(export)) if original.checkpoint else None
        decision = choose_format(original, requests, files, planner, times, batch, fraction, measuring, asks_engine)
    try:
        if export:
            with redirect_stdout(sys.stderr):
                decision.choice.export = export_row(export, row, decision, deployment)
    finally:  # the table took long, and is true whatever became of the export
        _show(decision.choice, as_json, save)


def _show(choice: "Choice", as_json: bool, save: Path | None) -> None:
    from quantbench.files.saving import write_atomically
    from quantbench.report.choice_table import choice_sheets
    from quantbench.report.rendering import as_text

    stored = json.dumps(choice.as_stored(), indent=2)
    typer.echo(stored if as_json else as_text(choice_sheets(choice)))
    if save:
        write_atomically(save, stored + "\n")


def _times(runs: list[Path], target: str | None, kernel_files: list[Path], threads: int) -> "Times":
    from quantbench.models.capacity.starting import target_named
    from quantbench.models.choose.times import MeasuredTimes, NoTimes, SavedTimes
    from quantbench.models.compare.inputs import read_inputs
    from quantbench.models.options import require_within
    from quantbench.runner.devices import Machine, cpu_device, gpu_device, usable_cores
    from quantbench.runner.timing.timers import Timing

    if runs:
        return SavedTimes(read_inputs([path.expanduser() for path in runs]).kernel_runs)
    if target is not None:
        return NoTimes(target_named(target))
    require_within("--threads", threads, 1, usable_cores())
    machine = Machine(cpu_device(threads), gpu_device())
    if machine.gpu and machine.gpu.obstacle:  # the CPU's times would not be advice for that card
        family = machine.gpu.target or "NAME"
        raise InputError(
            f"nothing can be timed on the {machine.gpu.name}, since {machine.gpu.obstacle}, "
            f"or add --target {family} for accuracy and capacity alone"
        )
    device = machine.device_for(machine.own_target)
    assert device
    times = MeasuredTimes(device, Timing(threads=threads), [path.expanduser().absolute() for path in kernel_files])
    if machine.gpu and not machine.gpu.target:
        times.notes.append(
            f"All of this is for the CPU, since the {machine.gpu.name} ({machine.gpu.architecture}) is of no family "
            "that quantbench has kernels for."
        )
    return times
