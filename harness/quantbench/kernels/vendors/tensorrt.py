"""TensorRT-LLM's NVFP4 operators. Written against its source, and never run."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import nvfp4_input_scales
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.swizzle import swizzle_scales
from quantbench.kernels.tuning import tuned_for_each_m

_ALIGNMENT = 32
_BLOCK = 16


def _operators_and_tuner() -> tuple[Any, Callable]:
    autotuner = import_module("tensorrt_llm._torch.autotuner")  # the package registers the operators
    return torch.ops.trtllm, autotuner.autotune


@kernel(formats=["nvfp4"], targets=["sm100", "sm120"], activations="nvfp4")
def trtllm_nvfp4(layer: Linear) -> Call:
    (operators, autotune), input_scales = _operators_and_tuner(), nvfp4_input_scales(layer)
    # One call takes one global scale, so parts are joined only if theirs agree, as an export's do.
    weights: list[Any] = [part.weight for part in layer.parts]
    scalars = {(float(w.global_scale), w.input_scale is None or float(w.input_scale)) for w in weights}
    calls = []
    for joined in [weights] if len(scalars) == 1 else [[weight] for weight in weights]:
        codes = torch.cat([weight.codes for weight in joined])
        if layer.in_features % _ALIGNMENT or len(codes) % _ALIGNMENT:
            raise Unsupported(f"needs K and N to be multiples of {_ALIGNMENT}")
        scales = swizzle_scales(torch.cat([weight.scales.view(torch.uint8) for weight in joined]))
        calls.append((codes, scales, joined[0].global_scale))

    def factors(x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each call: what x is multiplied by before it is quantized, and alpha, which undoes both global scales."""
        by_call = input_scales(x)[: len(calls)].expand(len(calls)).split(1)
        return [(1 / scale, scale * global_scale) for scale, (_, _, global_scale) in zip(by_call, calls, strict=True)]

    is_static = all(weight.input_scale is not None for weight in weights)
    fixed = factors(weights[0].input_scale) if is_static else None

    def call(x: Tensor) -> Tensor:
        outputs = []
        for (codes, scales, _), (inverse, alpha) in zip(calls, fixed or factors(x), strict=True):
            x_codes, x_scales = operators.fp4_quantize(x, inverse, _BLOCK, False)
            # Only these six: the arguments after them differ between releases.
            outputs.append(operators.nvfp4_gemm(x_codes, codes, x_scales, scales, alpha, x.dtype))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    return tuned_for_each_m(call, autotune)
