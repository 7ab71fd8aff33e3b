"""Intel's auto-round, which stores the tensors of the writer that its packing_format names."""

import re
from dataclasses import replace

from quantbench.checkpoints import containers
from quantbench.checkpoints.layouts import awq, compressed_tensors, fp8, gptq
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import FP8

_PATTERN_SIGNS = frozenset(r"*+?^$()[]{}|\\")


def _own_settings(module: Module) -> dict[str, object]:
    """extra_config lists a module by its name, or by a pattern."""
    extra = module.settings.get("extra_config") or {}
    patterns = (key for key in extra if _PATTERN_SIGNS & set(key) and re.search(key, module.name))
    own = extra.get(module.name if module.name in extra else next(patterns, None)) or {}
    defaults = {"sym": True, "group_size": 128, "data_type": "int"}
    return defaults | dict(module.settings) | {name: value for name, value in own.items() if value is not None}


def describe(module: Module) -> Stored:
    settings = _own_settings(module)
    data_type, bits = str(settings["data_type"]).lower(), settings.get("bits", 4)
    if data_type.startswith("mx_fp") and bits == 8:
        return containers.eight_bit(module, FP8, (1, 32))
    if data_type.startswith(("mx_fp", "nv_fp")) and bits == 4:
        return compressed_tensors.float4(module, 32 if data_type.startswith("mx") else 16)
    if data_type.startswith("fp") and bits == 8:
        return fp8.describe(replace(module, settings=settings))
    if data_type not in ("int", "int_sym", "int_asym"):
        raise module.unsupported(f"{bits}-bit weights of data_type {data_type!r}")
    # Older versions name the packing in `backend`.
    names = (str(settings.get(key) or "auto").lower() for key in ("packing_format", "backend"))
    packing = next((name for name in names if name != "auto"), "auto_round:auto_gptq")
    if "awq" in packing:
        return awq.describe(replace(module, settings=settings | {"version": "gemm"}))
    if not packing.startswith(("auto_round", "gptq", "auto_gptq")):
        raise module.unsupported(f"packing_format {packing!r}")
    version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
    return gptq.describe(replace(module, settings=settings | {"checkpoint_format": version}))
