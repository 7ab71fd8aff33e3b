"""ParoQuant's rotation of x: alone, or with the quantizer in the same launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.triton.numbers import encode_bf16
from quantbench.kernels.triton.tokens import Tokens, quantize_row, row_pieces

_WARPS = 8
_CHUNK = 128 * _WARPS  # the channels of one program: a usual group for each warp
_ROUNDS_FETCHED = 8


@triton.jit
def rotate_tokens(
    x: tl.tensor,  # [M, K]
    tables: tl.tuple,
    out: tl.tensor,  # [parts, M, K]: floats, or the bits of bfloat16
    k: tl.tensor,
    ROUNDS: tl.constexpr,
    FETCHED: tl.constexpr,  # rounds whose tables are loaded together, so that they wait for memory only once
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: [M, parts, chunks of K]"""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel_scales, cosines, sines, partners = tables
    channels = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = channels < k
    for first in tl.static_range(0, ROUNDS, FETCHED):
        turns = ()  # type: tuple
        for turn in tl.static_range(FETCHED):
            entries = (part * ROUNDS + first + turn) * k + channels
            cos, sin = tl.load(cosines + entries, mask=inside, other=0), tl.load(sines + entries, mask=inside, other=0)
            turns += ((cos, sin, tl.load(partners + entries, mask=inside, other=0)),)
        if first == 0:
            # The assembler would put each load off until its round. It cannot if x is loaded behind a barrier.
            tl.debug_barrier()
            values = tl.load(x + token * k + channels, mask=inside, other=0).to(tl.float32)
            values *= tl.load(channel_scales + part * k + channels, mask=inside, other=0)
        for turn in tl.static_range(FETCHED):
            cos, sin, partner = turns[turn]
            # An explicit FMA, so that every kernel that inlines this rounds alike.
            values = tl.fma(cos, values, sin * tl.gather(values, partner.to(tl.int32), axis=1))
    stored = encode_bf16(values) if out.dtype.element_ty == tl.int16 else values
    tl.store(out + (part * tl.num_programs(0) + token) * k + channels, stored, mask=inside)


@triton.jit
def rotate_and_quantize_tokens(
    x: tl.tensor,
    tables: tl.tuple,
    held: tl.tensor,  # [parts, M, K], the bits of bfloat16
    arrivals: tl.tensor,  # [parts, M], zero before and after
    codes: tl.tensor,  # [parts, M, K]
    scales: tl.tensor,  # [parts, M]
    k: tl.tensor,
    ROUNDS: tl.constexpr,
    FETCHED: tl.constexpr,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    IS_LONG: tl.constexpr,
) -> None:
    """A token's scale needs its whole row, so the last of a row's programs to finish quantizes it. None waits."""
    rotate_tokens(x, tables, held, k, ROUNDS, FETCHED, GROUP, CHUNK)
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0).to(tl.int64)
    tl.debug_barrier()  # one thread counts the arrival, and its release must cover the stores of all
    if tl.atomic_add(arrivals + row, 1, sem="acq_rel") == tl.num_programs(2) - 1:
        tl.store(arrivals + row, 0)
        quantize_row(held + row * k, codes + row * k, scales + row, k, None, "fp8", HEAD, TAIL, IS_LONG)


class Rotations:
    """Every part's rounds as tables by channel: x[i] = cos[i] * x[i] + sin[i] * x[partner[i]]."""

    def __init__(self, layer: Linear) -> None:
        rotations = [part.rotation for part in layer.parts if part.rotation]
        group, rounds = rotations[0].group_size, rotations[0].rounds
        if _CHUNK % group or any((r.group_size, r.rounds) != (group, rounds) for r in rotations):
            raise Unsupported("needs rotation groups that are a power of two, and alike in every part")
        pairs = torch.stack([r.pairs for r in rotations]).long().unflatten(2, (-1, group))
        theta = torch.stack([r.theta for r in rotations]).double()
        angles = torch.stack([theta, -theta], dim=-1).view(pairs.shape)
        angles = torch.empty_like(angles).scatter_(-1, pairs, angles).flatten(2)  # [parts, rounds, K]
        partners = torch.empty_like(pairs).scatter_(-1, pairs, pairs.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))
        channel_scales = torch.cat([r.channel_scales for r in rotations]).float()  # [parts, K]
        self._tables = channel_scales, angles.cos().float(), angles.sin().float(), partners.flatten(2).to(torch.uint8)
        self._parts = len(rotations)
        self._constants = rounds, math.gcd(rounds, _ROUNDS_FETCHED), group, _CHUNK
        self._arrivals: dict[int, Tensor] = {}  # by M. They are kept, since to zero them would take a launch

    def rotate(self, x: Tensor, as_bf16_bits: bool = False) -> Tensor:
        """[M, K] -> [parts, M, K]"""
        out = x.new_empty(self._parts, *x.shape, dtype=torch.int16 if as_bf16_bits else x.dtype)
        rotate_tokens[self._grid(x)](x, self._tables, out, x.shape[1], *self._constants, num_warps=_WARPS)
        return out

    def rotate_and_quantize(self, x: Tensor) -> Tokens:
        """In one launch, the same bytes as `rotate` to bfloat16 and then `quantize_per_token`."""
        m, k = x.shape
        if m not in self._arrivals:
            self._arrivals[m] = x.new_zeros(self._parts, m, dtype=torch.int32)
        held, codes = (x.new_empty(self._parts, m, k, dtype=dtype) for dtype in (torch.int16, torch.uint8))
        scales = x.new_empty(self._parts, m, dtype=torch.float32)
        tensors = x, self._tables, held, self._arrivals[m], codes, scales
        constants = *self._constants, *row_pieces(k, _WARPS)
        rotate_and_quantize_tokens[self._grid(x)](*tensors, k, *constants, num_warps=_WARPS)
        return Tokens(codes, scales)

    def _grid(self, x: Tensor) -> tuple[int, int, int]:
        return len(x), self._parts, blocks_along(x.shape[1], _CHUNK)
