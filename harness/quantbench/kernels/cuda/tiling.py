"""How a product is cut into blocks, and the rule that chooses. See docs/reference/built-in-kernels.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, Self, TypeVar

import torch

MOST_TOKENS = 64  # in one block; a larger M reads the weights once for each block
MOST_SPLITS = 8  # the blocks of one cluster
_FLOAT_TOKEN_BYTES = 256  # of 128 k

Blocks = TypeVar("Blocks")


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int  # the most that a block may ask for
    has_clusters: bool
    is_volta: bool = False

    @classmethod
    def at_hand(cls) -> Self:
        properties: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        sizes = properties.multi_processor_count, properties.shared_memory_per_block_optin
        return cls(*sizes, has_clusters=properties.major >= 9, is_volta=properties.major < 8)


class ProductTiling(NamedTuple):
    row_tiles: int  # of 16 rows, for each warp
    row_warps: int
    k_warps: int
    stages: int
    splits: int = 1  # blocks along K

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    def shared_bytes(self, tile_bytes: int, tokens: int, token_bytes: int = _FLOAT_TOKEN_BYTES) -> int:
        """`tile_bytes` are those of 16 x 128 weights."""
        ring = self.stages * self.k_warps * (self.rows // 16 * tile_bytes + token_bytes * tokens)
        sums = self.k_warps * tokens * (self.rows + 4) * 4
        return 4 * self.rows + max(ring, sums)

    def with_half_the_rows(self) -> "ProductTiling":
        if self.row_tiles > 1:
            return self._replace(row_tiles=self.row_tiles // 2)
        return self._replace(row_warps=self.row_warps // 2)


# Up to so many tokens -> for a narrow, a medium and a wide layer: the block, and how many each processor should get.
_BLOCKS = {
    8: ((ProductTiling(1, 2, 8, 3), 1), (ProductTiling(1, 2, 8, 3), 1), (ProductTiling(2, 4, 1, 3), 3)),
    16: ((ProductTiling(2, 2, 2, 4), 2.5), (ProductTiling(4, 1, 8, 3), 1), (ProductTiling(4, 4, 1, 4), 1.5)),
    64: ((ProductTiling(1, 4, 1, 3), 2.5), (ProductTiling(2, 4, 2, 4), 1), (ProductTiling(2, 4, 1, 3), 3)),
}
_NARROW, _MEDIUM = 48, 64  # the most rows for each processor

# The blocks below have never been timed. Up to so many tokens -> the block for FP4 and for 8-bit codes, and how many
# each processor should get. With nothing to decode, a few warps keep up with memory.
_CODE_BLOCKS = {
    16: ((ProductTiling(4, 1, 2, 3), 2), (ProductTiling(2, 2, 1, 4), 2)),
    64: ((ProductTiling(2, 4, 1, 3), 2), (ProductTiling(1, 4, 1, 3), 2)),
}
# Up to so many tokens -> sm70's block for 4 and for 8 bits. There a tile has four times the sums, and its copies wait
# in registers.
_VOLTA_BLOCKS = {
    8: (ProductTiling(2, 1, 4, 2), ProductTiling(1, 2, 4, 2)),
    16: (ProductTiling(2, 2, 4, 2), ProductTiling(1, 4, 2, 2)),
    64: (ProductTiling(1, 4, 2, 2), ProductTiling(1, 4, 2, 2)),
}
_BYTE_TILE = 16 * 128


def _first_choice(card: Card, tile_bytes: int, rows: int, tokens: int, token_bytes: int) -> tuple[ProductTiling, float]:
    has_bytes = tile_bytes >= _BYTE_TILE
    if card.is_volta:
        return _for_tokens(_VOLTA_BLOCKS, tokens)[has_bytes], 0
    if token_bytes < _FLOAT_TOKEN_BYTES:
        return _for_tokens(_CODE_BLOCKS, tokens)[has_bytes]
    width = (rows > _NARROW * card.processors) + (rows > _MEDIUM * card.processors)
    return _for_tokens(_BLOCKS, tokens)[width]


def _for_tokens(table: Mapping[int, Blocks], tokens: int) -> Blocks:
    return next(blocks for most, blocks in table.items() if tokens <= most)


def choose_tiling(
    card: Card,
    tile_bytes: int,
    rows: int,
    k: int,
    tokens: int,
    row_unit: int = 0,
    token_bytes: int = _FLOAT_TOKEN_BYTES,
) -> ProductTiling:
    """`rows` counts W's once for each block of `tokens`. With a `row_unit`, a block's rows divide it."""
    tiling, blocks_a_processor = _first_choice(card, tile_bytes, rows, tokens, token_bytes)
    while row_unit % tiling.rows:
        tiling = tiling.with_half_the_rows()

    # K is split until the processors have their blocks, while each warp keeps two tiles.
    wanted = round(blocks_a_processor * card.processors / ceil(rows / tiling.rows))
    splits = max(1, min(wanted, MOST_SPLITS, k // (256 * tiling.k_warps)))
    if card.has_clusters:
        tiling = tiling._replace(splits=splits)
    elif splits > 1 and tiling.row_warps > 1 and tiling.k_warps < 8:  # then warps split K, in twice as many blocks
        tiling = tiling._replace(row_warps=tiling.row_warps // 2, k_warps=2 * tiling.k_warps)

    while tiling.shared_bytes(tile_bytes, tokens, token_bytes) > card.shared_bytes:
        if tiling.stages > 3:
            tiling = tiling._replace(stages=3)
        elif tiling.k_warps > 1:
            tiling = tiling._replace(k_warps=tiling.k_warps // 2)
        else:
            tiling = tiling.with_half_the_rows()
    return tiling
