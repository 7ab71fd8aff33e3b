"""Writing a recipe as a checkpoint, a layer at a time."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantbench.checkpoints.locations import locate
from quantbench.checkpoints.store import INDEX
from quantbench.files.jsonfile import read_object
from quantbench.models.choose.export_config import Fields, compressed, group_of, quantization_config, settings_of
from quantbench.models.choose.heap import release_freed_memory
from quantbench.models.choose.recipes import DENSE, Recipe
from quantbench.models.choose.rounding import ExportRounder
from quantbench.models.choose.simulation import stored_name
from quantbench.models.choose.variants import Variants
from quantbench.progress import tracked

SHARD_BYTES = 2**28  # a shard is whole in memory

# The tokenizer, the processor and the licence. Never a model's code.
_COMPANIONS = re.compile(
    r"(?i)(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|generation_config|tekken)[\w.-]*"
    r"\.(json|txt|jinja|model)|\w*processor_config\.json|\w+\.(model|tiktoken)|(licen[cs]e|notice)(\.txt|\.md)?"
)
_ONE_EXPERT = re.compile(r"(?<=experts\.)\d+\.")


def write_checkpoint(folder: Path, variants: Variants, recipe: Recipe) -> Fields | None:
    """Into an empty folder. It gives the settings of its quantization, if it has any."""
    model, shards, settings = variants.model, _Shards(folder), None
    assert model.checkpoint
    store, replaced = model.checkpoint.store, set[str]()
    for stored, tensors in _quantized(variants, recipe):
        replaced |= {f"{stored}.weight", _ONE_EXPERT.sub("", stored)}  # all experts may be one tensor
        for name, tensor in tensors.items():
            shards.add(name, tensor)
    if replaced:
        kv_scales = _kv_scales(variants, recipe)
        for name, scale in kv_scales.items():
            shards.add(name, scale)
        settings = settings_of(model, recipe, replaced, bool(kv_scales))
    for name in tracked([name for name in store.tensors if name not in replaced], "copying the float tensors"):
        shards.make_room(store.tensors[name].nbytes)
        shards.add(name, store.load(name))
    shards.finish()

    location, _ = locate(model.source)
    for name in filter(_COMPANIONS.fullmatch, location.files):
        shutil.copyfile(location.fetch(name), folder / name)
    config = read_object(location.fetch("config.json"))
    if settings:
        config["quantization_config"] = quantization_config(settings)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return settings


def _quantized(variants: Variants, recipe: Recipe) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each projection's name in the float checkpoint, with the tensors that take its place."""
    rounder = ExportRounder(variants.model, recipe, variants.input_scales(recipe))
    keys = sorted((key for key, method in recipe.items() if method.scheme.base != DENSE), key=lambda key: key[1])
    for key in tracked(keys, "writing the quantized layers"):
        release_freed_memory()
        routing = recipe[key].site.shape.routing
        for expert in range(routing.experts if routing else 1):
            for projection in rounder.projections(key, str(expert)):
                tensors = compressed(projection.part.weight, group_of(recipe[key]))
                yield projection.stored_name, {f"{projection.name}.{leaf}": own for leaf, own in tensors.items()}


def _kv_scales(variants: Variants, recipe: Recipe) -> dict[str, Tensor]:
    """They belong to the attention module, which holds the output projection."""
    outputs = {key[1]: next(iter(way.site.projections)) for key, way in recipe.items() if key[0].startswith("attn_out")}
    return {
        stored_name(variants.model, layer, f"{outputs[layer].rpartition('.')[0]}.{side}_scale", "0"): scale.flatten()
        for (layer, side), scale in sorted(variants.kv_scales.items())
    }


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder, self._total_bytes, self._waiting_bytes = folder, 0, 0
        self._waiting: dict[str, Tensor] = {}
        self._written: list[list[str]] = []  # the names in each shard

    def make_room(self, nbytes: int) -> None:
        if self._waiting and self._waiting_bytes + nbytes > SHARD_BYTES:
            self._write()

    def add(self, name: str, tensor: Tensor) -> None:
        self.make_room(tensor.nbytes)
        # Merged projections may share a scale, and safetensors refuses tensors that share memory.
        self._waiting[name] = tensor.clone() if tensor.numel() == 1 else tensor.contiguous()
        self._waiting_bytes += tensor.nbytes

    def finish(self) -> None:
        self._write()
        homes: dict[str, str] = {}
        for number, names in enumerate(self._written):
            filename = f"model-{number + 1:05}-of-{len(self._written):05}.safetensors"
            (self._folder / str(number)).rename(self._folder / filename)
            homes |= dict.fromkeys(names, filename)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": homes}
        (self._folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def _write(self) -> None:
        try:
            save_file(self._waiting, self._folder / str(len(self._written)), {"format": "pt"})
        except SafetensorError as error:  # as on a full disk
            raise OSError(str(error)) from None
        self._written.append(list(self._waiting))
        self._waiting, self._total_bytes, self._waiting_bytes = {}, self._total_bytes + self._waiting_bytes, 0
        release_freed_memory()
