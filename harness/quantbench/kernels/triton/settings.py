"""Launch settings for each target. Stages and programs are the best of a sweep on an H100; others borrow them."""

from dataclasses import dataclass

from quantbench.formats.schemes import blocks_along

MOST_TOKENS = 64  # in one tile; a larger M reads the weights once for each tile
_MOST_SPLITS = 8
_LEAST_K_PER_SPLIT = 512


@dataclass(frozen=True)
class LaunchSettings:
    processors: int  # of the family's usual card
    has_tensor_cores: bool = True  # Triton has dropped Volta's
    tile_rows: int = 64
    row_bytes: int = 64  # of one weight row, in a tile that is decoded before it is multiplied
    most_stages: int = 3
    tokens_for_four_warps: int = MOST_TOKENS  # a larger tile takes eight, or it would spill
    centred_rows: int = 0  # of a tile on the "centred" path, where that is taken. It has never been timed
    attention_warps: int = 4  # with tensor cores

    def tile_tokens(self, m: int) -> int:
        sizes = (16, 32, MOST_TOKENS) if self.has_tensor_cores else (1, 8, 16, 32, MOST_TOKENS)
        return next((size for size in sizes if size >= m), MOST_TOKENS)

    def warps(self, tile_tokens: int) -> int:
        return 4 if tile_tokens <= self.tokens_for_four_warps else 8

    def stages(self, decodes: bool) -> int:
        """Decoding bounds a kernel that does it, so more programs at once gain it more than a deeper prefetch."""
        return min(self.most_stages, 2 if decodes else 3)

    def splits(self, tiles: int, k: int, m: int, decodes: bool) -> int:
        """Cut K until each processor has several programs, while the pieces stay worth a program."""
        programs = self.processors * (4 if decodes or m <= 16 else 2)
        return max(1, min(blocks_along(programs, tiles), _MOST_SPLITS, k // _LEAST_K_PER_SPLIT))


SETTINGS = {
    "sm70": LaunchSettings(
        processors=80, has_tensor_cores=False, tile_rows=128, row_bytes=16, most_stages=1, tokens_for_four_warps=16
    ),
    "sm80": LaunchSettings(processors=108),
    "sm89": LaunchSettings(processors=128),
    "sm90": LaunchSettings(processors=132),
    "sm100": LaunchSettings(processors=148),
    "sm120": LaunchSettings(processors=170, tokens_for_four_warps=32, centred_rows=128),
    "gfx1201": LaunchSettings(processors=64, most_stages=2, attention_warps=8),
}
