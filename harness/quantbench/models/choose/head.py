"""From hidden states to logits, with neither the head nor a pass's logits ever whole in float32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantbench.models.language.layers import with_layers

_LOGITS_AT_ONCE, _WEIGHTS_AT_ONCE = 2**24, 2**21


class _SlicedProduct(torch.autograd.Function):
    """x [rows, H] times a weight [V, H] in the file's type, of which a slice at a time is widened."""

    @staticmethod
    def forward(context: Any, x: Tensor, stored: Tensor) -> Tensor:
        context.save_for_backward(stored)
        logits = x.new_empty(len(x), len(stored))
        for rows, widened in _slices(stored):
            logits[:, rows] = x @ widened.T
        return logits

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (stored,) = context.saved_tensors
        total = gradient.new_zeros(len(gradient), stored.shape[1])
        for rows, widened in _slices(stored):
            total.addmm_(gradient[:, rows], widened)
        return total, None


def _slices(stored: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """All in one buffer. With a new one for each, the heap grew to the size of the whole head in float32."""
    step = max(_WEIGHTS_AT_ONCE // stored.shape[1], 1)
    buffer = stored.new_empty(step, stored.shape[1], dtype=torch.float32)
    for start in range(0, len(stored), step):
        rows = slice(start, start + step)
        yield rows, buffer[: len(stored[rows])].copy_(stored[rows])


class _Projection(nn.Module):
    def __init__(self, stored: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._stored, self._bias = stored, bias
        self.weight = stored.new_empty(0, dtype=torch.float32)  # some models cast x to its type

    def forward(self, x: Tensor) -> Tensor:
        """[1, rows, H] -> [1, rows, V]"""
        logits = _SlicedProduct.apply(x[0], self._stored)[None]
        return logits if self._bias is None else logits + self._bias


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
