"""NVIDIA ModelOpt's Hugging Face export, with one algorithm for the model or one for each module."""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import FP8, GRANULARITIES

_FP8_GRANULARITY = {"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "channel", "FP8_PB_WO": "block"}


def _algorithm(module: Module) -> str:
    algorithm = str(module.settings["quant_algo"]).upper()
    if algorithm != "MIXED_PRECISION":
        return algorithm
    # Experts may be listed by the module that holds them.
    name, listed = module.name, module.settings["quantized_layers"]
    while name and name not in listed:
        name = name.rpartition(".")[0]
    if not name:
        raise module.contradiction("is quantized but not among the quantized_layers")
    return str(listed[name]["quant_algo"]).upper()


def describe(module: Module) -> Stored:
    algorithm = _algorithm(module)
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return containers.nvfp4(module, ".weight", ".weight_scale_2", ".input_scale", to_multiplier=lambda same: same)
    if algorithm == "MXFP4":
        return containers.mxfp4(module)
    if algorithm in _FP8_GRANULARITY:
        return containers.eight_bit(module, FP8, GRANULARITIES[_FP8_GRANULARITY[algorithm]])
    raise module.unsupported(f"quant_algo {algorithm}")
