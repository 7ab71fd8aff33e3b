"""`quantbench check`, an ONNX file against test vectors, and `quantbench quantize onnx`, its INT8 and N-bit files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from quantbench.errors import InputError
from quantbench.files.jsonfile import MAX_BYTES
from quantbench.files.saving import require_writable_file
from quantbench.files.userfile import read_bytes

Temperature = Annotated[float | None, Option(help="Divides the logits before the softmax.")]
Logits = Annotated[str | None, Option(metavar="OUTPUT", help="The output that holds logits, if not named for them.")]
Dimensions = Annotated[list[str] | None, Option(metavar="NAME=N", help="A dimension of generated inputs; repeatable.")]
Save = Annotated[Path | None, Option(metavar="FILE", help="Save the run as JSON, for `report` and `compare`.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON only.")]
_ERROR_HELP = "The largest probability error allowed, or relative error where outputs are not probabilities."


def check(
    model: Annotated[Path, typer.Argument(help="An .onnx file.")],
    vectors: Annotated[Path | None, Option(help="Inputs and what they should give: JSON, JSON Lines or .npz.")] = None,
    reference: Annotated[
        Path | None, Option(help="Expect what this model computes. --vectors is then optional.")
    ] = None,
    temperature: Temperature = None,
    threshold: Annotated[float, Option(help="Report the cases whose top probability crosses this.")] = 0.40,
    max_error: Annotated[float, Option(help=_ERROR_HELP)] = 0.05,
    max_argmax_changes: Annotated[int, Option(help="How many predictions may change.")] = 0,
    max_crossings: Annotated[int, Option(help="How many may cross the threshold.")] = 0,
    logits: Logits = None,
    dim: Dimensions = None,
    python: Annotated[Path | None, Option(help="Run in this interpreter or virtual environment.")] = None,
    save_vectors: Annotated[Path | None, Option(help="Keep the inputs and --reference's outputs, as .npz.")] = None,
    save: Save = None,
    as_json: AsJson = False,
) -> None:
    """Run an ONNX file on test vectors. Exits 1 if it is off by more than the limits."""
    from quantbench.models.onnx.check import check_onnx, record_of
    from quantbench.report.onnx_table import check_sheet
    from quantbench.report.rendering import as_text
    from quantbench.results.run import Run
    from quantbench.results.saved_run import save_run

    _require_safe_to_save(save, vectors)
    result = check_onnx(
        model,
        vectors,
        reference=reference,
        temperature=temperature,
        threshold=threshold,
        max_error=max_error,
        max_argmax_changes=max_argmax_changes,
        max_crossings=max_crossings,
        logits=logits,
        dimensions=_parse_dimensions(dim),
        save_vectors=save_vectors,
        python=python,
    )
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else as_text([check_sheet(result)]))
    if save:
        save_run(save, Run.of([record_of(result)]))
    raise typer.Exit(int(not result.passed))


def quantize_onnx(
    source: Annotated[list[Path], typer.Argument(help="A float .onnx file, or a folder of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where NAME.PRESET.onnx is written.")] = Path("quantized"),
    preset: Annotated[list[str] | None, Option(help="int8, int4 or q8; repeatable. Default: all three.")] = None,
    vectors: Annotated[
        Path | None, Option(help="Inputs as JSON or .npz, or a folder with NAME.json for each. Default: generated.")
    ] = None,
    max_error: Annotated[float | None, Option(help=f"{_ERROR_HELP} Default: none, or 0.05 in a search.")] = None,
    max_argmax_changes: Annotated[int | None, Option(help="How many predictions may change.")] = None,
    search: Annotated[bool, Option("--search", help="Try many settings, and keep the best within the budget.")] = False,
    pick: Annotated[str | None, Option(help="What a search keeps: smallest (the default) or fastest.")] = None,
    bits: Annotated[int | None, Option(help="4 or 8: a MatMulNBits variant of your own.")] = None,
    block_size: Annotated[int | None, Option(help="16, 32, 64, 128 or 256 weights to a scale.")] = None,
    symmetric: Annotated[bool | None, Option("--symmetric/--asymmetric", help="Without or with zero points.")] = None,
    accuracy_level: Annotated[int | None, Option(help="Compute in: 0 unset, 1 fp32, 2 fp16, 3 bf16, 4 int8.")] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="With 4 bits, quantize embedding tables too.")] = False,
    quantize_conv: Annotated[
        bool, Option("--quantize-conv", help="With int8, quantize Conv too. BatchNormalization has no INT8 form.")
    ] = False,
    exclude: Annotated[list[str] | None, Option(metavar="PATTERN", help="Nodes to keep in float; repeatable.")] = None,
    dim: Dimensions = None,
    temperature: Temperature = None,
    logits: Logits = None,
    threads: Annotated[int, Option(help="CPU threads while timing.")] = 1,
    save: Save = None,
    as_json: AsJson = False,
) -> None:
    """Quantize ONNX files to dynamic INT8 or MatMulNBits. Exits 1 past the accuracy budget."""
    from quantbench.models.onnx import pipeline
    from quantbench.report.onnx_table import quantization_sheets
    from quantbench.report.rendering import as_text
    from quantbench.results.run import Run
    from quantbench.results.saved_run import save_run

    _require_safe_to_save(save, vectors)
    results = pipeline.quantize_onnx(
        source,
        out,
        preset or (),
        vectors=vectors,
        max_error=max_error,
        max_argmax_changes=max_argmax_changes,
        search=search,
        pick=pick,
        bits=bits,
        block_size=block_size,
        symmetric=symmetric,
        accuracy_level=accuracy_level,
        embeddings=embeddings,
        quantize_conv=quantize_conv,
        exclude=exclude or (),
        dimensions=_parse_dimensions(dim),
        temperature=temperature,
        logits=logits,
        threads=threads,
    )
    passed = all(result.passed for result in results)
    if as_json:
        typer.echo(json.dumps({"passed": passed, "models": [result.as_json() for result in results]}, indent=2))
    else:
        typer.echo(as_text(sheet for result in results for sheet in quantization_sheets(result)))
    if save:
        save_run(save, Run.of([result.record(variant) for result in results for variant in result.variants]))
    raise typer.Exit(int(not passed))


def _require_safe_to_save(save: Path | None, vectors: Path | None) -> None:
    if save is None:
        return
    require_writable_file(save)
    is_vectors = vectors and save.exists() and vectors.resolve() in (save.resolve(), save.resolve().parent)
    if save.suffix.lower() != ".json" or (is_vectors and b'"benchmarks"' not in read_bytes(save, MAX_BYTES, "JSON")):
        raise InputError(f"--save {save} could overwrite a model or its vectors: name a .json file of its own")


def _parse_dimensions(given: list[str] | None) -> dict[str, int]:
    pairs = [entry.rpartition("=") for entry in given or []]
    for name, equals, size in pairs:
        if not (name and size.strip().isdecimal() and len(size) < 10 and int(size) > 0):
            raise InputError(f"--dim cannot be {name + equals + size!r}: write NAME=N, such as sequence=128")
    return {name.strip(): int(size) for name, _, size in pairs}
