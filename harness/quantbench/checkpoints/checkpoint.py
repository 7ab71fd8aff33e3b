"""Opening a checkpoint, and reading its linear layers by name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from quantbench.architectures.config import Config
from quantbench.architectures.decoder import shape_classes
from quantbench.checkpoints.layouts import BY_QUANT_METHOD, plain
from quantbench.checkpoints.locations import Location, locate
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.store import TensorStore
from quantbench.errors import InputError, first_line
from quantbench.formats.linear import Linear, Part
from quantbench.formats.splits import Section
from quantbench.jsonfile import read_object

_WEIGHT_SUFFIXES = (".weight", ".qweight", ".weight_packed", "_blocks")
# Older exports keep their settings beside config.json: file name -> quant_method.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def open_checkpoint(path_or_hub_id: str | Path) -> "Checkpoint":
    """Open a folder, one .safetensors file or a hub id. Reads only the config and the headers."""
    return Checkpoint(*locate(path_or_hub_id))


class Checkpoint:
    def __init__(self, location: Location, only_file: str | None) -> None:
        self.origin = location.name
        fields = read_object(location.fetch("config.json")) if "config.json" in location.files else {}
        self.config = Config(fields, f"{self.origin}/config.json")
        self._settings = _quantization_settings(self.config, location)
        self.quant_method = str(self._settings.get("quant_method", "")).lower()
        if self._settings and self.quant_method not in BY_QUANT_METHOD:
            raise InputError(
                f"{self.origin}: unknown quant_method {self.quant_method!r}: "
                f"use a float checkpoint or one of {', '.join(BY_QUANT_METHOD)}"
            )
        self.store = TensorStore(location, only_file)

    def linear(self, name: str, *more_names: str) -> Linear:
        """Load one projection, or several merged along N."""
        names = [name, *more_names] if isinstance(name, str) else [*name, *more_names]
        described = [self._require(module) for module in names]
        for other, stored in zip(names, described, strict=True):
            mine, theirs = (f"{s.scheme.format} with K={s.shape[1]}" for s in (described[0], stored))
            if mine != theirs:
                raise InputError(f"{names[0]} is {mine} and {other} is {theirs}: load them one by one")
        return Linear(tuple(self._load(module, stored) for module, stored in zip(names, described, strict=True)))

    def describe(self, name: str) -> Stored | None:
        """What the headers say of a projection, or None if the checkpoint has none of that name."""
        module = Module(name, self.store, self._settings, self.origin, self.config.model_type)
        found = next((m for m in (module, module.within_fused_experts()) if m and _has_weight(m)), None)
        if found is None:
            return None
        if plain.is_float(found):
            return plain.describe(found)
        if not self._settings:
            raise found.error("is not float, and there is no quantization config: put its config.json beside it")
        try:
            return BY_QUANT_METHOD[self.quant_method](found)
        # Layouts index into a user's JSON, where any field can be absent or of another type.
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise InputError(
                f"{self.origin}: the {self.quant_method} config has a missing or malformed field "
                f"({first_line(error)}): use the config that was saved with these weights"
            ) from None

    def _require(self, name: str) -> Stored:
        if stored := self.describe(name):
            return stored
        example = next((tensor for tensor in self.store.tensors if "proj" in tensor), "model.layers.0.mlp.up_proj.")
        raise InputError(f"{self.origin} has no linear layer {name!r}: names look like {example.rpartition('.')[0]}")

    def _load(self, name: str, stored: Stored) -> Part:
        within_layer = re.sub(r"experts\.\d+\.", "experts.0.", re.sub(r".*layers\.\d+\.", "", name))
        # A module's size can differ by layer, as Gemma 4's heads do.
        layer, known = re.search(r"layers\.(\d+)\.", name), self._sections.get(within_layer, [((), ())])
        sections = next((each for layers, each in known if layer and int(layer[1]) in layers), known[0][1])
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


def _quantization_settings(config: Config, location: Location) -> dict[str, Any]:
    settings = config.fields.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise config.error("quantization_config is not an object: use the config that was saved with the weights")
    for filename, method in _SIDE_FILES.items():
        if filename in location.files and "quant_method" not in settings:
            side = read_object(location.fetch(filename))
            nested = side.get("quantization")
            settings = {"quant_method": method, **(nested if isinstance(nested, dict) else side), **settings}
    return settings
