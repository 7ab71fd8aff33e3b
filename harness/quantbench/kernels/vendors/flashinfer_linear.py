"""FlashInfer's FP4 products. Each of its back ends is a case of its own, so that a record says which one ran."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import nvfp4_factors, require_multiples, shared_scale, stacked
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.swizzle import swizzled_matrix
from quantbench.kernels.triton import token_steps
from quantbench.kernels.tuning import tuned_for_each_m

_BLACKWELL = ("sm100", "sm120")
_FOR_NVFP4, _FOR_MXFP4 = ["cutlass", "cudnn", "b12x"], ["cudnn", "b12x"]  # its back ends


def _product(layer: Linear, backend: str) -> Callable[..., Tensor]:
    """`mm_fp4`, with all but x's side given."""
    require_multiples(layer, k=32, n=32)
    mm_fp4, (major, minor) = import_module("flashinfer").mm_fp4, torch.cuda.get_device_capability()
    if not mm_fp4.is_backend_supported(backend, 10 * major + minor):
        raise Unsupported(f"FlashInfer has no {backend} back end for sm{major}{minor}")
    return partial(
        mm_fp4,
        b=stacked(layer, "codes").T,
        b_descale=swizzled_matrix(stacked(layer, "scales")).T,
        block_size=layer.parts[0].scheme.block[1],
        use_nvfp4=layer.format == "nvfp4",
        backend=backend,
    )


# FlashInfer asks for programmatic dependent launch wherever a GPU has it.
@kernel(formats=["nvfp4"], targets=_BLACKWELL, activations="nvfp4", params={"backend": _FOR_NVFP4}, overlaps=True)
def flashinfer_nvfp4(layer: Linear, backend: str) -> Call:
    flashinfer, product = import_module("flashinfer"), _product(layer, backend)
    global_scale, mend = shared_scale(layer, "global_scale")
    factors = nvfp4_factors(layer, global_scale)

    def call(x: Tensor) -> Tensor:
        inverse, alpha = factors(x)
        codes, scales = flashinfer.nvfp4_quantize(x, inverse)
        return mend(product(codes, a_descale=scales.view(torch.uint8), alpha=alpha, out_dtype=x.dtype))

    return tuned_for_each_m(call, flashinfer.autotune)


@kernel(formats=["mxfp4"], targets=_BLACKWELL, activations="mxfp4", params={"backend": _FOR_MXFP4}, overlaps=True)
def flashinfer_mxfp4(layer: Linear, backend: str) -> Call:
    steps, product = token_steps(), _product(layer, backend)
    alpha = stacked(layer, "scales").new_ones(1, dtype=torch.float32)

    def call(x: Tensor) -> Tensor:
        # FlashInfer's own quantizer rounds exponents up, which is not the arithmetic that "mxfp4" declares.
        tokens = steps.quantize_per_block(x, "mxfp4", order="swizzled")
        return product(tokens.values[0], a_descale=tokens.scales[0], alpha=alpha, out_dtype=x.dtype)

    return tuned_for_each_m(call, import_module("flashinfer").autotune)
