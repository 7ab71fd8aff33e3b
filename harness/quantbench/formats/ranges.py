"""Weights at the ends of their format's legal range, which rounding a normal draw never gives and checkpoints do."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantbench.formats.schemes import WHOLE, blocks_along
from quantbench.formats.weight import LegalValues, Weight

# What a kernel's `refuses` may name, and what a message calls it.
RANGES = {
    "extreme_codes": "every code and zero point",
    "subnormal_codes": "subnormal codes",
    "negative_scales": "negative scales",
    "zero_scales": "scales of zero",
    "subnormal_scales": "the smallest scales",
    "largest_scales": "the largest scales",
    "scale_spread": "the largest and the smallest scales in one row",
}

_ROWS_OF_A_RANGE = 16
_USUAL_WEIGHT = 0.05  # the largest of its block
_HALF_SPREAD = 2.0**25  # the reference squares a row in float32
_LARGEST_UNDER_A_GLOBAL_SCALE = 200.0  # the smallest weight is then still a normal float16


@dataclass(frozen=True)
class Span:
    """What a kernel's own types can hold, with room for a sum. A format's subnormal scales are drawn whatever it is."""

    least_scale: float
    largest_weight: float


FLOAT16_SPAN = Span(2.0**-13, _LARGEST_UNDER_A_GLOBAL_SCALE)
USUAL_SPAN = Span(2.0**-13, 2 * _USUAL_WEIGHT)


def ranges_of(weight: Weight) -> list[str]:
    if (legal := weight.legal_values) is None:
        return []
    has_blocks = _scales(weight).shape[1] > 1
    # E8M0 has no zero. Its least scale stands for one, and shows only beside others.
    holds = {"negative_scales": legal.has_negative_scales, "scale_spread": has_blocks}
    holds["zero_scales"] = has_blocks or legal.scale_dtype != torch.float8_e8m0fnu
    return [name for name in RANGES if (name in legal.codes if name.endswith("_codes") else holds.get(name, True))]


def shared_ranges(weights: Sequence[Weight]) -> list[str]:
    return [name for name in RANGES if all(name in ranges_of(weight) for weight in weights)]


def ranges_together(names: Sequence[str], weights: Sequence[Weight]) -> list[Sequence[str]]:
    """In as few layers as will hold them. Rows that share a scale take one range."""
    room = min(blocks_along(weight.shape[0], weight.scheme.block[0]) for weight in weights)
    return [names[first : first + room] for first in range(0, len(names), room)]


def in_ranges(weight: Weight, names: Sequence[str], span: Span, seed: int = 0) -> Weight:
    """Its first rows, which take the ranges in turn. `Weight.repeated` gives them the whole layer's size again."""
    legal, block_rows = weight.legal_values, weight.scheme.block[0]
    assert legal
    rows = min(weight.shape[0], len(names) * max(block_rows, _ROWS_OF_A_RANGE))
    sample, generator = weight.take_rows([range(rows)]), _generator(names, seed)
    turn_of_scale = torch.arange(len(_scales(sample))) % len(names)
    turn_of_row = turn_of_scale[torch.arange(rows) // (rows if block_rows == WHOLE else block_rows)]
    global_scale = _global_scale(legal, names, span) if weight.scheme.global_scale_bits else 1.0

    tensors: dict[str, Any] = {name: getattr(sample, name).contiguous().clone() for name in sample.tiles()}
    codes, scales = tensors["codes"].view(torch.uint8), torch.empty(tensors["scales"].shape, dtype=torch.float64)
    for turn, name in enumerate(names):
        own = turn_of_scale == turn
        scales[own] = _draw_scales(name, scales[own].shape, legal, span, global_scale, generator)
        if choices := legal.codes.get(name):
            picks = torch.randint(len(choices), codes[turn_of_row == turn].shape, generator=generator)
            codes[turn_of_row == turn] = torch.tensor(choices, dtype=torch.uint8)[picks]
        if choices and weight.scheme.zero_bits:
            tensors["zeros"][own] = torch.randint(16, scales[own].shape, generator=generator, dtype=torch.uint8)
    stored, held_in = scales.float().to(legal.scale_dtype), tensors["scales"].dtype
    tensors["scales"] = stored.to(held_in) if held_in.is_floating_point else stored.view(held_in)
    if weight.scheme.global_scale_bits:
        tensors["global_scale"] = torch.tensor(global_scale)
    return replace(sample, **tensors)


def loud_columns(weight: Weight) -> Tensor:
    """bool [K]: those under the largest scale of a row with the widest spread"""
    group_index = getattr(weight, "group_index", None)
    return torch.arange(weight.shape[1]) < weight.scheme.block[1] if group_index is None else group_index == 0


def _draw_scales(
    name: str, shape: torch.Size, legal: LegalValues, span: Span, global_scale: float, generator: torch.Generator
) -> Tensor:
    share = 0.5 + torch.rand(shape, generator=generator, dtype=torch.float64) / 2
    share[0, 0] = 1
    every_other = (torch.arange(shape[0])[:, None] + torch.arange(shape[1])) % 2
    largest_code = torch.finfo(torch.float8_e4m3fn).tiny if name == "subnormal_codes" else legal.largest_code
    usual = share * _USUAL_WEIGHT / (largest_code * global_scale)
    largest = min(legal.largest_scale, span.largest_weight / (legal.largest_code * global_scale))
    if (info := torch.finfo(legal.scale_dtype)).tiny * info.eps == legal.least_scale:  # the format's own subnormals
        smallest = legal.least_scale * torch.randint(1, round(1 / info.eps), shape, generator=generator).double()
        smallest[0, 0] = legal.least_scale
    else:
        smallest = max(legal.least_scale, span.least_scale) / share
    if name == "scale_spread":
        loud = share[:, :1] * min(largest, _HALF_SPREAD)
        return torch.cat([loud, smallest[:, 1:].clamp(min=1 / _HALF_SPREAD)], dim=1)
    return {
        "negative_scales": usual * (2 * every_other - 1),
        "zero_scales": usual * every_other,
        "subnormal_scales": smallest,
        "largest_scales": share * largest,
    }.get(name, usual)


def _global_scale(legal: LegalValues, names: Sequence[str], span: Span) -> float:
    if list(names) == ["subnormal_scales"]:  # so that they make weights of the usual size
        return _USUAL_WEIGHT / (legal.largest_code * torch.finfo(legal.scale_dtype).tiny)
    return min(span.largest_weight, _LARGEST_UNDER_A_GLOBAL_SCALE) / (legal.largest_code * legal.largest_scale)


def _scales(weight: Weight) -> Tensor:
    return vars(weight)["scales"]


def _generator(names: Sequence[str], seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{' '.join(names)} {seed}".encode()))
