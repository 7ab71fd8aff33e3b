"""A layer's tensors, laid out for decoding.cuh and prologue.cu. None takes more bytes than it must, bar int4's zeros.

Lane (g, t) has eight 32-bit words of a tile. Word w holds k = 32 t + 4 w + (0, 1, 2, 3) of rows g and g + 8:

    register   0        1        2        3
    row        g        g + 8    g        g + 8
    low half   k + 0    k + 0    k + 2    k + 2
    high half  k + 1    k + 1    k + 3    k + 3
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantbench.errors import Unsupported
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear
from quantbench.formats.mxfp4 import Mxfp4Weight
from quantbench.formats.nvfp4 import Nvfp4Weight
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import GROUP_SIZES
from quantbench.formats.weight import Weight
from quantbench.kernels.merging import dividing_group, refuse_act_order, require_like_parts

TILE_ROWS, TILE_K = 16, 128
ROTATION_ROUNDS = 8

# For each of a word's four registers: the bit of a half-word that holds bit 0, 1, 2 and 3 of its code.
_INT4_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
_FP4_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))


class TileFormat(NamedTuple):
    base: str  # int4, mxfp4 or nvfp4
    group: int  # so many k share a scale

    @classmethod
    def of(cls, layer: Linear) -> "TileFormat":
        require_like_parts(layer)
        refuse_act_order(layer)
        scheme = layer.parts[0].scheme
        return cls(scheme.base, dividing_group(layer, GROUP_SIZES) if scheme.base == "int4" else scheme.block[1])

    @property
    def tile_bytes(self) -> int:
        return TILE_ROWS * (TILE_K // 2 + TILE_K // self.group * (4 if self.base == "int4" else 1))


@dataclass(frozen=True)
class PackedWeight:
    format: TileFormat
    codes: Tensor  # int32 [N/16, K/128, word // 4, g, t, word % 4]
    scales: Tensor  # [N/16, K/128, g, groups of a tile, row // 8]
    row_scales: Tensor  # float32 [N]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.row_scales


def pack_weight(layer: Linear, row_order: Tensor | None = None) -> PackedWeight:
    """N must be whole tiles. K is filled up to whole tiles, with weights of zero."""
    tile_format = TileFormat.of(layer)
    parts = [_by_row(part.weight, tile_format.group) for part in layer.parts]
    codes, scales, row_scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    if row_order is not None:
        codes, scales, row_scales = codes[row_order], scales[row_order], row_scales[row_order]
    if missing := -layer.in_features % TILE_K:
        codes, scales = pad(codes, (0, missing // 2)), pad(scales, (0, missing // tile_format.group))

    # [row tile, row // 8, g, k tile, ...]
    tiles = len(codes) // TILE_ROWS, 2, 8, 2 * codes.shape[1] // TILE_K
    fours = codes.view(torch.int16).view(*tiles, 4, 2, 4)
    upper, lower = (
        table.to(codes.device).index_select(0, fours[:, half].int().flatten() & 0xFFFF)
        for half, table in enumerate(_word_tables(tile_format.base == "int4"))
    )
    words = upper.bitwise_or_(lower).view(fours[:, 0].shape).permute(0, 2, 4, 1, 3, 5)
    by_lane = scales.view(*tiles, -1).permute(0, 3, 2, 4, 1)
    return PackedWeight(tile_format, words.contiguous(), by_lane.contiguous(), row_scales)


def _by_row(weight: Weight, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [N, K/2], scales [N, K / group] as the kernel reads them, and a float32 factor [N]."""
    n, k = weight.shape
    if isinstance(weight, Int4Weight):
        pairs = torch.stack([weight.scales, -128 - weight.zeros.float()], dim=-1).bfloat16().view(torch.int32)
        repeated = pairs[..., 0].repeat_interleave(weight.group_size // group, dim=1)[:, : k // group]
        return weight.codes, repeated, weight.scales.new_ones(n)
    if isinstance(weight, Mxfp4Weight):
        # Relative to the row's largest, times 2^126, so that no scale overflows bfloat16.
        largest = weight.scales.amax(1, keepdim=True).int()
        exponents = (weight.scales - largest + 253).clamp(min=0).to(torch.uint8)
        return weight.codes, exponents, torch.exp2(largest[:, 0] - 127.0)
    assert isinstance(weight, Nvfp4Weight)
    # Times 2^119, every E4M3 number but zero is a bfloat16 that differs from 0x7000 in eight bits only.
    scales = weight.scales.float()
    lifted = ((scales.clamp(min=2.0**-22) * 2.0**119).bfloat16().view(torch.int16) >> 4).to(torch.uint8)
    codes = (weight.codes.unflatten(1, (-1, group // 2)) * (scales != 0)[..., None]).flatten(1)
    return codes, lifted, (weight.global_scale * 2.0**7).expand(n)


@cache
def _word_tables(is_int4: bool) -> Tensor:
    """int32 [row // 8, 65536]: the bits that four stored codes of that row set in a word"""
    fours, tables = torch.arange(2**16), torch.zeros(2, 2**16, dtype=torch.int64)
    for register, places in enumerate(_INT4_BITS if is_int4 else _FP4_BITS):
        for half in range(2):
            code = fours >> 4 * (register // 2 * 2 + half)
            for bit, place in enumerate(places):
                tables[register % 2] |= (code >> bit & 1) << (16 * half + place)
    return tables.to(torch.int32)


def pack_rotation(rotation: Rotation) -> tuple[Tensor, Tensor]:
    """uint8 [groups, rounds // 2, lane, round % 2, pair, (i, j, float16 angle)], and float32 [K]"""
    if rotation.group_size != TILE_K or rotation.rounds > ROTATION_ROUNDS:
        raise Unsupported(f"needs rotations in groups of {TILE_K}, and of at most {ROTATION_ROUNDS} rounds")
    if not torch.equal(rotation.theta.half().double(), rotation.theta.double()):
        raise Unsupported("needs angles that float16 holds exactly")
    if missing := ROTATION_ROUNDS - rotation.rounds:  # a turn by no angle changes nothing
        pairs = torch.cat([rotation.pairs, rotation.pairs[:1].expand(missing, -1)])
        rotation = replace(rotation, pairs=pairs, theta=pad(rotation.theta, (0, 0, 0, missing)))
    shape = ROTATION_ROUNDS // 2, 2, -1, 32, 2, 2
    pairs, angles = rotation.pairs.to(torch.uint8), rotation.theta.half().contiguous().view(torch.uint8)
    turns = torch.cat([pairs.reshape(shape), angles.view(shape)], dim=-1).permute(2, 0, 3, 1, 4, 5)
    return turns.contiguous(), rotation.channel_scales.float().flatten()
