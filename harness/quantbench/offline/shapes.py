"""The layers that kernels are interpreted on: small, since the interpreter is slow, and awkward on purpose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SmallShape:
    m: int
    k: int
    part_rows: tuple[int, ...]

    def __str__(self) -> str:
        return f"M{self.m}-K{self.k}-N{'+'.join(map(str, self.part_rows))}"


SMALL_SHAPES = (
    SmallShape(1, 256, (128,)),  # what every kernel should take
    SmallShape(5, 192, (72, 24, 9)),  # merged parts, none a whole tile; groups of 64
    SmallShape(17, 1152, (40,)),  # long enough to split K, and not evenly
    SmallShape(33, 128, (136,)),
)
