"""Joining a merged layer's parts, for kernels that multiply them in one call."""

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import WHOLE


def stacked(layer: Linear, tensor: str) -> Tensor:
    """One tensor of every part's weight, joined along N."""
    tensors = [getattr(part.weight, tensor) for part in layer.parts]
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def scales_by_row(layer: Linear) -> Tensor:
    """float32 [N, column blocks]: an 8-bit layer's scales, repeated for each row under them"""
    expanded = []
    for part in layer.parts:
        rows = part.weight.shape[0]
        scales: Tensor = vars(part.weight)["scales"]
        expanded.append(scales.repeat_interleave(part.scheme.block[0] or rows, dim=0)[:rows])
    return torch.cat(expanded)


def channel_scales(layer: Linear) -> Tensor:
    """float32 [N]"""
    if layer.parts[0].scheme.block[1] != WHOLE:
        raise Unsupported("takes one scale per tensor or channel, not per block")
    return scales_by_row(layer)[:, 0]


def int4_groups(layer: Linear, size: int) -> tuple[Tensor, Tensor]:
    """Scales and zero points [N, K / size], repeated where the stored group is longer than `size`."""
    repeats = (layer.parts[0].scheme.block[1] or layer.in_features) // size
    scales, zeros = (stacked(layer, name).repeat_interleave(repeats, dim=1) for name in ("scales", "zeros"))
    return scales[:, : layer.in_features // size], zeros[:, : layer.in_features // size]


def dividing_group(layer: Linear, sizes: tuple[int, ...]) -> int:
    """The first of `sizes` that divides both K and the stored group."""
    group = layer.parts[0].scheme.block[1] or layer.in_features
    for size in sizes:
        if group % size == 0 and layer.in_features % size == 0:
            return size
    raise Unsupported(f"needs K and the group size to be multiples of {sizes[-1]}")


def refuse_act_order(layer: Linear) -> None:
    if layer.parts[0].scheme.act_order:
        raise Unsupported("does not take act-order groups")
