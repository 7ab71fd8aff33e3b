"""The activations that kernels are checked on."""

import zlib
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

OUTLIER_GAIN = 20.0
FEW_ROWS = 8  # of an input that repeats them
_MASSIVE = (2200.0, -3100.0)  # a few channels of a few tokens reach thousands in real models
_OUTLIER_SHARE = 1 / 1024

# "massive" has outliers too. "padded" is plain, with one row of zeros.
Kind = Literal["plain", "outliers", "massive", "padded"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Draw:
    """Names one seeded input, so that a failure repeats."""

    rows: int
    kind: Kind
    number: int = 0  # tells apart draws that are otherwise alike

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self.rows} {self.kind} {self.number}".encode()))


def draw_input(draw: Draw, width: int, dtype: torch.dtype) -> Tensor:
    """[M, width]. Tokens differ in size, so that a scale taken from the wrong one shows."""
    generator = draw.generator()
    x = torch.randn(draw.rows, width, generator=generator)
    x *= torch.rand(draw.rows, 1, generator=generator).sub(0.5).exp()
    if draw.kind == "padded":
        x[draw.rows // 2] = 0
    if draw.kind in ("outliers", "massive"):
        is_outlier = torch.rand(width, generator=generator) < _OUTLIER_SHARE
        # Loops go wrong at their ends, so the first and last channel always weigh in.
        is_outlier[[0, -1]] = True
        x[:, is_outlier] += x[:, is_outlier].sign() * OUTLIER_GAIN
        leave_room_for_stamp(x)
    if draw.kind == "massive":
        x[-1, torch.randint(width, (len(_MASSIVE),), generator=generator)] = torch.tensor(_MASSIVE, dtype=x.dtype)
    return x.to(dtype)


def leave_room_for_stamp(x: Tensor) -> None:
    x[0, 1 : 1 + _stamp_length(x)] = 0


def stamp(x: Tensor, count: int) -> None:
    """Make an outlier input differ from all its earlier states, by too little to change the right answer.

    So remembering answers gains a kernel nothing, and every timed output can still be checked. The stamp is a Gray
    code, written in the zeros that `leave_room_for_stamp` made.
    """
    bit = (count & -count).bit_length() - 1
    if bit < _stamp_length(x):
        speck = 2.0**-24 if x.dtype == torch.float16 else 2.0**-60
        x[0, 1 + bit].fill_(speck * ((count ^ count >> 1) >> bit & 1))


def _stamp_length(x: Tensor) -> int:
    return min(16, x.shape[1] // 4)
