"""Opening the float model, and the files that were quantized from it elsewhere. Only headers are read."""

from dataclasses import replace
from pathlib import Path

from quantbench.checkpoints.architectures.decoder import model_name
from quantbench.checkpoints.gguf.header import is_gguf, read_gguf_header
from quantbench.checkpoints.gguf.names import layer_count
from quantbench.checkpoints.gguf.weights import decoded_weights
from quantbench.checkpoints.locations import locate
from quantbench.checkpoints.model import Model, open_model
from quantbench.errors import InputError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")  # a pickle gets its own refusal


def open_original(source: str, with_weights: bool) -> Model:
    """Its `checkpoint` is None if there are no weights to measure accuracy on."""
    advice = "give the float model as MODEL, and this as --checkpoint"
    if not source:
        raise InputError("MODEL is empty: give a checkpoint, a hub id, a config.json or a built-in name")
    if is_gguf(source):
        raise InputError(f"{source} is a GGUF file: {advice}")
    folder = Path(source).expanduser()
    if folder.is_dir() and {path.suffix.lower() for path in folder.glob("*")}.isdisjoint(_WEIGHT_SUFFIXES):
        return open_model(str(folder / "config.json"))
    model = open_model(source)
    if not model.checkpoint:
        return model
    if model.checkpoint.quant_method:
        raise InputError(f"{source} is already quantized ({model.checkpoint.quant_method}): {advice}")
    if not with_weights:
        return replace(open_model(str(locate(source)[0].fetch("config.json"))), name=model.name)
    _require_whole(source, model)
    return model


def _require_whole(source: str, model: Model) -> None:
    if absent := next((site for site in model.sites if site.is_absent), None):
        raise InputError(f"{source} lacks {absent.name} of layer {absent.layers[0]}: give a whole checkpoint")


def open_quantized(source: str, original: Model) -> tuple[str, Model | None]:
    """Its name, and the model if the suite can time all of its layers. Refuses what was not made from `original`."""
    assert original.config
    if is_gguf(source):
        header = read_gguf_header(source)
        sizes = layer_count(header), header.setting("embedding_length")
        if sizes != (len(original.config.layers), original.config.hidden):
            raise other_model(source, original.name, f"it has {sizes[0]} layers of width {sizes[1]}")
        if original.checkpoint:
            decoded_weights(source)  # which refuses what it cannot decode, and reads nothing yet
        return model_name(header.path), _timed_gguf(source, original)
    model = open_model(source)
    if not model.checkpoint:
        raise InputError(f"{source} has no weights: give --checkpoint a folder, a hub id or a GGUF file")
    _require_whole(source, model)
    _require_same_sizes(source, model, original)
    return model.name, model


def _timed_gguf(source: str, original: Model) -> Model | None:
    try:
        model = open_model(source)
    except InputError:  # none of its types can be timed
        return None
    _require_same_sizes(source, model, original)
    return None if any(site.is_absent for site in model.sites) else model


def _require_same_sizes(source: str, model: Model, original: Model) -> None:
    if _layer_sizes(model) != _layer_sizes(original):
        raise other_model(source, original.name, "its layers have other sizes")


def _layer_sizes(model: Model) -> dict[str, object]:
    shapes = (site.shape for site in model.sites)
    return {shape.name: (shape.shard_shape(shape.spellings[0], 1), list(shape.layers)) for shape in shapes}


def other_model(source: str, original: str, why: str) -> InputError:
    return InputError(f"{source} was not made from {original}, since {why}: give a quantized copy of the same model")
