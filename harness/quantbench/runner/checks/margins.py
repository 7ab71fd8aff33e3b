"""Inputs between poisoned margins, so that reading past them spoils the result and writing past them shows."""

import torch
from torch import Tensor

from quantbench.operations.trial import Inputs

_MARGIN_BYTES = 2**14  # whole pages, so that the input is aligned as any new tensor is


class GuardedInputs:
    def __init__(self, values: Inputs, device: torch.device) -> None:
        self._buffers = [
            torch.full((value.nbytes + 2 * _MARGIN_BYTES,), _poison(value), dtype=torch.uint8, device=device)
            for value in values
        ]
        self.tensors = tuple(_inside(buffer, value) for buffer, value in zip(self._buffers, values, strict=True))

    def hold(self, values: Inputs) -> bool:
        return all(torch.equal(given.cpu(), drawn) for given, drawn in zip(self.tensors, values, strict=True))

    @property
    def margins_are_intact(self) -> bool:
        return all(
            bool((margin == _poison(tensor)).all())
            for buffer, tensor in zip(self._buffers, self.tensors, strict=True)
            for margin in (buffer[:_MARGIN_BYTES], buffer[-_MARGIN_BYTES:])
        )


def _poison(values: Tensor) -> int:
    """The byte of a NaN in every float type, or of an index that is far out of range. An id of -1 would be skipped."""
    return 0xFF if values.is_floating_point() else 0x7F


def _inside(buffer: Tensor, values: Tensor) -> Tensor:
    tensor = buffer[_MARGIN_BYTES:-_MARGIN_BYTES].view(values.dtype).view(values.shape).copy_(values)
    # With a storage that ends where it does, since the interpreter stops an access that leaves the storage.
    return torch.from_dlpack(tensor) if tensor.device.type == "cpu" and tensor.numel() else tensor
