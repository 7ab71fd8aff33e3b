"""All experts in one FP8 tensor, as in Qwen3-VL: `<projection>` [E, K, N] and `<projection>_scale_inv` by block.

transformers saves both the other way round, as [E, N, K].
"""

from dataclasses import replace

from quantbench.checkpoints.layouts.plain import is_transposed
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.fp8 import Fp8Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import FP8, blocks_along


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    dtype = module.info("").dtype
    if dtype != "F8_E4M3" or not module.has("_scale_inv"):
        raise module.unsupported(f"one {dtype} tensor for all experts, without FP8 block scales")
    if module.expert is None:
        raise module.error("holds all experts, each with scales of its own: name one, as in experts.0.down_proj")
    if not declared.is_block_stated or declared.scheme.base != "fp8":
        raise module.contradiction("has FP8 block scales")
    block = declared.scheme.block
    step = -1 if is_transposed(module) else 1
    experts, *sizes = module.expect("", ["F8_E4M3"], (None, None, None))
    n, k = sizes[::step]
    module.expect("_scale_inv", FLOATS, (experts, *(blocks_along(n, block[0]), blocks_along(k, block[1]))[::step]))
    scheme = replace(FP8, block=block)

    def load() -> Part:
        codes, scales = module.load(""), module.load_finite("_scale_inv")
        module.require_finite("its weights", bool(codes.float().isfinite().all()))
        if step < 0:
            codes, scales = codes.T.contiguous(), scales.T.contiguous()
        return Part(Fp8Weight(scheme=scheme, codes=codes, scales=scales))

    return Stored(scheme, (n, k), load)
