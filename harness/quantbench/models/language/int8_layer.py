"""A linear layer with INT8 weights, whose input is quantized as it arrives."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantbench.formats.int8 import Int8Weight
from quantbench.formats.schemes import INT8
from quantbench.models.language.int8_backends import Int8Backend
from quantbench.models.language.layers import linear_from, watching, with_layers
from quantbench.models.language.study import Study
from quantbench.progress import tracked

_LEAST_SIZE = 1e-4  # of a channel, against a whole row of length 1


class Int8Linear(nn.Module):
    """y = int8(x * smoothing) @ (codes * scales).T + bias, on the CPU"""

    scales: Tensor  # [N]
    smoothing: Tensor  # [K]
    bias: Tensor | None

    def __init__(
        self, codes: Tensor, scales: Tensor, smoothing: Tensor, bias: Tensor | None, backend: Int8Backend
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self.matmul = backend(codes, scales)  # holds the only copy of the codes
        self.register_buffer("scales", scales)
        self.register_buffer("smoothing", smoothing)
        self.register_buffer("bias", None if bias is None else bias.data)
        self.weight = torch.empty(0, dtype=torch.int8)  # some models ask their layers' weights for a type or device

    @classmethod
    def from_float(cls, layer: nn.Linear, input_sizes: Tensor | None, backend: Int8Backend) -> Self:
        """A few input channels dwarf the rest. As in SmoothQuant, half of that spread is moved into the weight."""
        smoothing = torch.ones(layer.in_features)
        if input_sizes is not None:
            smoothing = (channel_sizes(layer.weight) / input_sizes).sqrt()
        weight = Int8Weight.encode(layer.weight / smoothing, INT8)
        return cls(weight.codes, weight.scales[:, 0], smoothing, layer.bias, backend)

    def forward(self, input: Tensor) -> Tensor:
        rows = (input.reshape(-1, input.shape[-1]).detach() * self.smoothing).float().contiguous()
        y = self.matmul(rows) if len(rows) else rows.new_empty(0, self.out_features)
        return (y if self.bias is None else y.add_(self.bias)).view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}codes"] = self.matmul.codes()


def channel_sizes(rows: Tensor) -> Tensor:
    """[M, K] -> [K]. Each row gets a scale of its own, so only its direction counts: a huge first token does not."""
    return nn.functional.normalize(rows, dim=1).square().mean(0).sqrt().clamp(min=_LEAST_SIZE)


@torch.no_grad()
def measure_input_sizes(study: Study, names: Iterable[str]) -> dict[str, Tensor]:
    sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(name: str, x: Tensor, y: Tensor) -> None:
        if len(rows := x.reshape(-1, x.shape[-1])):
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + channel_sizes(rows).square() * len(rows), count + len(rows)

    with watching(study.model, names, add):
        for batch in tracked(study.calibration, "calibrating") if study.calibration else ():
            study.metric.run(study.model, batch)
    return {name: torch.as_tensor(total / count).sqrt() for name, (total, count) in sums.items()}


def with_plain_linears(model: nn.Module) -> nn.Module:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as [K, N]."""
    found: dict[str, Any] = {name: layer for name, layer in model.named_modules() if type(layer).__name__ == "Conv1D"}
    return with_layers(model, {name: linear_from(layer.weight.T, layer.bias) for name, layer in found.items()})
