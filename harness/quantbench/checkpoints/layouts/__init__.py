"""One module per writer. Each describes a projection from its headers, and says how to load it."""

from collections.abc import Callable

from quantbench.checkpoints.layouts import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    ggml,
    gpt_oss,
    gptq,
    modelopt,
    own_int8,
    paroquant,
    quark,
)
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.settings import OWN_INT8

BY_QUANT_METHOD: dict[str, Callable[[Module], Stored]] = {
    "auto-round": auto_round.describe,
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fbgemm_fp8": fp8.describe,
    "fp8": fp8.describe,
    "gguf": ggml.describe,
    "gptq": gptq.describe,
    "modelopt": modelopt.describe,
    "mxfp4": gpt_oss.describe,
    "paroquant": paroquant.describe_int4,
    "paroquant_mxfp4": paroquant.describe_mxfp4,
    OWN_INT8: own_int8.describe,
    "quark": quark.describe,
}
