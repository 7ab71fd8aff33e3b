"""transformers keeps all experts of a layer in one tensor. Here each becomes linear layers, which can be replaced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantbench.models.language.layers import linear_from, with_layers


class SeparateExperts(nn.Module):
    """Its layers are named as in a checkpoint: `3.gate_up_proj` and `3.down_proj`."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self._first = "gate_up_proj" if stacked.has_gate else "up_proj"
        activate: Callable[[Tensor], Tensor] = stacked._apply_gate if stacked.has_gate else stacked.act_fn
        self._activate = lambda x: activate(x)  # a bound method would take the stacks into every copy of the model
        for number in range(len(stacked.down_proj)):
            layers = {}
            for name in (self._first, "down_proj"):
                weight = getattr(stacked, name).data[number]
                bias = getattr(stacked, f"{name}_bias").data[number] if stacked.has_bias else None
                layers[name] = linear_from(weight.T if stacked.is_transposed else weight, bias)
            self.add_module(str(number), nn.ModuleDict(layers))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """[M, H], [M, top_k], [M, top_k] -> [M, H]"""
        y = torch.zeros_like(x)
        for number in expert_ids.unique().tolist():
            tokens, places = torch.where(expert_ids == number)
            first, down = (self.get_submodule(f"{number}.{name}") for name in (self._first, "down_proj"))
            output = down(self._activate(first(x[tokens]))) * expert_weights[tokens, places, None]
            y = y.index_add(0, tokens, output.to(y.dtype))
        return y


def is_expert_stack(module: nn.Module) -> bool:
    """Of the kind that transformers' `use_experts_implementation` describes."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def with_separate_experts(model: nn.Module) -> nn.Module:
    stacks = {name: SeparateExperts(module) for name, module in model.named_modules() if is_expert_stack(module)}
    return with_layers(model, stacks) if stacks else model
