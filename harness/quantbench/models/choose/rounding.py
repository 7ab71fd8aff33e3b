"""The float model's linear layers, rounded to nearest: as the suite encodes them, or as an export has them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantbench.checkpoints.model import Model
from quantbench.formats.dense import DenseWeight
from quantbench.formats.encoding import encode_part
from quantbench.formats.int8 import Int8Weight
from quantbench.formats.linear import Linear, Part
from quantbench.formats.schemes import WHOLE, Scheme
from quantbench.formats.weight import blockwise, chunk_rows
from quantbench.models.choose.layerwise import stored_dtype
from quantbench.models.choose.recipes import LinearMethod, Recipe, SiteInLayer
from quantbench.models.choose.simulation import LayerPosition, stored_name

_FUSED_EXPERT = "gate_up_proj"
_LARGEST_OF_SEVEN_BITS = 63


class Rounder:
    """Each of transformers' layers by itself. It encodes on the CPU, so that the codes are the same on any machine."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._model, self._recipe, self._dtype = model, recipe, stored_dtype(model)

    def __call__(self, position: LayerPosition) -> Linear:
        values = torch.cat([self._float_weight(name) for name in position.stored_names(self._model)])
        scheme = self._recipe[position.key_in(self._recipe)].scheme
        return Linear((_encoded(values, scheme, zlib.crc32(position.module.encode())),))

    def _float_weight(self, name: str) -> Tensor:
        assert self._model.checkpoint
        (part,) = self._model.checkpoint.linear(name).parts
        assert isinstance(part.weight, DenseWeight)
        return part.weight.values.to(self._dtype)


@dataclass(frozen=True)
class ExportedProjection:
    name: str
    stored_name: str  # in the float checkpoint, which may hold an expert's gate and up as one
    part: Part


class ExportRounder(Rounder):
    """As an engine needs them: the projections that it merges share any scale that spans a whole tensor."""

    def __init__(self, model: Model, recipe: Recipe, input_scales: Mapping[SiteInLayer, float]) -> None:
        super().__init__(model, recipe)
        self._input_scales = input_scales
        self._last: tuple[object, list[ExportedProjection]] = None, []  # q, k and v are asked for in turn

    def __call__(self, position: LayerPosition) -> Linear:
        merged = position.key_in(self._recipe), position.expert
        if merged != self._last[0]:
            self._last = merged, self.projections(*merged)
        names = position.stored_names(self._model)
        return Linear(tuple(projection.part for projection in self._last[1] if projection.stored_name in names))

    def projections(self, key: SiteInLayer, expert: str) -> list[ExportedProjection]:
        method, floats = self._recipe[key], dict[tuple[str, str], Tensor]()
        for module in method.site.projections:
            values = self._float_weight(stored := stored_name(self._model, key[1], module, expert))
            is_fused = method.site.shape.routing and stored.endswith(_FUSED_EXPERT)
            names = [stored.replace("gate_up", half) for half in ("gate", "up")] if is_fused else [stored]
            floats |= {(name, stored): rows for name, rows in zip(names, values.chunk(len(names)), strict=True)}
        parts = _encoded_together(list(floats.values()), method)
        if method.has_seven_bits:
            parts = list(map(_in_seven_bits, parts, floats.values()))
        if method.activations == "nvfp4":
            scale = torch.tensor(self._input_scales[key])
            parts = [replace(part, weight=replace(part.weight, input_scale=scale)) for part in parts]
        return [ExportedProjection(*names, part) for names, part in zip(floats, parts, strict=True)]


def _encoded(values: Tensor, scheme: Scheme, seed: int = 0) -> Part:
    """Rows that share nothing are taken a few at a time, which keeps the steps in cache."""
    if scheme.block[0] != 1 or scheme.global_scale_bits or scheme.rotation_group:
        return encode_part(values, scheme, seed)
    chunks = [encode_part(values[rows], scheme).weight for rows in chunk_rows(*values.shape)]
    joined: dict[str, Any] = {name: torch.cat([getattr(own, name) for own in chunks]) for name in chunks[0].tiles()}
    return Part(replace(chunks[0], **joined))


def _in_seven_bits(part: Part, values: Tensor) -> Part:
    weight = part.weight
    assert isinstance(weight, Int8Weight)
    scales = weight.scales * (weight.LARGEST_CODE / _LARGEST_OF_SEVEN_BITS)
    codes = blockwise(torch.div, values.float(), scales, weight.scheme.block).round().to(torch.int8)
    return Part(replace(weight, codes=codes.contiguous(), scales=scales))


def _encoded_together(weights: list[Tensor], method: LinearMethod) -> list[Part]:
    scheme = method.scheme
    if not scheme.global_scale_bits and (scheme.block[0] != WHOLE or not scheme.scale_bits):
        return [_encoded(values, scheme) for values in weights]
    whole, parts, start = encode_part(torch.cat(weights), scheme), [], 0
    for values in weights:
        parts.append(Part(whole.weight.take_rows([range(start, start := start + len(values))])))
    return parts
