"""Holding a kernel to its word that it does not overlap the call before it, which no timer can see."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from quantbench.errors import KernelFault

_is_forbidden = ContextVar("is_overlap_forbidden", default=False)


def without_overlap(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def watched(*inputs: object, **options: object) -> Tensor:
        before = _is_forbidden.set(True)
        try:
            return call(*inputs, **options)
        finally:
            _is_forbidden.reset(before)

    return watched


def require_declared_overlap(function: str) -> None:
    if _is_forbidden.get():
        raise KernelFault(
            f"{function} is launched to overlap the call before it, so its time is no plain one: "
            "add overlaps=True to @quantbench.kernel"
        )
