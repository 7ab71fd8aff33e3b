"""`quantbench choose --export`: one row as a checkpoint, with the commands that serve it and that would better it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.formats.schemes import ROTATED
from quantbench.kernels.targets import CPU
from quantbench.models.capacity.plan import Deployment
from quantbench.models.capacity.starting import FLOAT_NAMES, TargetEngine, engine_for, float_name
from quantbench.models.choose.export_config import Fields
from quantbench.models.choose.export_files import write_checkpoint
from quantbench.models.choose.mixed_precision import MeasuredRecipe
from quantbench.models.choose.pipeline import Decision
from quantbench.models.choose.result import RECIPE_FILE, Export
from quantbench.models.language.output import (
    MANIFEST,
    Manifest,
    read_manifest,
    replacing,
    require_replaceable,
    write_manifest,
)
from quantbench.models.language.settings import require_extra

_METHOD = "choose --export"
_NO_ROTATIONS = "compressed-tensors cannot hold ParoQuant's rotations"
_LINE = 140


def require_exportable(
    folder: Path,
    row: str | None,
    model: Model,
    formats: Sequence[str],
    engine: str | None,
    kv: str,
    other_paths: Sequence[str | Path | None],
) -> None:
    """Before the long part. `other_paths` are those that the command reads or writes besides."""
    if not model.checkpoint:
        raise InputError("--export needs weights: give a float checkpoint as MODEL, and drop --no-accuracy")
    if engine_for(engine, kv) not in ("vllm", "sglang"):
        raise InputError("--export writes for vLLM and SGLang: drop it, or choose an --engine and a --kv of theirs")
    if any(site.shape.routing and site.shape.is_biased for site in model.sites):
        raise InputError(f"{model.name} has experts with biases, which --export has no layout for: drop it")
    for part in () if row is None else row.lower().partition(" (")[0].split("+"):
        if part.startswith(ROTATED):
            raise InputError(f"{_NO_ROTATIONS}: give --row another than {part}")
        if part not in (names := [*FLOAT_NAMES, *(name for name in formats if name != "dense")]):
            raise InputError(
                f"--row {row!r} is made of no format in the table: choose from {', '.join(names)}, "
                "or add its format to --format"
            )
    for path in filter(None, [model.source, *other_paths]):
        if Path(path).expanduser().resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} is within --export {folder}, which is replaced whole: name a new folder")
    require_extra("compressed_tensors", "models")
    _require_ours(folder, model)


def _require_ours(folder: Path, model: Model) -> None:
    require_replaceable(folder)
    if (folder / MANIFEST).is_file():
        manifest = read_manifest(folder)
        if (manifest.method, manifest.model) != (_METHOD, model.source):
            raise InputError(f"{folder} holds another model than an export of {model.name}: name a new or empty folder")


def export_row(folder: Path, name: str | None, decision: Decision, deployment: Deployment) -> Export:
    assert decision.evaluator
    assert decision.server
    variants, way = decision.evaluator.variants, _named_row(name, decision)
    model, row = variants.model, way.row
    if any(method.scheme.rotation_group for method in way.recipe.values()):
        raise InputError(f"{_NO_ROTATIONS}: give --row another than {row.name}")
    folder = folder.absolute()
    with replacing(folder) as staging:
        settings = write_checkpoint(staging, variants, way.recipe)
        recipe = _gptq_recipe(model, settings, folder) if settings else []
        if recipe:
            (staging / RECIPE_FILE).write_text("\n".join(recipe) + "\n", encoding="utf-8")
        write_manifest(staging, Manifest(_METHOD, model=model.source, shares=row.shares))
        variants.saved.require_unchanged()
        _require_ours(folder, model)

    assert model.config
    # vLLM and SGLang stop at start-up if they are asked for more. They take it to include YaRN's factor.
    longest = model.config.size("max_position_embeddings", default=deployment.context_len, limit=2**31)
    notes, length = [], min(deployment.context_len, longest)
    if row.start and row.start.obstacle:
        notes.append(f"{row.start.engine} is not known to start it on {decision.server.target}: {row.start.obstacle}.")
    elif length < deployment.context_len:
        notes.append(f"The model takes {length:,} tokens, and an engine would refuse {deployment.context_len:,}.")
    if row.starts and settings:
        notes.append(f"An engine older than {decision.server.engine.title} may lack its kernel.")
    if any(method.has_seven_bits for method in way.recipe.values()):
        notes.append("GPTQ would use all 8 bits, and so saturate on this CPU, which --checkpoint does not show.")
    if row.within_budget is False:
        notes.append("It is over the budget.")
    if not row.capacity.fits:
        notes.append(f"It leaves no room for a request on a card of {deployment.vram_gib:g} GiB.")
    serve = _serve_command(folder, decision.server, length, deployment.util) if row.starts else None
    return Export(row.name, str(folder), serve, recipe, notes)


def _named_row(name: str | None, decision: Decision) -> MeasuredRecipe:
    assert decision.evaluator
    assert decision.server
    ways = {way.row.name: way for way in decision.evaluator.measured}
    wanted = decision.choice.recommendation.row if name is None else name.lower()
    if name is not None and wanted in FLOAT_NAMES:
        wanted = float_name(decision.server.target)
    if wanted in ways:
        return ways[wanted]
    if name is not None:
        problem = f"there is no row {name!r}"
    else:
        problem = f"the recommended {wanted} is a file already" if wanted else "no row is recommended"
    raise InputError(f"nothing was exported, since {problem}: give --row one of {', '.join(ways)}")


def _serve_command(folder: Path, server: TargetEngine, length: int, util: float) -> str:
    kv = "auto" if server.kv in FLOAT_NAMES else server.kv
    if server.engine_name == "sglang":
        words = ["sglang", "serve", "--model-path", folder, "--tp-size", server.world]
        words += ["--kv-cache-dtype", {"fp8": "fp8_e4m3"}.get(kv, kv), "--context-length", length]
    else:
        words = ["vllm", "serve", folder, "--tensor-parallel-size", server.world]
        words += ["--kv-cache-dtype", kv, "--max-model-len", length]
        words += [] if server.target == CPU else ["--gpu-memory-utilization", f"{util:g}"]
    words += ["--dtype", "float16"] if server.needs_float16 else []
    return shlex.join(map(str, words))


def _gptq_recipe(model: Model, settings: Fields, folder: Path) -> list[str]:
    return [
        "from llmcompressor import oneshot",
        "from llmcompressor.modifiers.gptq import GPTQModifier",
        "",
        *f"settings = {_as_python(settings)}".splitlines(),
        "oneshot(",
        f"    model={model.source!r},",
        "    recipe=GPTQModifier(**settings),",
        '    dataset="open_platypus",  # better: text like your own requests',
        '    splits="train[:512]",',
        "    max_seq_length=2048,",
        f"    output_dir={f'{folder}-gptq'!r},",
        ")",
    ]


def _as_python(value: object, indent: str = "") -> str:
    """On one line where it fits."""
    if len(indent + repr(value)) < _LINE or not isinstance(value, dict | list):
        return repr(value)
    inner, is_list = indent + "    ", isinstance(value, list)
    entries = [("", item) for item in value] if isinstance(value, list) else [(f"{k!r}: ", v) for k, v in value.items()]
    lines = "".join(f"{inner}{key}{_as_python(item, inner)},\n" for key, item in entries)
    return f"[\n{lines}{indent}]" if is_list else f"{{\n{lines}{indent}}}"
