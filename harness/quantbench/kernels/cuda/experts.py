"""A layer's routed experts in four launches: sorting the pairs, gate and up with the gating, down, and the sum.

A pair is a token with one of its experts. No size depends on the routing, so nothing waits for the device.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TILE_K, TILE_ROWS, pack_weight
from quantbench.kernels.cuda.product import (
    ALL_SHARED,
    product_kernel,
    require_blocks,
    require_indexable,
    require_int32,
)
from quantbench.kernels.cuda.tiling import MOST_TOKENS, Card, choose_tiling
from quantbench.kernels.nvrtc.kernel import cuda_kernel
from quantbench.operations.moe.layer import MoeLayer

_ROUTE = cuda_kernel("source/routing.cu", "route", shared_carveout=ALL_SHARED)
_COMBINE = cuda_kernel("source/routing.cu", "combine", shared_carveout=ALL_SHARED)

_GATINGS = ("silu", "gelu_tanh", "gpt_oss")
_MOST_EXPERTS = 8192  # `route` has a counter for each in shared memory
_ROUTING_THREADS = (128, 1024)
_COMBINING_THREADS = 128


class SortedPairs(NamedTuple):
    blocks: Tensor  # int32 [blocks, 4]
    pairs: Tensor  # int32 [M * top_k]
    block_tokens: int  # the most in one block


class GroupedExperts:
    def __init__(self, layer: MoeLayer) -> None:
        experts, width = layer.experts, layer.intermediate_size
        if layer.hidden_size % TILE_ROWS or width % TILE_ROWS:
            raise Unsupported(f"needs H and I to be multiples of {TILE_ROWS}")
        if layer.activation not in _GATINGS or len(experts) > _MOST_EXPERTS:
            raise Unsupported(f"takes up to {_MOST_EXPERTS} experts, gated by {', '.join(_GATINGS)}")
        self._experts, self._global_experts, self._top_k = len(experts), layer.global_experts, layer.top_k
        # Gate's and up's rows take turns, so that one thread ends up with both for a channel.
        in_turns = torch.arange(2 * width).view(2, width).T.flatten()
        gate_up, gate_up_biases = [expert.gate_up for expert in experts], [expert.gate_up_bias for expert in experts]
        down, down_biases = [expert.down for expert in experts], [expert.down_bias for expert in experts]
        self._gate_up = _GroupedProduct(gate_up, gate_up_biases, in_turns, layer.activation, layer.top_k)
        self._down = _GroupedProduct(down, down_biases, torch.arange(layer.hidden_size), None, layer.top_k)

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        (m, hidden), ids = x.shape, expert_ids.contiguous()
        routing = self._route(ids)
        outputs, out = self._down(self._gate_up(x.contiguous(), routing), routing), x.new_empty(m, hidden)
        _COMBINE(
            (m, ceil(hidden / 4 / _COMBINING_THREADS)),
            _COMBINING_THREADS,
            (outputs, ids, expert_weights.contiguous(), out, self._top_k, hidden // 4),
        )
        return out

    def _route(self, ids: Tensor) -> SortedPairs:
        pair_count = ids.numel()
        require_int32(pairs_of_a_token_and_an_expert=pair_count + _ROUTING_THREADS[1])
        # Room for twice an expert's even share, so that few are read twice. None gets more than every token.
        twice_its_share = 2 * pair_count / self._global_experts
        tokens = min(len(ids), next((size for size in (8, 16, 32) if size >= twice_its_share), MOST_TOKENS))
        # Each expert that is hit may leave its last block all but empty.
        block_count = (pair_count + min(self._experts, pair_count) * (tokens - 1)) // tokens
        require_blocks(block_count)
        blocks, pairs = ids.new_empty(block_count, 4), ids.new_empty(pair_count)
        threads = _ROUTING_THREADS[pair_count > 4 * _ROUTING_THREADS[0]]
        sizes = pair_count, self._experts, block_count, tokens
        _ROUTE(1, threads, (ids, pairs, blocks, *sizes), shared_mem=4 * self._experts)
        return SortedPairs(blocks, pairs, tokens)


class _GroupedProduct:
    def __init__(
        self,
        layers: Sequence[Linear],
        biases: Sequence[Tensor | None],
        row_order: Tensor,
        gating: str | None,
        top_k: int,
    ) -> None:
        self._n, self._k, self._card = layers[0].out_features, layers[0].in_features, Card.at_hand()
        require_indexable(self._n, self._k)
        self._defines = {"GATING": gating.upper() if gating else "NO_GATING", "TOP_K": top_k}
        self._columns = self._n // 2 if gating else self._n
        first = pack_weight(layers[0], row_order)
        self._format = first.format
        self._tensors = [tensor.new_empty(len(layers), *tensor.shape) for tensor in first.tensors]
        for number, layer in enumerate(layers):  # one at a time, so that the layer is not held a third time
            packed = pack_weight(layer, row_order) if number else first
            if packed.format != self._format:
                raise Unsupported("needs the same group size in every expert")
            for stack, tensor in zip(self._tensors, packed.tensors, strict=True):
                stack[number] = tensor
        present = [bias[row_order].float() for bias in biases if bias is not None]
        if 0 < len(present) < len(layers):
            raise Unsupported("needs a bias in every expert or in none")
        self._biases = torch.stack(present) if present else None

    def __call__(self, x: Tensor, routing: SortedPairs) -> Tensor:
        """-> [pairs, columns]. The rows of another rank's pairs are left unwritten."""
        blocks, tokens, tile_bytes = len(routing.blocks), routing.block_tokens, self._format.tile_bytes
        tiling = choose_tiling(self._card, tile_bytes, self._n * blocks, self._k, tokens)
        out, sizes = x.new_empty(len(routing.pairs), self._columns), (self._n, self._k, ceil(self._k / TILE_K))
        product_kernel(self._format, tiling[:4], ceil(tokens / 8), "ROUTED", **self._defines)(
            (ceil(self._n / tiling.rows), tiling.splits, blocks),
            tiling.threads,
            (*self._tensors, x, self._biases, out, *sizes, routing.blocks, routing.pairs),
            shared_mem=tiling.shared_bytes(tile_bytes, tokens),
            cluster=(1, tiling.splits, 1),
        )
        return out
