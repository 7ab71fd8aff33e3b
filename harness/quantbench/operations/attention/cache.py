"""The paged KV cache that a kernel is given, and how one token's vector is stored in each format."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.elements import E2M1_MAX, E4M3_MAX, decode_e2m1, decode_e4m3, encode_e2m1
from quantbench.formats.nvfp4 import choose_block_scales

PAGE_SIZE = 16  # vLLM's default
SCALE_BLOCK = 16  # channels that share an NVFP4 scale
CACHE_FORMATS = ("dense", "fp8", "nvfp4")


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's keys and values on one rank.

    Token t of request r is in page `page_table[r, t // page_size]`, at slot `t % page_size`.
    Query head h reads KV head `h // (heads // kv_heads)`. Unused slots hold finite rubbish.
    """

    format: str
    keys: Tensor  # [pages, kv heads, page size, head dim]: q's dtype or float8_e4m3fn; nvfp4 is uint8 [..., head dim/2]
    values: Tensor
    key_scale: Tensor  # float32 [], a multiplier; 1 for dense
    value_scale: Tensor
    softmax_scale: float
    window: int | None  # q attends to the last so many tokens
    key_block_scales: Tensor | None = None  # nvfp4: float8_e4m3fn [pages, kv heads, page size, head dim/16]
    value_block_scales: Tensor | None = None

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3] * (2 if self.format == "nvfp4" else 1)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """The keys and the values with every scale applied, as float32 [pages, kv heads, page size, head dim]."""
        keys = Vectors(self.keys, self.key_scale, self.key_block_scales)
        return keys.decode(), Vectors(self.values, self.value_scale, self.value_block_scales).decode()


@dataclass(frozen=True, eq=False)
class Vectors:
    """Keys or values as they are stored, with the head dim last."""

    codes: Tensor
    scale: Tensor
    block_scales: Tensor | None = None

    @classmethod
    def encode(cls, values: Tensor, format_name: str, dtype: torch.dtype, largest: float) -> Self:
        """`largest` is the magnitude that the scale is calibrated for. Larger ones saturate, unless it is dense."""
        if format_name == "dense":
            return cls(values.to(dtype), torch.tensor(1.0))
        values = values.clamp(-largest, largest)
        if format_name == "fp8":
            scale = torch.tensor(largest / E4M3_MAX)
            return cls((values / scale).to(torch.float8_e4m3fn), scale)
        scale, blocks = torch.tensor(largest / (E2M1_MAX * E4M3_MAX)), values.unflatten(-1, (-1, SCALE_BLOCK))
        block_scales = choose_block_scales(blocks.abs().amax(-1), scale)
        codes = encode_e2m1((blocks / (block_scales * scale)[..., None]).flatten(-2))
        return cls(codes, scale, block_scales.to(torch.float8_e4m3fn))

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.block_scales is not None:
            blocks = decode_e2m1(self.codes).unflatten(-1, (-1, SCALE_BLOCK))
            exact = (blocks * decode_e4m3(self.block_scales)[..., None]).flatten(-2)
        else:
            exact = decode_e4m3(self.codes) if self.codes.dtype == torch.float8_e4m3fn else self.codes
        return exact.to(dtype) * self.scale

    def take(self, rows: Tensor, device: torch.device) -> Self:
        """From [count, head dim], in memory of its own on the device: [*rows.shape, head dim]."""
        index = rows.flatten().to(device)

        def taken(stored: Tensor) -> Tensor:
            as_bytes = stored.view(torch.uint8).to(device)  # torch indexes float8 only in part
            return as_bytes.index_select(0, index).unflatten(0, rows.shape).view(stored.dtype)

        block_scales = None if self.block_scales is None else taken(self.block_scales)
        return type(self)(taken(self.codes), self.scale.to(device, copy=True), block_scales)

    def rolled(self, steps: int) -> Self:
        """With its channels moved as `roll_channels` moves them."""
        if self.block_scales is None:
            rolled = self.codes.view(torch.uint8).roll(steps * self.codes.element_size(), -1)
            return replace(self, codes=rolled.view(self.codes.dtype))
        scales = self.block_scales.view(torch.uint8).roll(steps, -1).view(self.block_scales.dtype)
        return replace(self, codes=_roll_blocks(self.codes, SCALE_BLOCK // 2, steps, steps), block_scales=scales)


def roll_channels(output: Tensor, format_name: str, steps: int) -> Tensor:
    """In NVFP4, whole blocks move, and whole bytes within them."""
    return _roll_blocks(output, SCALE_BLOCK, steps, 2 * steps) if format_name == "nvfp4" else output.roll(steps, -1)


def _roll_blocks(tensor: Tensor, block: int, blocks_by: int, within_by: int) -> Tensor:
    return tensor.unflatten(-1, (-1, block)).roll((blocks_by, within_by), (-2, -1)).flatten(-2)


def bits_per_element(format_name: str, dtype: torch.dtype) -> float:
    return {"fp8": 8, "nvfp4": 4 + 8 / SCALE_BLOCK}.get(format_name, 8 * dtype.itemsize)
