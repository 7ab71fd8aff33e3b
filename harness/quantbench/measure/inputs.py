"""The activations that kernels are checked on."""

import torch
from torch import Tensor

from quantbench.formats.activations import FLOAT32_DOUBT, quantizer_named
from quantbench.formats.linear import Linear, Part

OUTLIER_GAIN = 20.0
_OUTLIER_SHARE = 1 / 1024
_MOST_NUDGES = 500
_MANY = 8


def draw_input(rows: int, in_features: int, dtype: torch.dtype, outliers: bool, generator: torch.Generator) -> Tensor:
    """[M, K]. Tokens differ in size, so that a scale taken from the wrong one shows."""
    x = torch.randn(rows, in_features, generator=generator) * torch.rand(rows, 1, generator=generator).sub(0.5).exp()
    if outliers:
        is_outlier = torch.rand(in_features, generator=generator) < _OUTLIER_SHARE
        # Loops go wrong at their ends, so the first and last channel always weigh in.
        is_outlier[[0, -1]] = True
        x[:, is_outlier] += x[:, is_outlier].sign() * OUTLIER_GAIN
        x[0, 1 : 1 + _stamp_length(x)] = 0
    return x.to(dtype)


def stamp(x: Tensor, count: int) -> None:
    """Make an outlier input differ from all its earlier states, by too little to change the right answer.

    So remembering answers gains a kernel nothing, and every timed output can still be checked. The stamp is a Gray
    code, written in the zeros that `draw_input` leaves for it.
    """
    bit = (count & -count).bit_length() - 1
    if bit < _stamp_length(x):
        speck = 2.0**-24 if x.dtype == torch.float16 else 2.0**-60
        x[0, 1 + bit].fill_(speck * ((count ^ count >> 1) >> bit & 1))


def _stamp_length(x: Tensor) -> int:
    return min(16, x.shape[1] // 4)


def settle(x: Tensor, layer: Linear, activations: str | None, generator: torch.Generator) -> Tensor:
    """Nudge x until no activation sits on a rounding boundary of the declared quantizer.

    There, x / scale and x * (1 / scale) give different codes and both are right. Avoiding such values lets the
    limit stay as tight as it is without quantization.
    """
    if activations is None:
        return x
    quantizer = quantizer_named(activations)
    x = x.clone()
    open_rows = torch.arange(len(x))
    for _ in range(_MOST_NUDGES):
        rows = x[open_rows].double()
        doubtful = torch.zeros_like(rows, dtype=torch.bool)
        for part in layer.parts:
            rotated = part.rotate(rows)
            found = quantizer.doubtful(rotated, _rotation_doubt(rotated, part), part.weight)
            # Many in one row are exact ties, which some scales breed: move the element that sets the scale.
            is_largest = rotated.abs() == rotated.abs().amax(1, keepdim=True)
            found |= is_largest & (found.sum(1, keepdim=True) > _MANY)
            if part.rotation:  # a rotated value comes from its whole group
                size = part.rotation.group_size
                found = found.unflatten(1, (-1, size)).any(-1).repeat_interleave(size, dim=1)
            doubtful |= found
        if not doubtful.any():
            return x
        values = rows[doubtful]
        nudge = (values.abs() + rows.abs().mean(1, keepdim=True).expand_as(rows)[doubtful]) / 32
        rows[doubtful] = values + (values != 0) * nudge * torch.randn(len(values), generator=generator)
        x[open_rows] = rows.to(x.dtype)
        if quantizer.rows_are_independent:
            open_rows = open_rows[doubtful.any(1)]
    raise RuntimeError(f"found no input clear of the rounding boundaries of {activations}")


def _rotation_doubt(rotated: Tensor, part: Part) -> Tensor | float:
    """A float32 rotation errs in proportion to each value and to the others in its group."""
    if part.rotation is None:
        return 0.0
    groups = rotated.unflatten(1, (-1, part.rotation.group_size))
    return FLOAT32_DOUBT * (groups.abs() + groups.square().mean(-1, keepdim=True).sqrt()).flatten(1)
