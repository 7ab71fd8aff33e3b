"""AMD Quark's MXFP4, FP8 and INT8 exports. Its pack_method "reorder" does not reorder these."""

from fnmatch import fnmatchcase

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import FP8, GRANULARITIES, INT8

_EIGHT_BIT = {"fp8_e4m3": FP8, "int8": INT8}


def describe(module: Module) -> Stored:
    settings = module.settings
    by_name = (settings.get("layer_quant_config") or {}).items()
    matching = (layer for pattern, layer in by_name if fnmatchcase(module.name, pattern))
    by_class = (settings.get("layer_type_quant_config") or {}).get("Linear")
    weight = next(matching, by_class or settings["global_quant_config"])["weight"]
    if isinstance(weight, list):
        raise module.unsupported("Quark's quantization in several steps")
    dtype, granularity = str(weight["dtype"]).lower(), str(weight.get("qscheme")).lower().removeprefix("per_")
    if dtype in _EIGHT_BIT and granularity == "block":
        block = containers.block_of(module, "block_size", weight.get("block_size"))
        return containers.eight_bit(module, _EIGHT_BIT[dtype], block)
    if dtype in _EIGHT_BIT and (granularity == "tensor" or (granularity == "channel" and not weight.get("ch_axis"))):
        return containers.eight_bit(module, _EIGHT_BIT[dtype], GRANULARITIES[granularity])
    kind = dtype, weight.get("group_size"), str(weight.get("scale_format")).lower()
    if kind != ("fp4", 32, "e8m0"):
        raise module.unsupported("Quark's {} with group_size {} and scale_format {}".format(*kind))
    return containers.mxfp4(module)
