"""How a product is cut into blocks, and the rule that chooses. See docs/reference/built-in-kernels.md."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, Self

import torch

MOST_TOKENS = 64  # in one block; a larger M reads the weights once for each block
MOST_SPLITS = 8  # the blocks of one cluster


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int  # the most that a block may ask for
    has_clusters: bool

    @classmethod
    def at_hand(cls) -> Self:
        properties: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)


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

    def shared_bytes(self, tile_bytes: int, tokens: int) -> int:
        """`tile_bytes` are those of 16 x 128 weights."""
        ring = self.stages * self.k_warps * (self.rows // 16 * tile_bytes + 256 * tokens)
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


def choose_tiling(card: Card, tile_bytes: int, rows: int, k: int, tokens: int, row_unit: int = 0) -> ProductTiling:
    """`rows` counts W's once for each block of `tokens`. With a `row_unit`, a block's rows divide it."""
    width = (rows > _NARROW * card.processors) + (rows > _MEDIUM * card.processors)
    tiling, blocks_a_processor = next(blocks for most, blocks in _BLOCKS.items() if tokens <= most)[width]
    while row_unit % tiling.rows:
        tiling = tiling.with_half_the_rows()

    # K is split until the processors have their blocks, while each warp keeps two tiles.
    wanted = round(blocks_a_processor * card.processors / ceil(rows / tiling.rows))
    splits = max(1, min(wanted, MOST_SPLITS, k // (256 * tiling.k_warps)))
    if card.has_clusters:
        tiling = tiling._replace(splits=splits)
    elif splits > 1 and tiling.row_warps > 1 and tiling.k_warps < 8:  # then warps split K, in twice as many blocks
        tiling = tiling._replace(row_warps=tiling.row_warps // 2, k_warps=2 * tiling.k_warps)

    while tiling.shared_bytes(tile_bytes, tokens) > card.shared_bytes:
        if tiling.stages > 3:
            tiling = tiling._replace(stages=3)
        elif tiling.k_warps > 1:
            tiling = tiling._replace(k_warps=tiling.k_warps // 2)
        else:
            tiling = tiling.with_half_the_rows()
    return tiling
