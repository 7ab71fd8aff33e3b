"""Opening a checkpoint, and reading its linear layers by name."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import shape_classes
from quantbench.checkpoints.containers import with_activations
from quantbench.checkpoints.gguf.header import is_gguf, read_gguf_header
from quantbench.checkpoints.gguf.names import config_fields
from quantbench.checkpoints.gguf.store import GgufStore
from quantbench.checkpoints.layouts import ggml, plain, stacked_fp8
from quantbench.checkpoints.locations import locate
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.fields import review_settings, review_tensor
from quantbench.checkpoints.quantization.per_module import SettingError
from quantbench.checkpoints.quantization.reader import QuantizationConfig
from quantbench.checkpoints.quantization.settings import quantization_settings
from quantbench.checkpoints.quantization.writers import WRITERS
from quantbench.checkpoints.store import Store, TensorStore
from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object
from quantbench.formats.linear import Linear, Part
from quantbench.formats.splits import Section
from quantbench.phrases import printable

_READ_METHODS = [method for method in WRITERS if method != "bitsandbytes"]  # which is only sized
_WEIGHT_SUFFIXES = (".weight", ".qweight", ".weight_packed", ".codes", "_blocks")


def open_checkpoint(path_or_hub_id: str | Path) -> "Checkpoint":
    """Open a folder, a .safetensors or GGUF file, or a hub id. Reads only the config and the headers."""
    checkpoint = open_quietly(path_or_hub_id)
    for warning in checkpoint.warnings:
        warnings.warn(warning, stacklevel=2)
    return checkpoint


def open_quietly(path_or_hub_id: str | Path) -> "Checkpoint":
    """For a caller that prints the checkpoint's `warnings` itself."""
    if is_gguf(path_or_hub_id):
        header = read_gguf_header(path_or_hub_id)
        origin, store = str(header.path), GgufStore(header)
        config = Config(config_fields(header), origin)
        return Checkpoint(origin, config, {} if store.is_float else {"quant_method": "gguf"}, store)
    location, only_file = locate(path_or_hub_id)
    fields = read_object(location.fetch("config.json")) if "config.json" in location.files else {}
    config = Config(fields, f"{location.name}/config.json")
    settings = quantization_settings(config, location)
    if settings and settings["quant_method"] not in _READ_METHODS:
        raise InputError(
            f"{location.name}: unknown quant_method {settings['quant_method']!r}: "
            f"use a float checkpoint or one of {', '.join(_READ_METHODS)}"
        )
    return Checkpoint(location.name, config, settings, TensorStore(location, only_file))


class Checkpoint:
    def __init__(self, origin: str, config: Config, settings: Mapping[str, Any], store: Store) -> None:
        self.origin, self.config, self.store = origin, config, store
        self._quantization = QuantizationConfig(settings, config) if settings else None
        self.quant_method: str = settings.get("quant_method", "")
        self.warnings = review_settings(origin, settings) if settings else []

    def linear(self, name: str, *more_names: str) -> Linear:
        """Load one projection, or several merged along N."""
        names = [name, *more_names] if isinstance(name, str) else [*name, *more_names]
        described = [self._require(module) for module in names]
        for other, stored in zip(names, described, strict=True):
            mine, theirs = (f"{s.scheme.format} with K={s.shape[1]}" for s in (described[0], stored))
            if mine != theirs:
                raise InputError(f"{names[0]} is {mine} and {other} is {theirs}: load them one by one")
        for warning in self.doubts(*names):
            warnings.warn(warning, stacklevel=2)
        return Linear(tuple(self._load(module, stored) for module, stored in zip(names, described, strict=True)))

    def doubts(self, *names: str) -> list[str]:
        """What may be read wrongly: any unknown tensor, and the first of these projections that is ambiguous."""
        unknown = [warning for name in names for warning in self._review_tensors(name)]
        ambiguous = filter(None, (self._require(name).doubt() for name in names))
        return list(dict.fromkeys(filter(None, [*unknown, next(ambiguous, None)])))

    def is_unheld(self, name: str) -> bool:
        """Whether a projection is in a GGUF type that no format of ours holds."""
        info = self.store.tensors.get(f"{name}.weight") if self.quant_method == "gguf" else None
        return info is not None and info.dtype not in (*FLOATS, *ggml.SCHEMES)

    def unheld_types(self) -> str:
        """Such as "Q4_1 (down_proj, 2.0% of the weights)". Empty if there are none."""
        sizes = {name: math.prod(info.shape) for name, info in self.store.tensors.items()}
        by_type: dict[str, list[str]] = defaultdict(list)
        for name, info in self.store.tensors.items():
            if self.is_unheld(name.removesuffix(".weight")):
                by_type[info.dtype].append(name)
        phrases = []
        for kind, names in by_type.items():
            modules = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)
            share = sum(map(sizes.__getitem__, names)) / (sum(sizes.values()) or 1)
            phrases.append(f"{kind} ({', '.join(modules)}; {share:.1%} of the weights)")
        return printable(", ".join(phrases))

    def describe(self, name: str) -> Stored | None:
        """What the headers say of a projection, or None if the checkpoint has none of that name."""
        module = Module(name, self.store, self.origin, self.config.model_type)
        found = next((m for m in (module, module.within_fused_experts()) if m and _has_weight(m)), None)
        if found is None:
            return None
        if plain.is_float(found):
            return plain.describe(found)
        if not self._quantization:
            raise found.error("is not float, and there is no quantization config: put its config.json beside it")
        self._review_tensors(name)
        if self.quant_method == "gguf":  # each tensor has a type of its own
            return ggml.describe(found)
        try:
            declared = self._quantization.of_quantized(name)
        except SettingError as error:
            raise found.error(str(error)) from None
        if declared.unread:
            raise found.unsupported(declared.unread)
        layout = stacked_fp8 if found.has("") else import_module(f"{__package__}.layouts.{declared.layout}")
        return with_activations(found, layout.describe(found, declared), declared.activations)

    def _review_tensors(self, name: str) -> list[str | None]:
        weight = self.store.tensors.get(f"{name}.weight")
        suffixes = [] if weight and weight.dtype in FLOATS else self.store.suffixes(name)
        return [review_tensor(self.origin, name, suffix) for suffix in suffixes]

    def _require(self, name: str) -> Stored:
        if stored := self.describe(name):
            return stored
        example = next((tensor for tensor in self.store.tensors if "proj" in tensor), "model.layers.0.mlp.up_proj.")
        raise InputError(f"{self.origin} has no linear layer {name!r}: names look like {example.rpartition('.')[0]}")

    def _load(self, name: str, stored: Stored) -> Part:
        within_layer = re.sub(r"experts\.\d+\.", "experts.0.", re.sub(r".*(layers|blocks)\.\d+\.", "", name))
        # A module's size can differ by layer, as Gemma 4's heads do.
        layer, known = re.search(r"(?:layers|blocks)\.(\d+)\.", name), self._sections.get(within_layer, [((), ())])
        _, usual = known[0]
        sections = next((own for layers, own in known if layer and int(layer[1]) in layers), usual)
        if sections and (rows := sum(section.rows for section in sections)) != stored.shape[0]:
            # The heads are unknown, so a column shard would be cut in the wrong places.
            if any(section.heads for section in sections):
                raise self.config.error(f"it implies N={rows} for {name}, which has N={stored.shape[0]}: correct it")
            sections = ()
        return replace(stored.load(), sections=sections)

    @cached_property
    def _sections(self) -> dict[str, list[tuple[Sequence[int], tuple[Section, ...]]]]:
        # Any safetensors file can be read by name; only a known architecture says where its heads are.
        known: dict[str, list[tuple[Sequence[int], tuple[Section, ...]]]] = {}
        with suppress(InputError):
            for shape in shape_classes(self.config):
                for module, sections in (item for spelling in shape.spellings for item in spelling.items()):
                    known.setdefault(module, []).append((shape.layers, sections))
        return known


def _has_weight(module: Module) -> bool:
    return any(map(module.has, _WEIGHT_SUFFIXES)) or (module.has("") and len(module.info("").shape) == 3)
