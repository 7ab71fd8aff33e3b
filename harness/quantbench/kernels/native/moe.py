"""Our own CPU kernels for routed experts: all in one parallel region, or as a loop over the linear kernels."""

import torch

from quantbench.formats.linear import Linear
from quantbench.kernels.expert_loop import loop_over_experts
from quantbench.kernels.native.packed_experts import PackedExperts
from quantbench.kernels.native.packed_layer import PackedLayer
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.moe.layer import MoeLayer

# As the linear kernel of each format declares them.
_ACTIVATIONS = {
    "fp8": None,
    "int4": "int8/group",
    "mxfp4": "int8/32",
    "nvfp4": "int8/16",
    "paro_int4": "int8/group",
    "paro_mxfp4": "int8/32",
}


def _linear(layer: Linear) -> Call:
    packed = PackedLayer(layer)
    return lambda x: packed.multiply(packed.encode(x))


def _register(name: str, activations: str | None) -> None:
    def fused(layer: MoeLayer) -> Call:
        return PackedExperts(layer)

    def loop(layer: MoeLayer) -> Call:
        return loop_over_experts(layer, _linear)

    fused.__name__, loop.__name__ = f"native_moe_{name}", f"native_moe_loop_{name}"
    for function in (fused, loop):
        kernel(op="moe", formats=[name], targets=[CPU], dtype=torch.float32, activations=activations)(function)


for _name, _activations in _ACTIVATIONS.items():
    _register(_name, _activations)
