"""Rearranging a part's bytes into the panels of core/formats.h. Nothing is widened."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from quantbench.errors import InputError, Unsupported
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.linear import Linear
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import WHOLE
from quantbench.kernels.merging import narrowest_scale_dtype, refuse_act_order, require_like_parts
from quantbench.kernels.native.library import SCALE_TYPES, STRETCH, FormatCode, PanelLayout, panel_rows

_FP8_BLOCK = 32  # without block scales, only how far K is padded


@dataclass(frozen=True)
class PackedPart:
    panels: Tensor  # uint8 [panels, blocks, block bytes]
    scale: float = 1.0
    row_scales: Tensor | None = None  # float32 [panels * panel rows], in place of `scale`


def pack(layer: Linear) -> tuple[PanelLayout, list[PackedPart]]:
    scheme = layer.parts[0].scheme
    require_like_parts(layer)
    if scheme.base != "fp8" and layer.in_features % (scheme.block[1] or 1):
        raise Unsupported("needs K to be a multiple of the group size")
    packer = {"int4": _int4, "mxfp4": _fp4, "nvfp4": _fp4, "fp8": _fp8}[scheme.base]
    return packer(layer, [part.weight for part in layer.parts])


def _int4(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    refuse_act_order(layer)
    group, has_zeros = weights[0].group_size, bool(weights[0].scheme.zero_bits)
    if group not in (32, 64, 128):
        raise Unsupported("takes groups of 32, 64 or 128")
    dtype = narrowest_scale_dtype(layer)
    parts = []
    for weight in weights:
        zeros = [pack_nibbles(_by_panel(weight.zeros))] if has_zeros else []
        parts.append(PackedPart(_join(_nibbles(weight.codes, group), _by_panel(weight.scales.to(dtype)), *zeros)))
    return PanelLayout(FormatCode.int4, group, SCALE_TYPES[dtype], has_zeros), parts


def _fp4(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    scheme, parts = weights[0].scheme, []
    for weight in weights:
        panels = _join(_nibbles(weight.codes, scheme.block[1]), _by_panel(weight.scales.view(torch.uint8)))
        parts.append(PackedPart(panels, float(weight.global_scale) if scheme.base == "nvfp4" else 1.0))
    return PanelLayout(FormatCode[scheme.base], scheme.block[1]), parts


def _fp8(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    rows, columns = weights[0].scheme.block
    if columns != WHOLE and (columns != STRETCH or rows == WHOLE or rows % panel_rows()):
        raise Unsupported(f"takes blocks of {STRETCH} columns by a multiple of {panel_rows()} rows")
    block, parts = columns or _FP8_BLOCK, []
    for weight in weights:
        padded = pad(weight.codes.view(torch.uint8), (0, -layer.in_features % block))
        codes = _by_panel(padded).unflatten(1, (-1, block))  # [panels, blocks, block, panel rows]
        if columns != WHOLE:
            scales = weight.scales.repeat_interleave(rows // panel_rows(), dim=0)[: len(codes), :, None]
            parts.append(PackedPart(_join(codes, scales)))
        elif rows == WHOLE:
            parts.append(PackedPart(_join(codes), float(weight.scales)))
        else:
            by_row = weight.scales.repeat_interleave(rows, dim=0)[: weight.shape[0]]
            parts.append(PackedPart(_join(codes), row_scales=_by_panel(by_row).flatten()))
    return PanelLayout(FormatCode.fp8, block), parts


def _by_panel(tensor: Tensor) -> Tensor:
    """[N, C] -> a view [panels, C, panel rows], with zeros past N"""
    padded = pad(tensor, (0, 0, 0, -len(tensor) % panel_rows())) if len(tensor) % panel_rows() else tensor
    return padded.unflatten(0, (-1, panel_rows())).mT


def _nibbles(codes: Tensor, block: int) -> Tensor:
    """uint8 [N, K/2] -> int32 [panels, blocks, block / 8, panel rows]"""
    return _by_panel(codes.contiguous().view(torch.int32)).unflatten(1, (-1, block // 8))


def _join(*pieces: Tensor) -> Tensor:
    """[panels, blocks, ...] each -> uint8 [panels, blocks, the bytes of all]"""
    if any(piece.shape[:2] != pieces[0].shape[:2] for piece in pieces):
        raise InputError("a weight's scales do not match its codes: load it through open_checkpoint")
    sizes = [piece[0, 0].nbytes for piece in pieces]
    # numpy asks Linux for huge pages, which torch does not.
    joined = torch.from_numpy(np.empty((*pieces[0].shape[:2], sum(sizes)), dtype=np.uint8))
    for piece, place in zip(pieces, joined.split(sizes, dim=2), strict=True):
        place.view(piece.dtype).view(piece.shape).copy_(piece)
    return joined


def pack_rotation(rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """channel scales [K], cos and sin [stretches, rounds, 64, 2], pairs uint8 [stretches, rounds, 128]"""
    size, channels = rotation.group_size, rotation.pairs.shape[1]
    if STRETCH % size:
        raise Unsupported(f"takes rotation groups that divide {STRETCH}")
    if not rotation.pairs_are_permutations():  # the core indexes with them
        raise InputError("a rotation's pairs are no permutation of their group: load it through open_checkpoint")

    def by_stretch(tensor: Tensor, length: int) -> Tensor:
        return pad(tensor, (0, -tensor.shape[1] % length)).unflatten(1, (-1, length)).transpose(0, 1)

    pairs = by_stretch(rotation.pairs + torch.arange(channels) % STRETCH // size * size, STRETCH)
    theta = by_stretch(rotation.theta.double(), STRETCH // 2)
    turns = torch.stack([theta.cos(), theta.sin()], dim=-1).float().contiguous()
    return rotation.channel_scales.float().flatten(), turns, pairs.to(torch.uint8).contiguous()
