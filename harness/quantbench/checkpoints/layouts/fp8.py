"""quant_method "fp8": DeepSeek's block scales, or one scale per tensor."""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import FP8, GRANULARITIES


def describe(module: Module) -> Stored:
    size = module.settings.get("weight_block_size")
    block = containers.block_of(module, "weight_block_size", size) if size else GRANULARITIES["tensor"]
    # Despite its name, weight_scale_inv multiplies.
    scale = ".weight_scale" if module.has(".weight_scale") else ".weight_scale_inv"
    return containers.eight_bit(module, FP8, block, scale)
