"""The right answer of a linear layer, the size that errors are measured against, and the limits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear
from quantbench.formats.weight import as_blocks
from quantbench.operations.trial import Arithmetic, Limits, Trial, derive_limits, rounding_error

_ENERGY_BLOCK = (1, 16)
_ROUNDINGS = 4  # of the weight, its scale, a partial sum and the output
OFFSET_ROUNDINGS = 2  # of zero * scale, and of the code * scale that it cancels


def limits_for(layer: Linear, arithmetic: Arithmetic) -> Limits:
    roundings = _ROUNDINGS
    if rotation := layer.parts[0].rotation:
        roundings += 2 * (rotation.rounds + 1)  # factor and result, for the channel scales and for each round
    return derive_limits(arithmetic, roundings, layer.in_features)


def make_trials(layer: Linear, inputs: Sequence[Tensor], arithmetic: Arithmetic) -> list[Trial]:
    """Decodes the layer once for all inputs, a few rows at a time."""
    products, energies, limits = [], [], limits_for(layer, arithmetic)
    # Offsets are rounded twice and no more, so they count for that share of the limit. `magnitude` halves their energy.
    offset_share = math.sqrt(2) * rounding_error(arithmetic.dtype, OFFSET_ROUNDINGS) / limits.rms
    for part in layer.parts:
        operands, surpluses = zip(*(part.operand_and_surplus(x, arithmetic.activations) for x in inputs), strict=True)
        operand, surplus = torch.cat(operands), None if surpluses[0] is None else torch.cat(surpluses)
        operand_energy = _Energy(operand)
        for chunk, weight, product in part.products(operand, surplus):
            products.append(product)
            sizes = chunk.term_sizes(weight)
            if arithmetic.zero_points == "premultiplied" and isinstance(chunk, Int4Weight):
                sizes = torch.hypot(sizes, chunk.offsets() * offset_share)
            energies.append(operand_energy.of_terms_with(_Energy(sizes)))
    expected, energy = torch.cat(products, dim=1), torch.cat(energies, dim=1)
    # Rounding the output errs in proportion to the sum; rounding its terms, to their own size, even if they cancel.
    # Below the dtype's smallest normal number, errors stop shrinking.
    magnitude = energy.addcmul_(expected, expected).div_(2).sqrt_().clamp_(min=torch.finfo(arithmetic.dtype).tiny)
    rows = [len(x) for x in inputs]
    pieces = zip(inputs, expected.split(rows), magnitude.split(rows), strict=True)
    return [Trial((x,), arithmetic.dtype, answer, size, limits) for x, answer, size in pieces]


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
