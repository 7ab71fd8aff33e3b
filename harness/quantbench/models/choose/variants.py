"""The model as each row runs it: rounded here or read from a file, with the KV cache that every row has."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from quantbench.checkpoints.gguf.header import is_gguf
from quantbench.checkpoints.model import Model
from quantbench.formats.elements import E4M3_MAX
from quantbench.formats.nvfp4 import choose_global_scale
from quantbench.models.choose.float_tensors import FloatTensors
from quantbench.models.choose.kv_cache import KvRounding, Scales, stored_scales
from quantbench.models.choose.layerwise import LayerwiseModel
from quantbench.models.choose.passes import Passes
from quantbench.models.choose.prequantized import checkpoint_variant, gguf_variant
from quantbench.models.choose.recipes import DENSE, Recipe, SiteInLayer, model_of
from quantbench.models.choose.rounding import ExportRounder, Rounder
from quantbench.models.choose.saved_work import SavedWork
from quantbench.models.choose.simulation import ModelVariant
from quantbench.models.language.study import Study

_KV_HEADROOM = 2  # over the largest value that calibration saw. A float format loses nothing by it


class Variants:
    def __init__(self, model: Model, study: Study, network: LayerwiseModel, is_for_export: bool) -> None:
        self.model, self.study, self.network, self._is_for_export = model, study, network, is_for_export
        self.saved = SavedWork(network.device)
        self.passes = Passes(network, self.saved)
        self.cache: KvRounding | None = None  # None: keys and values stay in float

    def rounded(self, name: str, recipe: Recipe) -> ModelVariant:
        floats = self.network.float_variant
        if all(method.scheme.base == DENSE for method in recipe.values()):
            return replace(floats, name=name, cache=self.cache) if self.cache else floats
        variant = replace(floats, name=name, recipe=recipe, is_rounded=True, cache=self.cache)
        if not self._is_for_export:
            return replace(variant, linear=Rounder(self.model, recipe))
        scales, cache = self.input_scales(recipe), self.cache and replace(self.cache, scales=self.kv_scales)
        linear = ExportRounder(self.model, recipe, scales)
        narrowed = [key for key, method in recipe.items() if method.has_seven_bits]
        return replace(variant, linear=linear, cache=cache, rounded_with=f"an export's scales: {scales} {narrowed}")

    def stored(self, name: str, file: str, recipe: Recipe) -> ModelVariant:
        if is_gguf(file):
            return replace(gguf_variant(name, file, recipe), cache=self.cache)
        checkpoint = model_of(recipe).checkpoint
        assert checkpoint
        cache = self.cache and replace(self.cache, scales=stored_scales(checkpoint))
        converted = FloatTensors(self.study.model, checkpoint)
        return replace(checkpoint_variant(name, recipe, self.network.layer_prefix, converted), cache=cache)

    def input_scales(self, recipe: Recipe) -> dict[SiteInLayer, float]:
        """NVFP4's. An engine has one for all that it merges, and so for all experts of a layer."""
        largest = {key: 0.0 for key, method in recipe.items() if method.activations == "nvfp4"}
        for name, position in self.network.positions.items() if largest else ():
            if (key := position.key_in(recipe)) in largest:
                largest[key] = max(largest[key], self._largest.get(name, 0.0))
        return {key: float(choose_global_scale(torch.tensor(value))) for key, value in largest.items()}

    @property
    def kv_scales(self) -> Scales:
        """Powers of two, which no 16-bit type rounds. compressed-tensors has scales only for an fp8 cache."""
        if not self.cache or self.cache.format != "fp8":
            return {}
        scales: Scales = {}
        for layer, side in {(position.layer, side) for position in self.network.positions.values() for side in "kv"}:
            if largest := self._largest.get(f"{side}.{layer}"):
                exponent = math.ceil(math.log2(_KV_HEADROOM * largest / E4M3_MAX))
                scales[layer, side] = torch.full((1, 1, 1), 2.0**exponent)
        return scales

    @cached_property
    def _largest(self) -> dict[str, float]:
        return self.passes.largest_values(self.study.selection, self.cache)
