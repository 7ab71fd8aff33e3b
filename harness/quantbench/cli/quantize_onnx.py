"""`quantbench quantize onnx`: INT8 and N-bit files, with what each cost."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from quantbench.cli.check import (
    ERROR_HELP,
    AsJson,
    Dimensions,
    Logits,
    Save,
    Temperature,
    parse_dimensions,
    require_safe_to_save,
)


def quantize_onnx(
    source: Annotated[list[Path], typer.Argument(help="A float .onnx file, or a folder of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where NAME.PRESET.onnx is written.")] = Path("quantized"),
    preset: Annotated[list[str] | None, Option(help="int8, int4 or q8; repeatable. Default: all three.")] = None,
    vectors: Annotated[
        Path | None, Option(help="Inputs as JSON or .npz, or a folder with NAME.json for each. Default: generated.")
    ] = None,
    max_error: Annotated[float | None, Option(help=f"{ERROR_HELP} Default: none, or 0.05 in a search.")] = None,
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

    require_safe_to_save(save, vectors)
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
        dimensions=parse_dimensions(dim),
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
