"""What our GPU kernels share before their launches: an engine's batch may be empty, or a slice of a wider tensor."""

from collections.abc import Callable

from torch import Tensor


def taking_any_rows(call: Callable[..., Tensor], operands: object) -> Callable[..., Tensor]:
    """It adds nothing to a graph whose input is contiguous."""
    width = getattr(operands, "out_features", None)  # of a linear layer. Any other output is as its first input

    def on_any_rows(x: Tensor, *others: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty((0, width) if width else x.shape)
        return call(x.contiguous(), *others)

    return on_any_rows
