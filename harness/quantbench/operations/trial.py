"""One input with its right answer, and how far from that answer a kernel may be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantbench.errors import InputError

Inputs = tuple[Tensor, ...]  # the arguments of one call, each with a row for every token

LARGEST_DECODE_BATCH = 256  # a larger M is called prefill
WORST_OVER_RMS = 4
ACCUMULATIONS = ("float32", "split", "float16", "fp8_fast")
ZERO_POINTS = ("exact", "premultiplied")
TERMS_A_STEP = 16  # a tensor core adds this many before it rounds

_MOST_PIECES = 32  # of a sum that is split
_FAST_FP8_UNIT = 2.0**-13  # Ada's and Hopper's FP8 products keep 13 bits below the running sum's first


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
    bias: float  # of a factor on the whole output, which no random rounding excuses

    @property
    def worst(self) -> float:
        return WORST_OVER_RMS * self.rms


def derive_limits(arithmetic: Arithmetic, roundings: int, terms: int) -> Limits:
    """For a sum of so many terms that is rounded to the dtype so many times. See docs/how-it-works/accuracy.md."""
    of_float32_sums = 4 * _unit_roundoff(torch.float32) * math.sqrt(terms)
    plain = math.hypot(rounding_error(arithmetic.dtype, roundings), of_float32_sums)
    steps = terms / TERMS_A_STEP
    allowance = {
        "float32": 0.0,
        "split": rounding_error(arithmetic.dtype, min(steps, _MOST_PIECES)),
        "float16": rounding_error(torch.float16, steps + min(steps, _MOST_PIECES)),
        "fp8_fast": fast_fp8_error(terms),
    }
    # A term that is cut towards zero loses half a unit. The terms' sizes add up to at most sqrt(terms) of their norm,
    # and the running sum averages half of that norm.
    shrinkage = _FAST_FP8_UNIT / 4 * math.sqrt(terms) if arithmetic.accumulate == "fp8_fast" else 0.0
    return Limits(math.hypot(plain, allowance[arithmetic.accumulate]), math.hypot(plain, shrinkage))


def fast_fp8_error(terms: int) -> float:
    # Every term is cut at the running sum's last bit, so it errs evenly between zero and that unit.
    return _FAST_FP8_UNIT * math.sqrt(terms / 3)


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
    # A long input that repeats its rows keeps each answer once. This is then int64 [M]: each row's in `expected`.
    expected_rows: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.expected if self.expected_rows is None else self.expected_rows)

    @property
    def can_be_held(self) -> bool:
        """Its answer, in the kernel's dtype."""
        return bool(self.magnitude.max() <= torch.finfo(self.dtype).max / 4)

    def repeated(self, rows: int) -> "Trial":
        """Its rows over and over, which needs no new reference."""
        return self._of_rows(torch.arange(rows) % self.rows)

    def shuffled(self, rows: int, generator: torch.Generator) -> "Trial":
        """Its rows, and then the same in a new order each time, so that no tile of rows can pass for another."""
        orders = [torch.randperm(self.rows, generator=generator) for _ in range(rows // self.rows)]
        return self._of_rows(torch.cat([torch.arange(self.rows), *orders])[:rows])

    def blocks(self, rows: int) -> Iterator["Trial"]:
        """The answers of a trial with `expected_rows`, so many rows at a time."""
        assert self.expected_rows is not None
        for taken in self.expected_rows.split(rows):
            yield Trial((), self.dtype, self.expected[taken], self.magnitude[taken], self.limits)

    def on(self, device: torch.device) -> "Trial":
        """With its answers where the outputs are. Its inputs stay on the CPU."""
        return replace(
            self,
            expected=self.expected.to(device),
            magnitude=self.magnitude.to(device),
            variations=tuple(variation.on(device) for variation in self.variations),
            expected_rows=None if self.expected_rows is None else self.expected_rows.to(device),
        )

    def _of_rows(self, taken: Tensor) -> "Trial":
        variations = tuple(variation._of_rows(taken) for variation in self.variations)
        trial = replace(self, inputs=tuple(tensor[taken] for tensor in self.inputs), variations=variations)
        if self.expected_rows is not None:
            taken = self.expected_rows[taken]
        if len(taken) > LARGEST_DECODE_BATCH:
            return replace(trial, expected_rows=taken)
        expected, magnitude = self.expected[taken], self.magnitude[taken]
        return replace(trial, expected=expected, magnitude=magnitude, expected_rows=None)
