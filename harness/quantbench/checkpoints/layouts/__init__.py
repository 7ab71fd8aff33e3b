"""One module per way of storing tensors. Each describes a projection from its headers, and says how to load it."""

from collections.abc import Callable

from quantbench.checkpoints.layouts import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt, own_int8, paroquant
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.checkpoints.quantization.writers import OWN_INT8

LAYOUTS: dict[str, Callable[[Module, ModuleQuantization], Stored]] = {
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fp8": fp8.describe,
    "gpt-oss": gpt_oss.describe,
    "gptq": gptq.describe,
    "modelopt": modelopt.describe,
    "paroquant": paroquant.describe,
    OWN_INT8: own_int8.describe,
}
