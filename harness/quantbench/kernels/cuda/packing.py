"""A layer's weights in the tiles of tile.cuh, 16 rows by 128 k.

Place (g, t) of a tile has rows g and g + 8, and the 32 k from 32 t on. To be decoded, 4-bit codes fill eight words of
it. Word w holds k = 32 t + 4 w + (0, 1, 2, 3):

    register   0        1        2        3
    row        g        g + 8    g        g + 8
    low half   k + 0    k + 0    k + 2    k + 2
    high half  k + 1    k + 1    k + 3    k + 3

Other codes stay in the words that they were stored in, and the two rows' words take turns.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantbench.errors import Unsupported
from quantbench.formats.eight_bit import EightBitWeight
from quantbench.formats.elements import decode_e4m3
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear
from quantbench.formats.mxfp4 import Mxfp4Weight
from quantbench.formats.nvfp4 import Nvfp4Weight
from quantbench.formats.schemes import GROUP_SIZES, WHOLE
from quantbench.formats.weight import Weight
from quantbench.kernels.cuda.tiling import MOST_TOKENS
from quantbench.kernels.merging import dividing_group, refuse_act_order, require_like_parts

TILE_ROWS, TILE_K = 16, 128

# What the tensor cores are given: weights decoded to x's type, or the codes of both sides.
MmaOperands = Literal["bfloat16", "float16", "codes"]

# For each of a word's four registers: the bit of a half-word that holds bit 0, 1, 2 and 3 of its code.
_INT4_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
_FP4_BITS = {
    "bfloat16": ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)),
    "float16": ((9, 10, 11, 15), (6, 7, 8, 12), (3, 4, 5, 14), (0, 1, 2, 13)),
}


class TileFormat(NamedTuple):
    base: str  # the format without its rotation
    group: int  # so many k share a scale, or WHOLE
    operands: MmaOperands = "bfloat16"

    @classmethod
    def of(cls, layer: Linear, operands: MmaOperands = "bfloat16") -> "TileFormat":
        require_like_parts(layer)
        refuse_act_order(layer)
        scheme = layer.parts[0].scheme
        if scheme.code_bits == 8 and scheme.block[1] not in (WHOLE, TILE_K):
            raise Unsupported(f"takes one scale per tensor or channel, or blocks of {TILE_K} along K")
        group = dividing_group(layer, GROUP_SIZES) if scheme.base == "int4" else scheme.block[1]
        return cls(scheme.base, group, operands)

    @property
    def is_fp4(self) -> bool:
        return self.base in ("mxfp4", "nvfp4")

    @property
    def tile_bytes(self) -> int:
        code_bytes = TILE_K if self.base in ("fp8", "int8") else TILE_K // 2
        scales = TILE_K // self.group if self.group else 0
        return TILE_ROWS * (code_bytes + scales * (1 if self.is_fp4 else 4))

    @property
    def most_tokens(self) -> int:
        """In one block. On sm70, sums that wait for their scales leave no registers for more than half."""
        scales_sums = self.operands == "float16" and self.group and self.base != "nvfp4"
        return MOST_TOKENS // 2 if scales_sums else MOST_TOKENS

    @property
    def token_bytes(self) -> int:
        """Of one token's 128 k in shared memory: TOKEN_BYTES of the kernel."""
        return {"bfloat16": 256, "float16": 272, "codes": 80 if self.is_fp4 else 128}[self.operands]


@dataclass(frozen=True)
class PackedWeight:
    format: TileFormat
    codes: Tensor  # int32 [N/16, K/128, word // 4, lane, word % 4]
    scales: Tensor  # [N/16, K/128, g, runs of k, row // 8, the run's groups]
    row_scales: Tensor  # float32 [N]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.row_scales


def pack_weight(layer: Linear, row_order: Tensor | None = None, operands: MmaOperands = "bfloat16") -> PackedWeight:
    """N must be whole tiles. A 4-bit layer's K is filled up to whole tiles, with weights of zero."""
    tile_format = TileFormat.of(layer, operands)
    parts = [_by_row(part.weight, tile_format) for part in layer.parts]
    codes, scales, row_scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    if row_order is not None:
        codes, scales, row_scales = codes[row_order], scales[row_order], row_scales[row_order]
    if missing := -layer.in_features % TILE_K:
        codes, scales = pad(codes, (0, missing // 2)), pad(scales, (0, missing // tile_format.group))

    tiles = len(codes) // TILE_ROWS, 2, 8, (layer.in_features + missing) // TILE_K  # row tile, row // 8, g, k tile
    words = _words(codes, tiles, tile_format)
    if operands == "float16":  # sm70's lanes go [g // 4, t, g % 4]
        words = words.unflatten(3, (2, 4)).transpose(4, 5)
    if not tile_format.group:  # the kernel reads none
        return PackedWeight(tile_format, words.contiguous(), row_scales, row_scales)
    run = 64 // tile_format.group if operands == "codes" and tile_format.is_fp4 else 1  # the scales of one mma
    by_lane = scales.view(*tiles, -1, run).permute(0, 3, 2, 4, 1, 5)
    return PackedWeight(tile_format, words.contiguous(), by_lane.contiguous(), row_scales)


def _words(codes: Tensor, tiles: tuple[int, ...], tile_format: TileFormat) -> Tensor:
    """uint8 [N, bytes of a row] -> int32 [N/16, K/128, word // 4, g, t, ...]"""
    if tile_format.base in ("fp8", "int8"):
        return codes.view(torch.int32).view(*tiles, 4, 4, 2).permute(0, 3, 5, 2, 4, 6, 1)
    if tile_format.operands == "codes":  # blocks of scales fix the order of k: t has the 8 from 8 t on, of each 32
        return codes.view(torch.int32).view(*tiles, 2, 2, 4).permute(0, 3, 4, 2, 6, 5, 1)
    fours = codes.view(torch.int16).view(*tiles, 4, 2, 4)
    tables = _word_tables(_FP4_BITS[tile_format.operands] if tile_format.is_fp4 else _INT4_BITS)
    upper, lower = (
        table.to(codes.device).index_select(0, fours[:, half].int().flatten() & 0xFFFF)
        for half, table in enumerate(tables)
    )
    return upper.bitwise_or_(lower).view(fours[:, 0].shape).permute(0, 2, 4, 1, 3, 5)


def _by_row(weight: Weight, tile_format: TileFormat) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes [N, bytes of a row], scales [N, K / group] as the kernel reads them, and a float32 factor [N]."""
    if isinstance(weight, Int4Weight):
        return _int4_by_row(weight, tile_format)
    if isinstance(weight, Mxfp4Weight):
        return _mxfp4_by_row(weight, tile_format.operands)
    if isinstance(weight, Nvfp4Weight):
        return _nvfp4_by_row(weight, tile_format.operands)
    assert isinstance(weight, EightBitWeight)
    scales = weight.scales.repeat_interleave(weight.block[0], dim=0)[: weight.shape[0]]
    factors = torch.ones_like(scales[:, 0]) if tile_format.group else scales[:, 0]
    is_decoded_small = (tile_format.base, tile_format.operands) == ("fp8", "float16")
    return weight.codes.view(torch.uint8), scales, factors * 2.0**8 if is_decoded_small else factors


def _int4_by_row(weight: Int4Weight, tile_format: TileFormat) -> tuple[Tensor, Tensor, Tensor]:
    (n, k), group = weight.shape, tile_format.group
    if tile_format.operands == "float16":  # the zero point changes the scale by less than 2^-19
        words = weight.scales.contiguous().view(torch.int32) & ~15 | weight.zeros
    else:
        words = torch.stack([weight.scales, -128 - weight.zeros.float()], dim=-1).bfloat16().view(torch.int32)[..., 0]
    repeated = words.repeat_interleave(weight.group_size // group, dim=1)[:, : k // group]
    return weight.codes, repeated, weight.scales.new_ones(n)


def _mxfp4_by_row(weight: Mxfp4Weight, operands: MmaOperands) -> tuple[Tensor, Tensor, Tensor]:
    if operands != "bfloat16":
        factor = 2.0**14 if operands == "float16" else 1.0
        return weight.codes, weight.scales, weight.scales.new_full(weight.shape[:1], factor, dtype=torch.float32)
    # Relative to the row's largest, times 2^126, so that no scale overflows bfloat16.
    largest = weight.scales.amax(1, keepdim=True).int()
    exponents = (weight.scales - largest + 253).clamp(min=0).to(torch.uint8)
    return weight.codes, exponents, torch.exp2(largest[:, 0] - 127.0)


def _nvfp4_by_row(weight: Nvfp4Weight, operands: MmaOperands) -> tuple[Tensor, Tensor, Tensor]:
    # No form here has room for a scale's sign, so the codes take it. Those under a scale of zero become zero.
    stored, factors = weight.scales.view(torch.uint8), weight.global_scale.expand(weight.shape[0])
    magnitudes, blocks = stored & 0x7F, weight.codes.contiguous().view(torch.int64)
    signs = (stored >> 7).long() * (0x8888888888888888 - 2**64)
    codes = ((blocks ^ signs) * (magnitudes != 0)).view(torch.uint8)
    if operands == "codes":
        return codes, magnitudes, factors
    scales = decode_e4m3(magnitudes)
    if operands == "float16":  # times 2^7, every E4M3 number is a float16 with only bits 14..7 set
        lifted = (scales * 2.0**7).half().view(torch.int16) >> 7
    else:  # times 2^119, every one but zero is a bfloat16 that differs from 0x7000 in eight bits only
        lifted = (scales.clamp(min=2.0**-22) * 2.0**119).bfloat16().view(torch.int16) >> 4
    return codes, lifted.to(torch.uint8), factors * 2.0**7


@cache
def _word_tables(bits: tuple[tuple[int, ...], ...]) -> Tensor:
    """int32 [row // 8, 65536]: the bits that four stored codes of that row set in a word"""
    fours, tables = torch.arange(2**16), torch.zeros(2, 2**16, dtype=torch.int64)
    for register, places in enumerate(bits):
        for half in range(2):
            code = fours >> 4 * (register // 2 * 2 + half)
            for bit, place in enumerate(places):
                tables[register % 2] |= (code >> bit & 1) << (16 * half + place)
    return tables.to(torch.int32)
