"""One input with its right answer, and how far from that answer a kernel may be."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantbench.errors import InputError

Inputs = tuple[Tensor, ...]  # the arguments of one call, each with a row for every token

WORST_OVER_RMS = 4
ACCUMULATIONS = ("float32", "split", "float16")
ZERO_POINTS = ("exact", "premultiplied")

_MOST_PIECES = 32  # of a sum that is split
_TERMS_A_STEP = 16  # a tensor core adds this many before it rounds


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel declares of its precision. The reference and the limits follow from it."""

    dtype: torch.dtype  # of the activations and the output
    activations: str | None = None
    accumulate: str = ACCUMULATIONS[0]
    zero_points: str = ZERO_POINTS[0]

    def __post_init__(self) -> None:
        for name, choices in (("accumulate", ACCUMULATIONS), ("zero_points", ZERO_POINTS)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} cannot be {getattr(self, name)!r}: choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Limits:
    rms: float
    bias: float  # of a factor on the whole output, which no way of accumulating excuses

    @property
    def worst(self) -> float:
        return WORST_OVER_RMS * self.rms


def derive_limits(arithmetic: Arithmetic, roundings: int, terms: int) -> Limits:
    """For a sum of so many terms that is rounded to the dtype so many times. docs/method.md derives them."""
    plain = math.hypot(
        rounding_error(arithmetic.dtype, roundings), 4 * _unit_roundoff(torch.float32) * math.sqrt(terms)
    )
    steps = terms / _TERMS_A_STEP
    allowance = {
        "float32": 0.0,
        "split": rounding_error(arithmetic.dtype, min(steps, _MOST_PIECES)),
        "float16": rounding_error(torch.float16, steps + min(steps, _MOST_PIECES)),
    }
    return Limits(math.hypot(plain, allowance[arithmetic.accumulate]), plain)


def rounding_error(dtype: torch.dtype, roundings: float) -> float:
    # One rounding errs by at most the unit roundoff, and by 0.42 of it in the mean square.
    return 0.75 * _unit_roundoff(dtype) * math.sqrt(roundings)


def _unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Trial:
    inputs: Inputs
    dtype: torch.dtype  # of the output
    expected: Tensor  # float64 [M, ...]
    magnitude: Tensor  # float64, of the same shape: the size that each element's error is measured against
    limits: Limits
    variations: tuple["Trial", ...] = ()  # of the timed trial: see `Operands.variations`

    def repeated(self, rows: int) -> "Trial":
        """Its rows over and over, which needs no new reference."""
        taken = torch.arange(rows) % len(self.expected)
        inputs = tuple(each[taken] for each in self.inputs)
        return replace(self, inputs=inputs, expected=self.expected[taken], magnitude=self.magnitude[taken])
