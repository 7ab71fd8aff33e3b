"""A layer's routed experts, as a kernel gets them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from quantbench.formats.linear import Linear, Part
from quantbench.operations.moe.splitting import Split, padded_columns, padded_rows

GPT_OSS_ALPHA = 1.702
GPT_OSS_LIMIT = 7.0

Gating = Callable[..., Tensor]  # gate and up, or up alone -> what down takes; each [..., I]


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=GPT_OSS_LIMIT)
    return gate * torch.sigmoid(GPT_OSS_ALPHA * gate) * (up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1)


GATINGS: dict[str, Gating] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gpt_oss": _gpt_oss,
    "relu2": lambda up: functional.relu(up).square(),
    "gated_relu2": lambda gate, up: functional.relu(gate).square() * up,
}


def has_gate(activation: str) -> bool:
    return activation != "relu2"


@dataclass(frozen=True, eq=False)
class Expert:
    gate_up: Linear  # [2I, H], in two parts: gate, then up. With no gate, [I, H] in one
    down: Linear  # [H, I]
    gate_up_bias: Tensor | None = None  # float32, one for each of its rows
    down_bias: Tensor | None = None  # float32 [H]

    @property
    def parts(self) -> tuple[Part, ...]:
        """Gate if it has one, up and down."""
        return *self.gate_up.parts, *self.down.parts

    @property
    def weights(self) -> int:
        return len(self.parts) * self.down.in_features * self.down.out_features

    @property
    def rotation_bytes(self) -> int:
        """ParoQuant stores them once for all experts of a layer: one for gate and up, and one for down."""
        parts = self.gate_up.parts[0], self.down.parts[0]
        bits = (p.scheme.stored_bits(*p.weight.shape) - p.weight.scheme.stored_bits(*p.weight.shape) for p in parts)
        return sum(bits) // 8

    @property
    def stored_bytes(self) -> int:
        """Without the rotations."""
        weights = (part.weight for part in self.parts)
        biases = sum(len(bias) for bias in (self.gate_up_bias, self.down_bias) if bias is not None)
        return (sum(weight.scheme.stored_bits(*weight.shape) for weight in weights) + 16 * biases) // 8

    def shard(self, split: Split, rank: int) -> Self:
        """What one rank holds of it. The ranks' outputs sum to the whole's."""
        if split.width == split.whole_width and (split.by_expert or split.world == 1):
            return self
        channels = split.channels(rank)
        gate_up = Linear(tuple(padded_rows(part, channels, split.width) for part in self.gate_up.parts))
        down = Linear((padded_columns(self.down.parts[0], channels, split.width),))
        if self.gate_up_bias is None or self.down_bias is None:
            return type(self)(gate_up, down)
        by_part = self.gate_up_bias.view(len(gate_up.parts), -1)[:, channels.start : channels.stop]
        gate_up_bias = functional.pad(by_part, (0, split.width - len(channels))).flatten()
        # Only one rank may add it, or the sum would hold it once for each.
        down_bias = self.down_bias if rank == 0 else torch.zeros_like(self.down_bias)
        return type(self)(gate_up, down, gate_up_bias, down_bias)


@dataclass(frozen=True, eq=False)
class MoeLayer:
    experts: tuple[Expert, ...]  # this rank's
    top_k: int
    activation: str  # one of GATINGS
    global_experts: int  # more than this rank's under expert parallelism, where an id can be -1

    @property
    def format(self) -> str:
        return self.experts[0].down.format

    @property
    def hidden_size(self) -> int:
        return self.experts[0].down.out_features

    @property
    def intermediate_size(self) -> int:
        return self.experts[0].down.in_features

    @property
    def device(self) -> torch.device:
        weight = self.experts[0].down.parts[0].weight
        return getattr(weight, next(iter(weight.tiles()))).device

    @property
    def gating(self) -> Gating:
        return GATINGS[self.activation]

    @property
    def activate(self) -> Callable[[Tensor], Tensor]:
        """gate_up's output [rows, 2I or I] -> [rows, I]. It does not keep the layer's weights alive."""
        gating, parts = self.gating, len(self.experts[0].gate_up.parts)
        return lambda merged: gating(*merged.chunk(parts, dim=1))

    def stacked_biases(self) -> tuple[Tensor | None, Tensor | None]:
        """[E, 2I] and [E, H], if there are any"""
        if self.experts[0].down_bias is None:
            return None, None
        gate_up, down = ([getattr(e, name) for e in self.experts] for name in ("gate_up_bias", "down_bias"))
        return torch.stack(gate_up), torch.stack(down)

    def shard(self, split: Split, rank: int) -> Self:
        experts = tuple(self.experts[number].shard(split, rank) for number in split.experts(rank))
        return type(self)(experts, self.top_k, self.activation, self.global_experts)
