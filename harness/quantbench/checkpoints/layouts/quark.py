"""AMD Quark's MXFP4 export. Its pack_method "reorder" does not reorder 4-bit floats."""

from fnmatch import fnmatchcase

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored


def describe(module: Module) -> Stored:
    overrides = module.settings.get("layer_quant_config") or {}
    matching = (settings for pattern, settings in overrides.items() if fnmatchcase(module.name, pattern))
    weight = next(matching, module.settings["global_quant_config"])["weight"]
    kind = str(weight["dtype"]).lower(), weight.get("group_size"), str(weight.get("scale_format")).lower()
    if kind != ("fp4", 32, "e8m0"):
        raise module.unsupported("Quark's {} with group_size {} and scale_format {}".format(*kind))
    return containers.mxfp4(module)
