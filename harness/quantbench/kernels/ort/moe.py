"""ONNX Runtime's QMoE. Its tensors are MatMulNBits', stacked by expert, with gate and up in alternate rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.ort.linear import (
    INT8_COMPUTE,
    block_size,
    nbits4_initializers,
    nbits8_initializers,
    one_node_session,
)
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.moe.layer import GPT_OSS_ALPHA, GPT_OSS_LIMIT, MoeLayer

_MOST_BYTES = 2**30  # a model is one protobuf message, which is copied several times as it is built and loaded
_INTERLEAVED = 1
_SWIGLU = {
    "silu": {"activation_alpha": 1.0, "activation_beta": 0.0},
    "gpt_oss": {"activation_alpha": GPT_OSS_ALPHA, "activation_beta": 1.0, "swiglu_limit": GPT_OSS_LIMIT},
}
_INPUTS = (
    *("x", "routing", "gate_up_B", "gate_up_scales", "gate_up_bias", "down_B", "down_scales", "down_bias"),
    *("", "", "", "gate_up_zeros", "down_zeros", "", "routing"),  # it chooses by one routing, and weighs by the other
)


@kernel(op="moe", formats=["int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def ort_qmoe4(layer: MoeLayer) -> Call:
    return _qmoe(layer, 4, nbits4_initializers)


@kernel(op="moe", formats=["int8"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def ort_qmoe8(layer: MoeLayer) -> Call:
    return _qmoe(layer, 8, nbits8_initializers)


def _qmoe(layer: MoeLayer, bits: int, initializers_of: Callable[[Linear], dict[str, Tensor]]) -> Call:
    first, count = layer.experts[0], len(layer.experts)
    _require_a_recent_qmoe()
    if layer.activation not in _SWIGLU:
        raise Unsupported(f"has no {layer.activation} on a CPU")
    if (block := block_size(first.gate_up)) != block_size(first.down):
        raise Unsupported("needs H and I to take blocks of one size")
    if count * first.stored_bytes > _MOST_BYTES:
        raise Unsupported("is given at most 1 GiB of experts")

    initializers = {}
    for name, bias in zip(("gate_up", "down"), layer.stacked_biases(), strict=True):
        by_expert = [initializers_of(getattr(expert, name)) for expert in layer.experts]
        tensors = {key: torch.stack([own[key].flatten(1) for own in by_expert]) for key in by_expert[0]}
        for key, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
            if name == "gate_up":  # from halves to alternate rows
                tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
            initializers[f"{name}_{key}"] = tensor
    widths = {"x": layer.hidden_size, "routing": count, "y": layer.hidden_size}
    attributes = _SWIGLU[layer.activation] | {
        "activation_type": "swiglu",
        "swiglu_fusion": _INTERLEAVED,
        "k": min(layer.top_k, count),
        "expert_weight_bits": bits,
        "block_size": block,
        "accuracy_level": INT8_COMPUTE,
    }
    inputs = [name if name in widths | initializers else "" for name in _INPUTS]
    session = one_node_session("QMoE", inputs, widths, initializers, attributes)

    def call(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        # Another rank's weight lands in a spare last column. QMoE leaves out an expert whose weight is 0.
        routing = np.zeros((len(x), count + 1), dtype=np.float32)
        routing[np.arange(len(x))[:, None], expert_ids.numpy()] = expert_weights.numpy()
        return torch.from_numpy(session.run(None, {"x": x.numpy(), "routing": routing[:, :-1]})[0])

    return call


def _require_a_recent_qmoe() -> None:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    if not any(schema.name == "QMoE" and "accuracy_level" in schema.attributes for schema in get_all_operator_schema()):
        raise Unsupported("this ONNX Runtime's QMoE has no int8 arithmetic: upgrade onnxruntime")
