"""One module per writer. Each describes a projection from its headers, and says how to load it."""

from collections.abc import Callable

from quantbench.checkpoints.layouts import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt, paroquant, quark
from quantbench.checkpoints.module import Module, Stored

BY_QUANT_METHOD: dict[str, Callable[[Module], Stored]] = {
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fp8": fp8.describe,
    "gptq": gptq.describe,
    "modelopt": modelopt.describe,
    "mxfp4": gpt_oss.describe,
    "paroquant": paroquant.describe_int4,
    "paroquant_mxfp4": paroquant.describe_mxfp4,
    "quark": quark.describe,
}
