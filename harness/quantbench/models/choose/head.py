"""From hidden states to logits, with neither the head nor a pass's logits ever whole in float32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantbench.models.language.layers import with_layers

_LOGITS_AT_ONCE, _WEIGHTS_AT_ONCE = 2**24, 2**21


class _Projection(nn.Module):
    def __init__(self, stored: Tensor, bias: Tensor | None) -> None:
        """`stored` is [V, H], in the file's type."""
        super().__init__()
        self._slices, self._bias = stored.split(max(_WEIGHTS_AT_ONCE // stored.shape[1], 1)), bias
        self.weight = stored.new_empty(0, dtype=torch.float32)  # some models cast x to its type

    def forward(self, x: Tensor) -> Tensor:
        def multiply(x: Tensor, rows: Tensor) -> Tensor:
            return x @ rows.float().T

        pieces = [
            checkpoint(multiply, x, rows, use_reentrant=False) if x.requires_grad else multiply(x, rows)
            for rows in self._slices
        ]
        return torch.cat(pieces, dim=-1) if self._bias is None else torch.cat(pieces, dim=-1) + self._bias


class _BodyOutput:
    """Of a decoder that has already run. All but the hidden states is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _FinishedBody(nn.Module):
    def forward(self, inputs_embeds: Tensor, **_: Any) -> _BodyOutput:
        return _BodyOutput(inputs_embeds)


class Head:
    """The model's own forward without its decoder, since some families scale or cap the logits."""

    def __init__(self, skeleton: nn.Module, body: str, head: str, weight: Tensor, bias: Tensor | None) -> None:
        self._network = with_layers(skeleton, {body: _FinishedBody(), head: _Projection(weight, bias)})
        self._rows = max(_LOGITS_AT_ONCE // len(weight), 1)

    def __call__(self, hidden: Tensor) -> Tensor:
        """[rows, H] -> [rows, V]"""
        return self._network(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def pieces(self, windows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the hidden states of these windows, each with ids [1, rows + 1] whose tail is what it predicts."""
        ids = torch.cat([windows[0, :1], windows[:, 1:].flatten()])
        for start in range(0, len(ids) - 1, self._rows):
            yield slice(start, start + self._rows), ids[None, start : start + self._rows + 1]
