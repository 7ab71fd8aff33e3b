"""Inputs between poisoned margins, so that reading past them spoils the result and writing past them shows."""

import torch
from torch import Tensor

from quantbench.operations.trial import Inputs

_MARGIN_BYTES = 2**14  # whole pages, so that the input is aligned as any new tensor is
_POISON = 0xFF  # a NaN in every float type, and -1 as an index


class GuardedInputs:
    def __init__(self, values: Inputs, device: torch.device) -> None:
        self._buffers = [
            torch.full((value.nbytes + 2 * _MARGIN_BYTES,), _POISON, dtype=torch.uint8, device=device)
            for value in values
        ]
        self.tensors = tuple(_inside(buffer, value) for buffer, value in zip(self._buffers, values, strict=True))

    def hold(self, values: Inputs) -> bool:
        return all(torch.equal(given.cpu(), drawn) for given, drawn in zip(self.tensors, values, strict=True))

    @property
    def margins_are_intact(self) -> bool:
        margins = (part for buffer in self._buffers for part in (buffer[:_MARGIN_BYTES], buffer[-_MARGIN_BYTES:]))
        return all(bool((margin == _POISON).all()) for margin in margins)


def _inside(buffer: Tensor, values: Tensor) -> Tensor:
    tensor = buffer[_MARGIN_BYTES:-_MARGIN_BYTES].view(values.dtype).view(values.shape).copy_(values)
    # With a storage that ends where it does, since the interpreter stops an access that leaves the storage.
    return torch.from_dlpack(tensor) if tensor.device.type == "cpu" and tensor.numel() else tensor
