"""Keeping x off the rounding boundaries of a declared quantizer."""

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.activations import FLOAT32_DOUBT, SummingQuantizer, quantizer_named
from quantbench.formats.linear import Linear, Part

_MOST_NUDGES = 500
_MANY = 8


def settle(x: Tensor, layer: Linear, activations: str | None, generator: torch.Generator) -> Tensor:
    """Nudge x until no activation sits on a rounding boundary of the declared quantizer.

    There, x / scale and x * (1 / scale) give different codes and both are right. Avoiding such values lets the
    limit stay as tight as it is without quantization.
    """
    if activations is None:
        return x
    quantizer = quantizer_named(activations)
    if isinstance(quantizer, SummingQuantizer) and layer.format == "paro_int4":
        # A rotation errs by the size of its whole group, which can be more than the step of a sum that cancels.
        raise Unsupported(f"{activations} cannot be checked after a rotation: declare int8/32:fp16, and sum the codes")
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
