"""One input with its right answer, and how far from that answer a kernel may be."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]  # the arguments of one call, each with a row for every token

WORST_OVER_RMS = 4


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel declares of its precision. The reference and the limits follow from it."""

    dtype: torch.dtype  # of the activations and the output
    activations: str | None = None


@dataclass(frozen=True)
class Limits:
    rms: float

    @property
    def worst(self) -> float:
        return WORST_OVER_RMS * self.rms


def derive_limits(arithmetic: Arithmetic, roundings: int, terms: int) -> Limits:
    """For a sum of so many terms that is rounded to the dtype so many times. docs/method.md derives them."""
    # One rounding errs by at most the unit roundoff, and by 0.42 of it in the mean square.
    rounding = 0.75 * _unit_roundoff(arithmetic.dtype) * math.sqrt(roundings)
    return Limits(math.hypot(rounding, 4 * _unit_roundoff(torch.float32) * math.sqrt(terms)))


def _unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Trial:
    inputs: Inputs
    dtype: torch.dtype  # of the output
    expected: Tensor  # float64 [M, ...]
    magnitude: Tensor  # float64, of the same shape: the size that each element's error is measured against
    limits: Limits
