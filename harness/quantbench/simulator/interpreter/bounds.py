"""Stopping an interpreted kernel that leaves its tensors, with the line and the argument."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton

from quantbench.errors import KernelFault

ORIGIN = "quantbench.origin"  # on a pointer: the address of the argument that it was made from

_NOT_THE_KERNEL = (Path(triton.__file__).parent, Path(__file__).parents[1])


@dataclass(frozen=True)
class _Argument:
    name: str
    tensor: torch.Tensor
    start: int  # of its storage
    end: int


class TensorBounds:
    """Of one launch's arguments."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._by_origin: dict[int, _Argument] = {}
        for name, tensor in _tensors_in(arguments):
            storage = tensor.untyped_storage()
            argument = _Argument(name, tensor, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            self._by_origin.setdefault(tensor.data_ptr(), argument)
        # A 64-bit tensor may hold addresses, and then a pointer of unknown origin may point anywhere.
        self._may_hold_addresses = any(e.tensor.dtype in (torch.int64, torch.uint64) for e in self._by_origin.values())

    def check(self, verb: str, addresses: np.ndarray, origin: int | None) -> None:
        own = self._by_origin.get(origin) if origin else None  # an empty tensor's address is 0
        if not own and self._may_hold_addresses:
            return
        allowed = [own] if own else list(self._by_origin.values())
        for argument in allowed:
            addresses = addresses[(addresses < argument.start) | (addresses >= argument.end)]
        if allowed and addresses.size:
            raise KernelFault(_describe(verb, addresses, allowed))


def _describe(verb: str, addresses: np.ndarray, allowed: list[_Argument]) -> str:
    low, high = int(addresses.min()), int(addresses.max())
    argument = min(allowed, key=lambda other: min(abs(low - other.end), abs(high - other.start)))
    tensor, size = argument.tensor, argument.tensor.element_size()
    if high >= argument.end:
        place = f"up to {(high - argument.end) // size + 1} past the end"
    else:
        place = f"up to {(argument.start - low) // size} before the start"
    frames = reversed(traceback.extract_stack())
    frame = next(frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_KERNEL)))
    return (
        f"{frame.filename}:{frame.lineno}: {frame.name} {verb} {addresses.size} elements outside its tensors, {place} "
        f"of {argument.name} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}): mask the ragged edge\n"
        f"    {frame.line}"
    )


def _tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from _tensors_in({f"{name}[{index}]": element for index, element in enumerate(value)})
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):  # descriptors wrap theirs
            yield name, tensor
