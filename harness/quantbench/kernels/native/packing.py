"""Rearranging a part's bytes into the panels of core/layout.h. Nothing is widened."""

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
from quantbench.formats.schemes import Q8_0, WHOLE, rounded_up
from quantbench.kernels.merging import narrowest_scale_dtype, refuse_act_order, require_like_parts
from quantbench.kernels.native.library import (
    NO_SCALES,
    PANEL_SCALE,
    SCALE_TYPES,
    STRETCH,
    FormatCode,
    PanelLayout,
    fp8_word,
    panel_rows,
)

CACHE_LINE = 64
_BF16_BLOCK = 64  # only how far K is padded
_NARROW_SPREAD, _TOO_WIDE = 14, 255  # see NarrowMxfp4 in core/integers.h


@dataclass(frozen=True)
class PackedPart:
    panels: Tensor  # uint8 [panels, blocks, block bytes]
    scale: float = 1.0
    row_scales: Tensor | None = None  # float32 [panels * panel rows], in place of `scale`
    least_exponents: Tensor | None = None  # uint8 [panels], for MXFP4


def pack(layer: Linear) -> tuple[PanelLayout, list[PackedPart]]:
    scheme = layer.parts[0].scheme
    require_like_parts(layer)
    if scheme.code_bits < 8 and layer.in_features % (scheme.block[1] or 1):
        raise Unsupported("needs K to be a multiple of the group size")
    packers = {"int4": _int4, "mxfp4": _mxfp4, "nvfp4": _nvfp4, "fp8": _eight_bit, "int8": _eight_bit, "dense": _bf16}
    return packers[scheme.base](layer, [part.weight for part in layer.parts])


def _int4(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    refuse_act_order(layer)
    group, has_zeros = weights[0].group_size, bool(weights[0].scheme.zero_bits)
    if group not in (32, 64, 128):
        raise Unsupported("takes groups of 32, 64 or 128")
    dtype = narrowest_scale_dtype(layer)
    parts = []
    for weight in weights:
        zeros = [pack_nibbles(_by_panel(weight.zeros))] if has_zeros else []
        parts.append(PackedPart(_join(_words(weight.codes, group // 2), _by_panel(weight.scales.to(dtype)), *zeros)))
    return PanelLayout(FormatCode.int4, group, SCALE_TYPES[dtype], has_zeros), parts


def _mxfp4(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    block, parts = weights[0].scheme.block[1], []
    for weight in weights:
        # Rows past N repeat the last, so that they widen no panel's range.
        rows = torch.arange(rounded_up(len(weight.scales), panel_rows())).clamp(max=len(weight.scales) - 1)
        exponents = weight.scales.view(torch.uint8)[rows]
        least, most = exponents.view(len(rows) // panel_rows(), -1).aminmax(dim=1)
        panels = _join(_words(weight.codes, block // 2), _by_panel(exponents))
        parts.append(PackedPart(panels, least_exponents=least.masked_fill(most - least > _NARROW_SPREAD, _TOO_WIDE)))
    return PanelLayout(FormatCode.mxfp4, block), parts


def _nvfp4(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    block, parts = weights[0].scheme.block[1], []
    for weight in weights:
        panels = _join(_words(weight.codes, block // 2), _by_panel(weight.scales.view(torch.uint8)))
        parts.append(PackedPart(panels, float(weight.global_scale)))
    return PanelLayout(FormatCode.nvfp4, block), parts


def _eight_bit(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    scheme = weights[0].scheme
    rows, columns = scheme.block
    if scheme.base == "int8" and scheme.block == Q8_0.block:
        dtype = narrowest_scale_dtype(layer)
        parts = [PackedPart(_join(_words(own.codes, columns), _by_panel(own.scales.to(dtype)))) for own in weights]
        return PanelLayout(FormatCode.int8, columns, SCALE_TYPES[dtype]), parts
    if columns != WHOLE and (columns != STRETCH or rows == WHOLE or rows % panel_rows()):
        raise Unsupported(f"takes blocks of {STRETCH} columns by a multiple of {panel_rows()} rows")
    parts = []
    for weight in weights:
        codes = _words(weight.codes, STRETCH, fp8_word() if scheme.base == "fp8" else torch.int32)
        if columns != WHOLE:
            scales = weight.scales.repeat_interleave(rows // panel_rows(), dim=0)[: len(codes), :, None]
            parts.append(PackedPart(_join(codes, scales)))
        elif rows == WHOLE:
            parts.append(PackedPart(_join(codes), float(weight.scales)))
        else:
            by_row = weight.scales.repeat_interleave(rows, dim=0)[: weight.shape[0]]
            parts.append(PackedPart(_join(codes), row_scales=_by_panel(by_row).flatten()))
    return PanelLayout(FormatCode[scheme.base], STRETCH, NO_SCALES if columns == WHOLE else PANEL_SCALE), parts


def _bf16(layer: Linear, weights: list[Any]) -> tuple[PanelLayout, list[PackedPart]]:
    if any(weight.values.dtype != torch.bfloat16 for weight in weights):
        raise Unsupported("takes bfloat16 weights")
    parts = [PackedPart(_join(_words(weight.values, 2 * _BF16_BLOCK))) for weight in weights]
    return PanelLayout(FormatCode.dense, _BF16_BLOCK, NO_SCALES), parts


def _by_panel(tensor: Tensor) -> Tensor:
    """[N, C] -> a view [panels, C, panel rows], with zeros past N"""
    padded = pad(tensor, (0, 0, 0, -len(tensor) % panel_rows())) if len(tensor) % panel_rows() else tensor
    return padded.unflatten(0, (-1, panel_rows())).mT


def _words(codes: Tensor, block_bytes: int, word: torch.dtype = torch.int32) -> Tensor:
    """[N, C] -> [panels, blocks, a row's words in a block, panel rows], with zeros past C"""
    rows = codes.contiguous().view(torch.uint8)
    if missing := -rows.shape[1] % block_bytes:
        rows = pad(rows, (0, missing))
    return _by_panel(rows.view(word)).unflatten(1, (-1, block_bytes // word.itemsize))


def aligned_bytes(size: int) -> Tensor:
    """From the start of a cache line. numpy asks Linux for huge pages, which torch does not."""
    room = torch.from_numpy(np.empty(size + CACHE_LINE, dtype=np.uint8))
    return room[-room.data_ptr() % CACHE_LINE :][:size]


def _join(*pieces: Tensor) -> Tensor:
    """[panels, blocks, ...] each -> uint8 [panels, blocks, the bytes of all]"""
    if any(piece.shape[:2] != pieces[0].shape[:2] for piece in pieces):
        raise InputError("a weight's scales do not match its codes: load it through open_checkpoint")
    sizes = [piece[0, 0].nbytes for piece in pieces]
    panels, blocks = pieces[0].shape[:2]
    joined = aligned_bytes(panels * blocks * sum(sizes)).view(panels, blocks, -1)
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
