"""For libraries that time an untuned default unless they are first called inside their own tuner."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from quantbench.kernels.registry import Call


def tuned_for_each_m(call: Call, tuning: Callable[[], AbstractContextManager]) -> Call:
    """The first call at each M runs inside `tuning()`. That one is never timed, nor captured in a graph."""
    tuned: set[int] = set()

    def tuned_call(x: Tensor) -> Tensor:
        if len(x) not in tuned:
            with tuning():
                call(x)
            tuned.add(len(x))
        return call(x)

    return tuned_call
