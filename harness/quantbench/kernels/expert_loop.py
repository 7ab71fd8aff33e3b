"""Routed experts from any linear kernel: a loop over the experts that were hit, as transformers runs them."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantbench.formats.linear import Linear
from quantbench.kernels.registry import Call
from quantbench.operations.moe.layer import MoeLayer


def loop_over_experts(layer: MoeLayer, prepare: Callable[[Linear], Call]) -> Call:
    activate, top_k = layer.activate, layer.top_k  # not the layer, which would keep its unpacked weights alive
    experts = [(prepare(e.gate_up), e.gate_up_bias, prepare(e.down), e.down_bias) for e in layer.experts]

    def call(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        ids, order = expert_ids.flatten().sort()
        hit, counts = (tensor.tolist() for tensor in ids.unique_consecutive(return_counts=True))
        tokens = order // top_k
        pieces, outputs = x.index_select(0, tokens).split(counts), []
        for number, piece in zip(hit, pieces, strict=True):
            if number < 0:
                outputs.append(torch.zeros_like(piece))
                continue
            gate_up, gate_up_bias, down, down_bias = experts[number]
            outputs.append(_plus(down(activate(_plus(gate_up(piece), gate_up_bias))), down_bias))
        weighted = torch.cat(outputs).mul_(expert_weights.view(-1, 1)[order])
        return torch.zeros_like(x).index_add_(0, tokens, weighted)

    return call


def _plus(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)
