"""Checked, honestly timed and gated benchmarks of quantized linear kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantbench.errors import HazardWarning, InputError, Unsupported

if TYPE_CHECKING:
    from quantbench.checkpoints.checkpoint import open_checkpoint
    from quantbench.kernels.nvrtc.kernel import cuda_kernel
    from quantbench.kernels.registry import kernel
    from quantbench.models.language.int8 import quantize_torch
    from quantbench.models.language.int8_files import load_quantized_torch
    from quantbench.models.language.nvfp4 import quantize_nvfp4
    from quantbench.models.onnx.check import check_onnx
    from quantbench.models.onnx.pipeline import quantize_onnx
    from quantbench.runner.api.accuracy import assert_accurate, assert_product_accurate
    from quantbench.runner.api.timing import time_call

__all__ = [
    "HazardWarning",
    "InputError",
    "Unsupported",
    "assert_accurate",
    "assert_product_accurate",
    "check_onnx",
    "cuda_kernel",
    "kernel",
    "load_quantized_torch",
    "open_checkpoint",
    "quantize_nvfp4",
    "quantize_onnx",
    "quantize_torch",
    "time_call",
]

# Resolved on first use, so that sizes and shapes can be read without importing torch.
_HOMES = {
    "assert_accurate": "quantbench.runner.api.accuracy",
    "assert_product_accurate": "quantbench.runner.api.accuracy",
    "time_call": "quantbench.runner.api.timing",
    "open_checkpoint": "quantbench.checkpoints.checkpoint",
    "cuda_kernel": "quantbench.kernels.nvrtc.kernel",
    "kernel": "quantbench.kernels.registry",
    "quantize_torch": "quantbench.models.language.int8",
    "load_quantized_torch": "quantbench.models.language.int8_files",
    "quantize_nvfp4": "quantbench.models.language.nvfp4",
    "quantize_onnx": "quantbench.models.onnx.pipeline",
    "check_onnx": "quantbench.models.onnx.check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
