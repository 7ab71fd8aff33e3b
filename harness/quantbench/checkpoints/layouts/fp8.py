"""quant_method "fp8" and "fbgemm_fp8": one scale for a tensor, a row or a block.

In DeepSeek's files and transformers', weight_scale_inv multiplies despite its name. In GPTQModel's, it divides.
"""

from dataclasses import replace

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.schemes import GRANULARITIES

_SCALES = (".weight_scale", ".scale", ".qscale_weight", ".weight_scale_inv")


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    scheme, scale = declared.scheme, next(filter(module.has, _SCALES), _SCALES[-1])
    # DeepSeek-V4's experts, which show what they are even where the config has no expert_dtype
    is_fp4 = module.info(".weight").dtype in ("I8", "F4") and module.info(scale).dtype in containers.EXPONENTS
    if is_fp4 or (scheme.base == "mxfp4" and module.info(".weight").dtype == "U8"):
        return containers.mxfp4(module, scale=scale)
    if scheme.base != "fp8":
        raise module.contradiction("is not in FP4, as expert_dtype says")
    if not declared.is_block_stated:
        has_rows = max(module.info(scale).shape, default=1) > 1
        scheme = replace(scheme, block=GRANULARITIES["channel" if has_rows else "tensor"])
    return containers.eight_bit(module, scheme, scale, divides=declared.scales_divide)
