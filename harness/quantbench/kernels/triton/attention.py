"""Decode attention over a paged cache, with each context split between programs and joined by a second launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.triton.numbers import decode_e2m1, decode_e4m3
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.operations.attention.cache import PagedCache

_MOST_SPLITS = 64
_PROGRAMS_A_PROCESSOR = 4
_LEAST_TILES_A_SPLIT = 2
_MMA_ROWS = 16
_MOST_REGISTERS = 255  # unless it is told, ptxas takes far fewer on sm70, and spills
_MOST_HEAD_DIM = 512


@triton.jit
def _read(
    codes: tl.tensor,
    block_scales: tl.tensor,
    slots: tl.tensor,  # [TILE], among all slots of all heads
    is_seen: tl.tensor,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # DIM, up to a power of two
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[TILE, WIDTH], without the tensor's own scale. Every code, and its product with a block scale, is exact."""
    if FORMAT == "nvfp4":
        pairs, blocks = tl.arange(0, WIDTH // 2), tl.arange(0, WIDTH // 16)
        packed = tl.load(codes + slots[:, None] * (DIM // 2) + pairs, is_seen[:, None] & (pairs < DIM // 2), other=0)
        has_scale = is_seen[:, None] & (blocks < DIM // 16)
        scales = decode_e4m3(tl.load(block_scales + slots[:, None] * (DIM // 16) + blocks, has_scale, other=0))
        values = tl.join(decode_e2m1(packed & 15, DTYPE), decode_e2m1(packed >> 4, DTYPE))
        scaled = values.reshape(slots.shape[0], WIDTH // 16, 16) * scales.to(DTYPE)[:, :, None]
        return scaled.reshape(slots.shape[0], WIDTH)
    else:
        channels = tl.arange(0, WIDTH)
        stored = tl.load(codes + slots[:, None] * DIM + channels, is_seen[:, None] & (channels < DIM), other=0.0)
        if stored.dtype == tl.uint8:
            return decode_e4m3(stored).to(DTYPE)
        else:
            return stored.to(DTYPE)


@triton.jit
def attend(
    q: tl.tensor,  # [M, kv heads, GROUP, DIM]
    keys: tl.tensor,  # [pages, kv heads, PAGE, DIM]
    values: tl.tensor,
    key_block_scales: tl.tensor,
    value_block_scales: tl.tensor,
    page_table: tl.tensor,  # [M, table_width]
    lengths: tl.tensor,  # [M]
    partials: tl.tensor,  # float32 [M, kv heads, GROUP, splits, DIM]
    log_sums: tl.tensor,  # float32 [M, kv heads, GROUP, splits], to base 2
    score_scale: tl.tensor,  # from a product to a score to base 2
    table_width: tl.tensor,
    window: tl.tensor,  # or None
    FORMAT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,  # of a group, in one program
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,  # tokens
) -> None:
    PASSES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = q.dtype.element_ty
    split, splits, request = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    head = tl.program_id(1) // PASSES
    members, channels = tl.program_id(1) % PASSES * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    rows = (request * KV_HEADS + head).to(tl.int64) * GROUP + members
    is_inside = (members < GROUP)[:, None] & (channels < DIM)
    query = tl.load(q + rows[:, None] * DIM + channels, is_inside, other=0.0)

    length = tl.load(lengths + request)
    start = 0 if window is None else tl.maximum(length - window, 0)
    span = tl.cdiv(length - start, splits * TILE) * TILE
    # Finite, so that a split with no tokens gives no NaN.
    largest, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(start + split * span, tl.minimum(start + (split + 1) * span, length), TILE):
        tokens = first + tl.arange(0, TILE)
        is_seen = tokens < length
        pages = tl.load(page_table + request * table_width + tokens // PAGE, is_seen, other=0).to(tl.int64)
        slots = (pages * KV_HEADS + head) * PAGE + tokens % PAGE
        k = _read(keys, key_block_scales, slots, is_seen, FORMAT, DIM, WIDTH, DTYPE)
        scores = tl.where(is_seen[None, :], tl.dot(query, tl.trans(k)) * score_scale, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        v = _read(values, value_block_scales, slots, is_seen, FORMAT, DIM, WIDTH, DTYPE)
        out = tl.dot(weights.to(DTYPE), v, out * fade[:, None])
        total, largest = total * fade + tl.sum(weights, 1), new_largest
    total = tl.maximum(total, 1e-30)
    tl.store(partials + (rows * splits + split)[:, None] * DIM + channels, out / total[:, None], is_inside)
    tl.store(log_sums + rows * splits + split, largest + tl.log2(total), members < GROUP)


@triton.jit
def join_splits(
    partials: tl.tensor,  # float32 [M x heads, SPLITS, DIM]
    log_sums: tl.tensor,  # float32 [M x heads, SPLITS]
    out: tl.tensor,  # [M x heads, DIM]
    value_scale: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    pieces = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + pieces)
    weights = tl.exp2(logs - tl.max(logs))
    found = tl.load(partials + pieces[:, None] * DIM + channels, (channels < DIM)[None, :], other=0.0)
    mixed = tl.sum(found * weights[:, None], 0) * (value_scale / tl.sum(weights))
    tl.store(out + row * DIM + channels, mixed.to(out.dtype.element_ty), channels < DIM)


class SplitAttention:
    def __init__(self, cache: PagedCache, target: str) -> None:
        if cache.head_dim > _MOST_HEAD_DIM:
            raise Unsupported(f"it takes a head dim of up to {_MOST_HEAD_DIM}")
        self._cache, self._settings = cache, SETTINGS[target]
        self._width = max(16, triton.next_power_of_2(cache.head_dim))
        self._score_scale = cache.softmax_scale * float(cache.key_scale) * math.log2(math.e)
        self._value_scale = float(cache.value_scale)
        self._stored = [cache.keys, cache.values, cache.key_block_scales, cache.value_block_scales]
        if cache.format == "nvfp4" or (cache.format == "fp8" and target in ("sm70", "sm80")):  # those have no FP8 type
            self._stored = [tensor if tensor is None else tensor.view(torch.uint8) for tensor in self._stored]

    def __call__(
        self,
        q: Tensor,  # [M, heads, head dim]
        page_table: Tensor,  # int32 [M, pages]
        lengths: Tensor,  # int32 [M]
    ) -> Tensor:
        cache, (m, heads, head_dim) = self._cache, q.shape
        group = heads // cache.kv_heads
        rows, tile, warps, stages = self._launch_settings(group)
        programs = cache.kv_heads * blocks_along(group, rows)
        most_tokens = min(page_table.shape[1] * cache.page_size, cache.window or math.inf)
        splits = self._splits(m * programs, int(most_tokens) // (tile * _LEAST_TILES_A_SPLIT))
        partials = q.new_empty(m, heads, splits, head_dim, dtype=torch.float32)
        log_sums, out = partials.new_empty(m, heads, splits), torch.empty_like(q)
        attend[splits, programs, m](
            *(q, *self._stored, page_table, lengths, partials, log_sums),
            *(self._score_scale, page_table.shape[1], cache.window),
            *(cache.format, cache.kv_heads, group, rows, head_dim, self._width, cache.page_size, tile),
            num_warps=warps,
            num_stages=stages,
            **({} if self._settings.has_tensor_cores else {"maxnreg": _MOST_REGISTERS}),
        )
        channels = min(self._width, 128)
        grid = m * heads, blocks_along(head_dim, channels)
        join_splits[grid](partials, log_sums, out, self._value_scale, splits, head_dim, channels)
        return out

    def _launch_settings(self, group: int) -> tuple[int, int, int, int]:
        """Rows, tokens of a tile, warps and stages: chosen to compile without spills, and not tuned on a device."""
        if not self._settings.has_tensor_cores:
            return min(triton.next_power_of_2(group), 4), 16, 8, 1
        return _MMA_ROWS, max(16, min(64, 8192 // self._width)), self._settings.attention_warps, 2

    def _splits(self, programs: int, most: int) -> int:
        """A power of two: enough to give each processor several programs, while the pieces stay worth one."""
        wanted = blocks_along(_PROGRAMS_A_PROCESSOR * self._settings.processors, programs)
        return 2 ** int(math.log2(max(1, min(wanted, most, _MOST_SPLITS))))
