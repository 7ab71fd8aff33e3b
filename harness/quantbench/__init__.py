"""Checked, honestly timed and gated benchmarks of quantized linear kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantbench.errors import InputError, Unsupported

if TYPE_CHECKING:
    from quantbench.checkpoints.checkpoint import open_checkpoint
    from quantbench.kernels.registry import kernel

__all__ = ["InputError", "Unsupported", "kernel", "open_checkpoint"]

# Resolved on first use, so that sizes and shapes can be read without importing torch.
_HOMES = {"open_checkpoint": "quantbench.checkpoints.checkpoint", "kernel": "quantbench.kernels.registry"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
