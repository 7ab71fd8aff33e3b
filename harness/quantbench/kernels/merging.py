"""Joining a merged layer's parts into the operands that kernels take, and refusing those that cannot be joined."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.linear import Linear
from quantbench.formats.nvfp4 import choose_global_scale
from quantbench.formats.schemes import WHOLE


def stacked(layer: Linear, tensor: str) -> Tensor:
    """One tensor of every part's weight, joined along N."""
    require_like_parts(layer)
    tensors = [getattr(part.weight, tensor) for part in layer.parts]
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def by_row(layer: Linear, scalar: str) -> Tensor:
    """[N]: a number that each part's weight has one of, such as "global_scale", for each of its rows"""
    return torch.cat([getattr(part.weight, scalar).reshape(1).expand(part.weight.shape[0]) for part in layer.parts])


def shared_scale(layer: Linear, scalar: str) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """For a product that takes one scale for all of W: that scale, float32 [1], and what mends its output in place.

    Where the parts agree, as those of an engine's checkpoint do, there is nothing to mend. Otherwise it costs a launch.
    """
    scales = by_row(layer, scalar)
    largest = scales.amax(0, keepdim=True)
    if len(layer.parts) == 1 or bool((scales == largest).all()):
        return largest, lambda y: y
    shares = scales / largest
    return largest, lambda y: y.mul_(shares)


def scales_by_row(layer: Linear) -> Tensor:
    """float32 [N, column blocks]: an 8-bit layer's scales, repeated for each row under them"""
    require_like_parts(layer)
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


def block_scales(layer: Linear) -> Tensor:
    """float32 [N / 128, K / 128]"""
    shapes = [part.weight.shape for part in layer.parts]
    if layer.parts[0].scheme.block != (128, 128) or any(length % 128 for shape in shapes for length in shape):
        raise Unsupported("needs K, and the N of every part, to be whole blocks of 128")
    return stacked(layer, "scales")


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


def _act_order_permutation(layer: Linear) -> Tensor | None:
    """The order of columns that puts each group's together, as Marlin does for act-order weights."""
    scheme = layer.parts[0].scheme
    if not scheme.act_order:
        return None
    indices = [vars(part.weight)["group_index"] for part in layer.parts]
    groups, order = indices[0].sort(stable=True)
    in_order = torch.arange(len(groups), device=groups.device) // scheme.block[1]
    if not (groups == in_order).all() or not all(torch.equal(index, indices[0]) for index in indices):
        raise Unsupported("takes act-order only with whole groups, in one order for all parts")
    return order


def tinygemm_operands(layer: Linear) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """Codes [N, K], scales and offsets [groups, N, 2], the group size, and the order of x's columns."""
    group = dividing_group(layer, (256, 128, 64, 32))
    order = _act_order_permutation(layer)
    codes = unpack_nibbles(stacked(layer, "codes"))
    scales, zeros = int4_groups(layer, group)
    # torch computes (code - 8) * scale + offset.
    scales_and_offsets = torch.stack([scales, (8 - zeros.float()) * scales], dim=-1).transpose(0, 1)
    return codes if order is None else codes[:, order], scales_and_offsets.bfloat16().contiguous(), group, order


def narrowest_scale_dtype(layer: Linear) -> torch.dtype:
    """For int4: the type that the checkpoint stored its scales in, or one that holds them as well."""
    scales = stacked(layer, "scales")
    return next((t for t in (torch.float16, torch.bfloat16) if scales.equal(scales.to(t).float())), torch.float32)


def nvfp4_input_scales(layer: Linear) -> Callable[[Tensor], Tensor]:
    """x -> its global scales: [1] if all parts agree, else [parts]"""
    stored: list[Any] = [part.weight.input_scale for part in layer.parts]
    if all(scale is None for scale in stored):
        # An empty x has no largest element, and any other norm of it is zero.
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        return lambda x: choose_global_scale(norm(x, torch.inf if len(x) else 2)).view(1)
    if any(scale is None for scale in stored):
        raise Unsupported("needs an input scale in every part or in none")
    scales = torch.stack(stored)
    scales = scales[:1] if (scales == scales[0]).all() else scales
    return lambda x: scales


def nvfp4_factors(layer: Linear, weight_scale: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """x -> what it is multiplied by before it is quantized, and alpha, which undoes both global scales. Each is [1]."""
    input_scale = nvfp4_input_scale(layer)

    def factors(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = input_scale(x)
        return scale.reciprocal(), scale * weight_scale

    if layer.parts[0].weight.input_scale is None:
        return factors
    fixed = factors(weight_scale)  # a stored scale does not depend on x
    return lambda x: fixed


def nvfp4_input_scale(layer: Linear) -> Callable[[Tensor], Tensor]:
    """x -> its one global scale, [1]"""
    stored = (part.weight.input_scale for part in layer.parts)
    if len({None if scale is None else float(scale) for scale in stored}) > 1:
        raise Unsupported("needs one input scale for all parts")
    return nvfp4_input_scales(layer)


def require_like_parts(layer: Linear) -> None:
    if len({(part.scheme.block, part.scheme.zero_bits) for part in layer.parts}) > 1:
        raise Unsupported("needs the same block size and symmetry in every part")


def require_multiples(layer: Linear, k: int, n: int) -> None:
    for name, length, multiple in (("K", layer.in_features, k), ("N", layer.out_features, n)):
        if length % multiple:
            raise Unsupported(f"needs {name} to be a multiple of {multiple}")
