"""What happens to x before the product: ParoQuant's rotation and the quantizers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.triton_kernels.numbers import (
    decode_bf16,
    decode_e4m3,
    decode_e8m0,
    encode_bf16,
    encode_e2m1,
    encode_e4m3,
    encode_int8,
)

_CHUNK = 1024  # channels that a program takes at a time


@dataclass(frozen=True)
class Tokens:
    """x as the product reads it. A merged layer has an input for each part, if their x differ."""

    values: Tensor  # [inputs, M, K] floats or bytes, or [inputs, M, K/2] nibbles
    scales: Tensor | None = None  # [inputs, M], or [inputs, M, ceil(K / group)]
    group: int = 0
    factors: Tensor | None = None  # [inputs], NVFP4's global scales


class Rotations:
    """Every part's rounds as tables by channel: x[i] = cos[i] * x[i] + sin[i] * x[partner[i]]."""

    def __init__(self, layer: Linear) -> None:
        rotations = [part.rotation for part in layer.parts if part.rotation]
        self.group, self.rounds = rotations[0].group_size, rotations[0].rounds
        if _CHUNK % self.group or any((r.group_size, r.rounds) != (self.group, self.rounds) for r in rotations):
            raise Unsupported("needs rotation groups that are a power of two, and alike in every part")
        pairs = torch.stack([r.pairs for r in rotations]).long().unflatten(2, (-1, self.group))
        theta = torch.stack([r.theta for r in rotations]).double()
        angles = torch.stack([theta, -theta], dim=-1).view(pairs.shape)
        angles = torch.empty_like(angles).scatter_(-1, pairs, angles).flatten(2)  # [parts, rounds, K]
        partners = torch.empty_like(pairs).scatter_(-1, pairs, pairs.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))
        channel_scales = torch.cat([r.channel_scales for r in rotations]).float()  # [parts, K]
        self.tables = channel_scales, angles.cos().float(), angles.sin().float(), partners.flatten(2).to(torch.uint8)
        self.parts = len(rotations)


@triton.jit
def _rotated_chunk(
    row: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """float32 [CHUNK]"""
    channel_scales, cosines, sines, partners = tables
    channels = first + tl.arange(0, CHUNK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = channels < k
    values = tl.load(row + channels, mask=inside, other=0).to(tl.float32)
    values *= tl.load(channel_scales + part * k + channels, mask=inside, other=0)
    for turn in range(ROUNDS):
        entries = (part * ROUNDS + turn) * k + channels
        others = tl.gather(values, tl.load(partners + entries, mask=inside, other=0).to(tl.int32), axis=1)
        # An explicit FMA, so that every kernel that inlines this rounds alike.
        cos, sin = tl.load(cosines + entries, mask=inside, other=0), tl.load(sines + entries, mask=inside, other=0)
        values = tl.fma(cos, values, sin * others)
    return tl.reshape(values, (CHUNK,))


@triton.jit
def rotate_tokens(
    x: tl.tensor,
    tables: tl.tuple,
    out: tl.tensor,
    k: tl.tensor,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    token, part, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * CHUNK
    values = _rotated_chunk(x + token * k, tables, part, first, k, ROUNDS, GROUP, CHUNK)
    channels = first + tl.arange(0, CHUNK)
    stored = encode_bf16(values) if out.dtype.element_ty == tl.int16 else values
    tl.store(out + (part * tl.num_programs(0) + token) * k + channels, stored, mask=channels < k)


@triton.jit
def _load_chunk(row: tl.tensor, channels: tl.tensor, k: tl.tensor) -> tl.tensor:
    values = tl.load(row + channels, mask=channels < k, other=0)
    return decode_bf16(values) if values.dtype == tl.int16 else values.to(tl.float32)


@triton.jit
def _scale_for(amax: tl.tensor, largest_code: tl.constexpr) -> tl.tensor:
    return tl.where(amax > 0, amax / largest_code, 1.0)


@triton.jit
def quantize_tokens(
    x: tl.tensor,  # [M, K], to be rotated into `held`; or None
    tables: tl.tuple,
    held: tl.tensor,  # [inputs, M, K]
    codes: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each token, since its scale needs the whole row."""
    token, part = tl.program_id(0), tl.program_id(1)
    row = part * tl.num_programs(0) + token
    largest = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, k, CHUNK):
        channels = first + tl.arange(0, CHUNK)
        if x is None:
            values = _load_chunk(held + row * k, channels, k)
        else:
            bits = encode_bf16(_rotated_chunk(x + token * k, tables, part, first, k, ROUNDS, GROUP, CHUNK))
            tl.store(held + row * k + channels, bits, mask=channels < k)
            values = decode_bf16(bits)
        largest = tl.maximum(largest, tl.abs(values))
    scale = _scale_for(tl.max(largest), 127.0 if FORMAT == "int8" else 448.0)
    tl.store(scales + row, scale)
    tl.debug_barrier()  # a thread may now read what another stored in `held`
    for first in range(0, k, CHUNK):
        channels = first + tl.arange(0, CHUNK)
        scaled = _load_chunk(held + row * k, channels, k) / scale
        tl.store(
            codes + row * k + channels,
            encode_int8(scaled) if FORMAT == "int8" else encode_e4m3(scaled),
            mask=channels < k,
        )


@triton.jit
def quantize_blocks(
    x: tl.tensor,  # [M, K]
    factors: tl.tensor,  # [inputs] for NVFP4, or None
    codes: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    token, part = tl.program_id(0), tl.program_id(1)
    row = part * tl.num_programs(0) + token
    blocks = tl.program_id(2) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    channels = blocks[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = _load_chunk(x + token * k, channels, k)
    amax = tl.max(tl.abs(values), axis=1)
    if FORMAT == "fp8":
        stored = _scale_for(amax, 448.0)
        tl.store(codes + row * k + channels, encode_e4m3(values / stored[:, None]), mask=channels < k)
    else:
        if FORMAT == "mxfp4":
            stored = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - 2, 0).to(tl.uint8)
            scale = decode_e8m0(stored)
        else:
            factor = tl.load(factors + part)
            stored = encode_e4m3(tl.maximum(amax / (6.0 * factor), 2.0**-9))
            scale = decode_e4m3(stored) * factor
        even, odd = tl.split(tl.reshape(encode_e2m1(values / scale[:, None]), (CHUNK // 2, 2)))
        places = tl.program_id(2) * (CHUNK // 2) + tl.arange(0, CHUNK // 2)
        tl.store(codes + row * (k // 2) + places, even | (odd << 4), mask=places < k // 2)
    tl.store(scales + row * tl.cdiv(k, GROUP) + blocks, stored, mask=blocks * GROUP < k)


def rotate(x: Tensor, rotations: Rotations, as_bf16_bits: bool = False) -> Tensor:
    """[M, K] -> [parts, M, K]"""
    m, k = x.shape
    out = x.new_empty(rotations.parts, m, k, dtype=torch.int16 if as_bf16_bits else x.dtype)
    grid = m, rotations.parts, blocks_along(k, _CHUNK)
    rotate_tokens[grid](x, rotations.tables, out, k, rotations.rounds, rotations.group, _CHUNK)
    return out


def quantize_per_token(held: Tensor, format_name: str) -> Tokens:
    """[inputs, M, K] -> "fp8" or "int8" bytes"""
    tokens = _empty_bytes(held)
    quantize_tokens[held.shape[1], len(held)](
        None, None, held, tokens.values, tokens.scales, held.shape[2], format_name, 0, 0, _CHUNK
    )
    return tokens


def rotate_and_quantize(x: Tensor, rotations: Rotations) -> Tokens:
    """In one launch, the same bytes as `rotate` to bf16 and then `quantize_per_token`."""
    m, k = x.shape
    held = x.new_empty(rotations.parts, m, k, dtype=torch.int16)
    tokens = _empty_bytes(held)
    shape = rotations.rounds, rotations.group, 2 * _CHUNK
    quantize_tokens[m, rotations.parts](
        x, rotations.tables, held, tokens.values, tokens.scales, k, "fp8", *shape, num_warps=8
    )
    return tokens


def quantize_per_block(x: Tensor, format_name: str, factors: Tensor | None = None) -> Tokens:
    """[M, K] -> "fp8" in blocks of 128, "mxfp4", or "nvfp4" under each of `factors`"""
    (m, k), inputs = x.shape, 1 if factors is None else len(factors)
    group, is_fp8 = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[format_name], format_name == "fp8"
    codes = x.new_empty(inputs, m, k if is_fp8 else k // 2, dtype=torch.uint8)
    scales = x.new_empty(inputs, m, blocks_along(k, group), dtype=torch.float32 if is_fp8 else torch.uint8)
    quantize_blocks[m, inputs, blocks_along(k, _CHUNK)](x, factors, codes, scales, k, format_name, group, _CHUNK)
    return Tokens(codes, scales, group, factors)


def _empty_bytes(like: Tensor) -> Tokens:
    return Tokens(torch.empty_like(like, dtype=torch.uint8), like.new_empty(like.shape[:2], dtype=torch.float32))
