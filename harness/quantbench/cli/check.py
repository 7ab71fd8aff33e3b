"""`quantbench check`: an ONNX file against test vectors."""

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
ERROR_HELP = "The largest probability error allowed, or relative error where outputs are not probabilities."


def check(
    model: Annotated[Path, typer.Argument(help="An .onnx file.")],
    vectors: Annotated[Path | None, Option(help="Inputs and what they should give: JSON, JSON Lines or .npz.")] = None,
    reference: Annotated[
        Path | None, Option(help="Expect what this model computes. --vectors is then optional.")
    ] = None,
    temperature: Temperature = None,
    threshold: Annotated[float, Option(help="Report the cases whose top probability crosses this.")] = 0.40,
    max_error: Annotated[float, Option(help=ERROR_HELP)] = 0.05,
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

    require_safe_to_save(save, vectors)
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
        dimensions=parse_dimensions(dim),
        save_vectors=save_vectors,
        python=python,
    )
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else as_text([check_sheet(result)]))
    if save:
        save_run(save, Run.of([record_of(result)]))
    raise typer.Exit(int(not result.passed))


def require_safe_to_save(save: Path | None, vectors: Path | None) -> None:
    if save is None:
        return
    require_writable_file(save)
    is_vectors = vectors and save.exists() and vectors.resolve() in (save.resolve(), save.resolve().parent)
    if save.suffix.lower() != ".json" or (is_vectors and b'"benchmarks"' not in read_bytes(save, MAX_BYTES, "JSON")):
        raise InputError(f"--save {save} could overwrite a model or its vectors: name a .json file of its own")


def parse_dimensions(given: list[str] | None) -> dict[str, int]:
    pairs = [entry.rpartition("=") for entry in given or []]
    for name, equals, size in pairs:
        if not (name and size.strip().isdecimal() and len(size) < 10 and int(size) > 0):
            raise InputError(f"--dim cannot be {name + equals + size!r}: write NAME=N, such as sequence=128")
    return {name.strip(): int(size) for name, _, size in pairs}
