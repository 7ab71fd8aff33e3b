"""quant_method "fp8" and "fbgemm_fp8": one scale for a tensor, a row or a block.

In DeepSeek's files and transformers', weight_scale_inv multiplies despite its name. In GPTQModel's, it divides.
"""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import FP8, GRANULARITIES

_SCALES = (".weight_scale", ".scale", ".qscale_weight", ".weight_scale_inv")


def describe(module: Module) -> Stored:
    module = module.under_dynamic_rules()
    settings, scale = module.settings, next(filter(module.has, _SCALES), _SCALES[-1])
    if (scale_format := str(settings.get("scale_fmt") or "float").lower()) not in ("float", "ue8m0", "e8m0"):
        raise module.unsupported(f"scale_fmt {scale_format!r}")
    if module.info(".weight").dtype in ("I8", "F4") and module.info(scale).dtype in containers.EXPONENTS:
        return containers.mxfp4(module, scale=scale)  # DeepSeek-V4's experts
    method, semantics = settings.get("weight_scale_method"), settings.get("weight_scale_semantics")
    if semantics and str(semantics).strip().lower() != "inverse":
        raise module.unsupported(f"weight_scale_semantics {semantics!r}")
    return containers.eight_bit(module, FP8, _block(module, scale), scale, divides=bool(method or semantics))


def _block(module: Module, scale: str) -> tuple[int, int]:
    size = module.settings.get("weight_block_size")
    method = str(module.settings.get("weight_scale_method") or "").strip().lower()
    if method == "block" or (size and not method):
        return containers.block_of(module, "weight_block_size", size)
    if method not in ("", "row", "tensor"):
        raise module.unsupported(f"weight_scale_method {method!r}")
    has_rows = max(module.info(scale).shape, default=1) > 1
    return GRANULARITIES["channel" if method == "row" or (has_rows and not method) else "tensor"]
