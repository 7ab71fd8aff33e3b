"""Our own CPU kernels for routed experts: all in one parallel region, or as a loop over the linear kernels."""

import torch

from quantbench.kernels.expert_loop import loop_over_experts
from quantbench.kernels.native.packed_experts import PackedExperts
from quantbench.kernels.native.packed_layer import encode_and_multiply
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.moe.layer import MoeLayer


@kernel(op="moe", formats=["fp8"], targets=[CPU], dtype=torch.float32)
def native_moe_fp8(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["fp8"], targets=[CPU], dtype=torch.float32)
def native_moe_loop_fp8(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)


@kernel(op="moe", formats=["int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def native_moe_int4(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def native_moe_loop_int4(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)


@kernel(op="moe", formats=["mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32")
def native_moe_mxfp4(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32")
def native_moe_loop_mxfp4(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)


@kernel(op="moe", formats=["nvfp4"], targets=[CPU], dtype=torch.float32, activations="int8/16")
def native_moe_nvfp4(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["nvfp4"], targets=[CPU], dtype=torch.float32, activations="int8/16")
def native_moe_loop_nvfp4(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)


@kernel(op="moe", formats=["paro_int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def native_moe_paro_int4(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["paro_int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def native_moe_loop_paro_int4(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)


@kernel(op="moe", formats=["paro_mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32")
def native_moe_paro_mxfp4(layer: MoeLayer) -> Call:
    return PackedExperts(layer)


@kernel(op="moe", formats=["paro_mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32")
def native_moe_loop_paro_mxfp4(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, encode_and_multiply)
