"""The launches on either side of a cuBLAS product: decoding 4-bit weights for it, and scaling its integer sums."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantbench.formats.linear import Linear
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.merging import by_row, narrowest_scale_dtype, refuse_act_order, stacked
from quantbench.kernels.triton.numbers import decode_e2m1, decode_e4m3, decode_e8m0

_PER_PROGRAM = 4096
_LONGEST_RUN = 32


@triton.jit
def decode_weights(
    codes: tl.tensor,  # uint8 [N, K/2], taken as one list of runs that each lie under one scale
    scales: tl.tensor,  # [N, groups]
    zeros: tl.tensor,  # [N, groups], or None
    global_scales: tl.tensor,  # [N], or None
    out: tl.tensor,  # [N, K]
    all_runs: tl.tensor,
    runs_per_row: tl.tensor,
    runs_per_group: tl.tensor,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    inside, first = runs < all_runs, runs.to(tl.int64) * RUN
    packed = tl.load(codes + first // 2 + tl.arange(0, RUN // 2)[None, :], mask=inside, other=0)
    nibbles = tl.interleave(packed & 15, packed >> 4)
    scale = tl.load(scales + runs // runs_per_group, mask=inside, other=0)
    if FORMAT == "int4":
        zero = tl.load(zeros + runs // runs_per_group, mask=inside, other=0)
        values = (nibbles.to(tl.float32) - zero.to(tl.float32)) * scale.to(tl.float32)
    elif FORMAT == "mxfp4":
        values = decode_e2m1(nibbles, tl.float32) * decode_e8m0(scale)
    else:
        global_scale = tl.load(global_scales + runs // runs_per_row, mask=inside, other=0)
        values = decode_e2m1(nibbles, tl.float32) * (decode_e4m3(scale) * global_scale)
    tl.store(out + first + tl.arange(0, RUN)[None, :], values, mask=inside)


class StoredLayer:
    """A 4-bit layer in the checkpoint's own order."""

    def __init__(self, layer: Linear) -> None:
        refuse_act_order(layer)
        scheme = layer.parts[0].scheme
        self._format, self._shape = scheme.base, (layer.out_features, layer.in_features)
        self._group = scheme.block[1] or layer.in_features
        codes, scales = stacked(layer, "codes"), stacked(layer, "scales")
        if scheme.base == "int4":
            self._tensors: tuple = codes, scales.to(narrowest_scale_dtype(layer)), stacked(layer, "zeros"), None
        else:
            global_scales = by_row(layer, "global_scale") if scheme.base == "nvfp4" else None
            self._tensors = codes, scales.view(torch.uint8), None, global_scales

    def decode(self, dtype: torch.dtype) -> Tensor:
        """[N, K]"""
        (n, k), run = self._shape, math.gcd(self._group, _LONGEST_RUN)
        out = self._tensors[0].new_empty(n, k, dtype=dtype)
        counts = n * k // run, k // run, self._group // run
        grid = (blocks_along(n * k, _PER_PROGRAM),)
        decode_weights[grid](*self._tensors, out, *counts, self._format, run, _PER_PROGRAM // run, num_warps=8)
        return out


@triton.jit
def scale_integer_sums(
    sums: tl.tensor,  # int32 [M or more, N]
    token_scales: tl.tensor,  # [M]
    channel_scales: tl.tensor,  # [N]
    out: tl.tensor,  # [M, N]
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < n
    scales = tl.load(token_scales + token) * tl.load(channel_scales + columns, mask=inside, other=0)
    values = tl.load(sums + token * n + columns, mask=inside, other=0).to(tl.float32) * scales
    tl.store(out + token * n + columns, values, mask=inside)


def scale_sums(sums: Tensor, token_scales: Tensor, channel_scales: Tensor, dtype: torch.dtype) -> Tensor:
    m, n, block = len(token_scales), len(channel_scales), _PER_PROGRAM // 4
    out = sums.new_empty(m, n, dtype=dtype)
    scale_integer_sums[m, blocks_along(n, block)](sums, token_scales, channel_scales, out, n, block)
    return out
