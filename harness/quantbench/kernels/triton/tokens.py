"""The quantizers of x."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantbench.formats.schemes import blocks_along
from quantbench.kernels.triton.numbers import (
    decode_bf16,
    decode_e4m3,
    decode_e8m0,
    encode_e2m1,
    encode_e4m3,
    encode_int8,
)

_CHUNK = 1024  # channels that a program takes at a time
_MOST_PER_THREAD = 32  # of one piece of a row


@dataclass(frozen=True)
class Tokens:
    """x as the product reads it. A merged layer has an input for each part, if their x differ."""

    values: Tensor  # [inputs, M, K] floats or bytes, or [inputs, M, K/2] nibbles
    scales: Tensor | None = None  # [inputs, M], or [inputs, M, ceil(K / group)]
    group: int = 0
    factors: Tensor | None = None  # [inputs], NVFP4's global scales


@triton.jit
def _load_floats(row: tl.tensor, channels: tl.tensor, k: tl.tensor) -> tl.tensor:
    # Past the processor's own cache, since another program of this launch may have written them.
    values = tl.load(row + channels, mask=channels < k, other=0, cache_modifier=".cg")
    return decode_bf16(values) if values.dtype == tl.int16 else values.to(tl.float32)


@triton.jit
def _store_bytes(row: tl.tensor, channels: tl.tensor, k: tl.tensor, scaled: tl.tensor, FORMAT: tl.constexpr) -> None:
    tl.store(row + channels, encode_int8(scaled) if FORMAT == "int8" else encode_e4m3(scaled), mask=channels < k)


@triton.jit
def _scale_for(amax: tl.tensor, largest_code: tl.constexpr) -> tl.tensor:
    return tl.where(amax > 0, amax / largest_code, 1.0)


@triton.jit
def quantize_row(
    row: tl.tensor,  # -> [K]
    codes: tl.tensor,  # -> [K]
    scale_place: tl.tensor,
    k: tl.tensor,
    amax: tl.tensor,  # -> that of all rows, or None for the row's own
    FORMAT: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    IS_LONG: tl.constexpr,
) -> None:
    """Reads the row once, into registers. It comes in two pieces, since each must be a power of two long."""
    head_channels, tail_channels = tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL)
    head, tail = _load_floats(row, head_channels, k), _load_floats(row, tail_channels, k)
    if amax is None:
        largest = tl.maximum(tl.max(tl.abs(head)), tl.max(tl.abs(tail)))
        if IS_LONG:  # what registers cannot hold is read twice
            for first in range(HEAD + TAIL, k, HEAD // 4):
                largest = tl.maximum(largest, tl.max(tl.abs(_load_floats(row, first + tl.arange(0, HEAD // 4), k))))
    else:
        largest = tl.load(amax).to(tl.float32)
    scale = _scale_for(largest, 127.0 if FORMAT == "int8" else 448.0)
    tl.store(scale_place, scale)
    _store_bytes(codes, head_channels, k, head / scale, FORMAT)
    _store_bytes(codes, tail_channels, k, tail / scale, FORMAT)
    if IS_LONG:
        for first in range(HEAD + TAIL, k, HEAD // 4):
            channels = first + tl.arange(0, HEAD // 4)
            _store_bytes(codes, channels, k, _load_floats(row, channels, k) / scale, FORMAT)


def row_pieces(k: int, warps: int) -> tuple[int, int, bool]:
    """The last three arguments of `quantize_row`."""
    longest = 32 * warps * _MOST_PER_THREAD
    head = min(triton.next_power_of_2(blocks_along(k, 2)), longest)
    tail = min(triton.next_power_of_2(max(k - head, 1)), longest)
    return head, tail, head + tail < k


@triton.jit
def quantize_tokens(
    x: tl.tensor,  # [rows, K]
    codes: tl.tensor,  # [rows, K]
    scales: tl.tensor,  # [rows]
    k: tl.tensor,
    amax: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    IS_LONG: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    quantize_row(x + row * k, codes + row * k, scales + row, k, amax, FORMAT, HEAD, TAIL, IS_LONG)


@triton.jit(do_not_specialize=["rows"])
def quantize_blocks(
    x: tl.tensor,  # [M, K]
    factors: tl.tensor,  # [inputs] for NVFP4, or None
    codes: tl.tensor,  # [inputs, rows, K]; K/2 for FP4
    scales: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,  # M, with any padding
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = part * rows + token
    blocks, row_blocks = tl.program_id(2) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP), tl.cdiv(k, GROUP)
    channels = blocks[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = _load_floats(x + token * k, channels, k)
    amax = tl.max(tl.abs(values), axis=1)
    if FORMAT == "fp8":
        stored = _scale_for(amax, 448.0)
        _store_bytes(codes + row * k, channels, k, values / stored[:, None], FORMAT)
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
    if ORDER == "swizzled":
        # The blocks that pad a row are written too: a NaN there would spoil its sums.
        row_blocks = tl.cdiv(row_blocks, 4) * 4
        offsets = row // 128 * 128 * row_blocks + blocks // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + blocks % 4
    elif ORDER == "columns":
        offsets = blocks * rows + row
    else:
        offsets = row * row_blocks + blocks
    tl.store(scales + offsets, stored, mask=blocks < row_blocks)


def quantize_per_token(held: Tensor, format_name: str, row_multiple: int = 1, amax: Tensor | None = None) -> Tokens:
    """[inputs, M, K] -> "fp8" or "int8" bytes. With `amax`, that of all x, every token gets the same scale.

    One input can be padded to a multiple of `row_multiple` rows. Those rows are left unwritten.
    """
    inputs, m, k = held.shape
    codes = held.new_empty(inputs, m + -m % row_multiple, k, dtype=torch.uint8)
    scales = held.new_empty(inputs, m, dtype=torch.float32)
    warps = 4 if k <= 2 * _CHUNK else 16
    quantize_tokens[(inputs * m,)](held, codes, scales, k, amax, format_name, *row_pieces(k, warps), num_warps=warps)
    return Tokens(codes, scales)


def quantize_per_block(
    x: Tensor, format_name: str, factors: Tensor | None = None, order: str = "rows", row_multiple: int = 1
) -> Tokens:
    """[M, K] -> "fp8" in blocks of 128, "mxfp4", or "nvfp4" under each of `factors`.

    For one input, the scales' `order` can be "columns" (column-major) or "swizzled" (as `swizzle_scales` gives, in
    the padded shape), and the rows can be padded as in `quantize_per_token`.
    """
    (m, k), inputs = x.shape, 1 if factors is None else len(factors)
    group, is_fp8 = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[format_name], format_name == "fp8"
    rows, blocks = m + -m % row_multiple, blocks_along(k, group)
    codes = x.new_empty(inputs, rows, k if is_fp8 else k // 2, dtype=torch.uint8)
    shape = {"rows": (rows, blocks), "columns": (blocks, rows), "swizzled": (m + -m % 128, blocks + -blocks % 4)}[order]
    scales = x.new_empty(inputs, *shape, dtype=torch.float32 if is_fp8 else torch.uint8)
    grid = m, inputs, blocks_along(k, _CHUNK)
    quantize_blocks[grid](x, factors, codes, scales, k, rows, format_name, group, _CHUNK, order)
    return Tokens(codes, scales.mT if order == "columns" else scales, group, factors)
