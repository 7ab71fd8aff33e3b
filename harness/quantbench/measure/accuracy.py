"""Kernel error: how far an output is from the float64 product of the same operands, and how far it may be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.formats.linear import Linear
from quantbench.formats.weight import as_blocks

_ENERGY_BLOCK = (1, 16)
_ROUNDINGS = 4  # of the weight, its scale, a partial sum and the output
_WORST_OVER_RMS = 4


@dataclass(frozen=True)
class Limits:
    rms: float
    worst: float


def limits_for(dtype: torch.dtype, layer: Linear) -> Limits:
    """From the dtype and the depth of the arithmetic alone: docs/method.md derives them."""
    roundings = _ROUNDINGS
    if rotation := layer.parts[0].rotation:
        roundings += 2 * (rotation.rounds + 1)  # factor and result, for the channel scales and for each round
    # One rounding errs by at most the unit roundoff, and by 0.42 of it in the mean square.
    rounding = 0.75 * _unit_roundoff(dtype) * math.sqrt(roundings)
    accumulation = 4 * _unit_roundoff(torch.float32) * math.sqrt(layer.in_features)
    rms = math.hypot(rounding, accumulation)
    return Limits(rms, _WORST_OVER_RMS * rms)


def _unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Trial:
    """One input with its right answer."""

    x: Tensor  # [M, K], in the kernel's dtype
    expected: Tensor  # float64 [M, N]
    magnitude: Tensor  # float64 [M, N]: the size that each element's error is measured against
    limits: Limits

    def check(self, output: object, when: str = "on one input") -> float:
        """The relative L2 error. Raises KernelFault, with where the error sits, if it is past a limit."""
        wanted = f"{self.x.dtype} {list(self.expected.shape)}"
        found = f"{output.dtype} {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        if not isinstance(output, Tensor) or found != wanted:
            raise KernelFault(f"wrong result {when}: the kernel returned {found}, not {wanted}")
        output = output.detach().cpu().double()
        if not (is_finite := output.isfinite()).all():
            raise KernelFault(f"wrong result {when}: NaN or infinity in {_locate(~is_finite)}")

        difference = output - self.expected
        error = (difference / self.magnitude).abs()
        rms, worst = float(error.square().mean().sqrt()), float(error.max())
        # The mean over a few elements scatters more; for a single one, the two limits meet.
        rms_limit = self.limits.rms * (1 + (_WORST_OVER_RMS - 1) / math.sqrt(error.numel()))
        size = float(self.expected.norm())
        relative = float(difference.norm()) / size if size else 0.0
        gain, gain_limit = self._gain(difference)
        if rms <= rms_limit and worst <= self.limits.worst and abs(gain - 1) <= gain_limit:
            return relative

        row, column = divmod(int(error.argmax()), error.shape[1])
        is_gain = (output - gain * self.expected).norm() < difference.norm() / 3
        is_wrong = error >= min(worst, self.limits.worst if worst > self.limits.worst else rms_limit)
        raise KernelFault(
            f"wrong result {when}: error {rms:.2g} (limit {rms_limit:.2g}), worst element {worst:.2g} "
            f"(limit {self.limits.worst:.2g}), relative L2 {relative:.2g}\n"
            f"it sits in {_locate(is_wrong)}\n"
            f"worst at [{row}, {column}]: got {output[row, column]:.6g}, expected {self.expected[row, column]:.6g}"
            + (f"\nthe output is {gain:.4g} times the reference" if is_gain or abs(gain - 1) > gain_limit else "")
        )

    def _gain(self, difference: Tensor) -> tuple[float, float]:
        """The factor by which the output follows the reference, and how far from 1 roundings could put it."""
        signal = self.expected / self.magnitude
        power = float(signal.square().sum())
        if not power:
            return 1.0, 0.0
        gain = 1 + float((signal * difference / self.magnitude).sum()) / power
        # Roundings average out over columns. They need not over rows, which share their weights.
        return gain, self.limits.rms + self.limits.worst * math.sqrt(len(signal) / power)


def make_trials(layer: Linear, inputs: Sequence[Tensor], activations: str | None) -> list[Trial]:
    """Decodes the layer once for all inputs, a few rows at a time."""
    products, energies = [], []
    for part in layer.parts:
        operand = torch.cat([part.operand(x, activations) for x in inputs])
        operand_energy = _Energy(operand)
        for _, chunk in part.weight.row_chunks():
            weight = chunk.decode()
            products.append(operand @ weight.double().T)
            energies.append(operand_energy.of_terms_with(_Energy(chunk.term_sizes(weight))))
    expected, energy = torch.cat(products, dim=1), torch.cat(energies, dim=1)
    # Rounding the output errs in proportion to the sum; rounding its terms, to their own size, even if they cancel.
    # Below the dtype's smallest normal number, errors stop shrinking.
    dtype = inputs[0].dtype
    magnitude = energy.addcmul_(expected, expected).div_(2).sqrt_().clamp_(min=torch.finfo(dtype).tiny)
    rows, limits = [len(x) for x in inputs], limits_for(dtype, layer)
    return [Trial(*each, limits) for each in zip(inputs, expected.split(rows), magnitude.split(rows), strict=True)]


class _Energy:
    """The squares of an operand [R, K], in float32 and over those of each row's largest, so that none overflows."""

    def __init__(self, values: Tensor) -> None:
        least, most = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        largest = torch.maximum(most, -least).clamp_(min=torch.finfo(values.dtype).tiny)
        self.unit = largest.double().square()  # [R, 1]
        self.squares = (values / largest).float().square_()
        self.by_block = as_blocks(self.squares, _ENERGY_BLOCK)[:, 0].sum(-1)  # [R, K/16]

    def of_terms_with(self, weight: "_Energy") -> Tensor:
        """float64 [M, N]: the sum of (x * w)^2 along K.

        A rotated x errs by the size of its neighbours even where it is small itself, so the sum is never taken
        below what the mean squares of each block give.
        """
        by_block = self.by_block @ weight.by_block.T / _ENERGY_BLOCK[1]
        return torch.maximum(self.squares @ weight.squares.T, by_block) * self.unit * weight.unit.T


def _locate(is_wrong: Tensor) -> str:
    return f"{_spans('rows', is_wrong.any(1))} and {_spans('columns', is_wrong.any(0))}"


def _spans(noun: str, is_wrong: Tensor) -> str:
    indices = is_wrong.nonzero().flatten().tolist()
    if len(indices) == len(is_wrong):
        return f"all {noun} (0-{indices[-1]})"
    members = set(indices)
    runs = list(
        zip((i for i in indices if i - 1 not in members), (i for i in indices if i + 1 not in members), strict=True)
    )
    listed = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
    where = listed if len(runs) <= 6 else f"scattered over {indices[0]}-{indices[-1]}"
    return f"{noun} {where} ({len(indices)} of {len(is_wrong)})"
