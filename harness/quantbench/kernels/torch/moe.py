"""Routed experts in torch: its grouped products, and a loop that takes any format."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.kernels.expert_loop import loop_over_experts
from quantbench.kernels.merging import channel_scales, stacked
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.kernels.torch.decode_matmul import QUANTIZED_FORMATS, torch_decode_matmul
from quantbench.kernels.triton import token_steps
from quantbench.operations.moe.layer import MoeLayer

_MOST_GROUPS = 1023
_ROW_BYTES = 16

# (rows in the order of their experts [pairs, K], int32 [E]: where each expert's rows end) -> [pairs, N]
GroupedProduct = Callable[[Tensor, Tensor], Tensor]


@kernel(op="moe", formats=QUANTIZED_FORMATS, targets=[CPU], dtype=torch.float32, is_slow=True)
def torch_moe_decode_matmul(layer: MoeLayer) -> Call:
    return loop_over_experts(layer, torch_decode_matmul)


@kernel(op="moe", formats=["dense"], targets=[CPU], dtype=torch.float32)
def torch_moe_dense_fp32(layer: MoeLayer) -> Call:
    return _dense(layer)


# On other GPUs torch reads the offsets on the host, which no CUDA graph can hold.
@kernel(op="moe", formats=["dense"], targets=["sm90", "sm100"])
def torch_moe_grouped_mm(layer: MoeLayer) -> Call:
    return _dense(layer)


@kernel(op="moe", formats=["fp8"], targets=["sm90"], activations="e4m3/token")
def torch_moe_scaled_grouped_mm(layer: MoeLayer) -> Call:
    _require_groups(layer, item_bytes=1)
    steps = token_steps()

    def product(name: str) -> GroupedProduct:
        linears = [getattr(expert, name) for expert in layer.experts]
        scales = torch.stack([channel_scales(linear) for linear in linears])  # [E, N]
        codes = torch.stack([stacked(linear, "codes") for linear in linears])  # [E, N, K]

        def multiply(rows: Tensor, ends: Tensor) -> Tensor:
            tokens = steps.quantize_per_token(rows[None], "fp8")
            left = tokens.values[0].view(torch.float8_e4m3fn)
            return torch._scaled_grouped_mm(left, codes.mT, tokens.scales.view(-1), scales, ends, out_dtype=rows.dtype)

        return multiply

    return _grouped(layer, product("gate_up"), product("down"))


def _dense(layer: MoeLayer) -> Call:
    _require_groups(layer, stacked(layer.experts[0].down, "values").element_size())

    def product(name: str) -> GroupedProduct:
        linears = [getattr(expert, name) for expert in layer.experts]
        values = torch.cat([vars(part.weight)["values"] for linear in linears for part in linear.parts])
        weights = values.unflatten(0, (len(linears), -1))  # [E, N, K]
        return lambda rows, ends: torch._grouped_mm(rows, weights.mT, ends)

    return _grouped(layer, product("gate_up"), product("down"))


def _require_groups(layer: MoeLayer, item_bytes: int) -> None:
    if len(layer.experts) > _MOST_GROUPS:
        raise Unsupported(f"takes up to {_MOST_GROUPS} experts")
    if layer.hidden_size % (multiple := _ROW_BYTES // item_bytes) or layer.intermediate_size % multiple:
        raise Unsupported(f"needs H and I to be multiples of {multiple}")


def _grouped(layer: MoeLayer, gate_up: GroupedProduct, down: GroupedProduct) -> Call:
    """Nothing here waits for the device."""
    count, top_k, activate = len(layer.experts), layer.top_k, layer.activate
    has_other_ranks = count < layer.global_experts
    gate_up_bias, down_bias = layer.stacked_biases()
    numbers = torch.arange(count, dtype=torch.int32, device=layer.device)

    def plus(product: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
        return product if bias is None else product.add_(bias[ids.clamp(max=count - 1)])

    def call(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        # Another rank's pairs go after the last group, where the products leave whatever was in memory.
        ids, order = (expert_ids.remainder(count + 1) if has_other_ranks else expert_ids).flatten().sort()
        ends = torch.searchsorted(ids, numbers, right=True, out_int32=True)
        hidden = activate(plus(gate_up(x[order // top_k], ends), gate_up_bias, ids))
        outputs = plus(down(hidden, ends), down_bias, ids)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, (-1, top_k))
        if has_other_ranks:
            by_token.masked_fill_(expert_ids[..., None] < 0, 0)
        return (by_token * expert_weights[..., None]).sum(1).to(x.dtype)

    return call
