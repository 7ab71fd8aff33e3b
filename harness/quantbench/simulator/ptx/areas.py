"""The memory that a launch may touch, and the arguments that point into it."""

import struct
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.phrases import counted
from quantbench.simulator.ptx.program import FIRST_REGION, Program, start_of


class Allocation(NamedTuple):
    """Bytes of host memory."""

    start: int
    size: int


Find = Callable[[int], Allocation | None]


class Area(NamedTuple):
    """A tensor, an allocation or a variable."""

    name: str
    address: int  # as the kernel sees it
    size: int
    data: int = 0  # on the host
    tensor: Tensor | None = None


def extent_of(tensor: Tensor) -> Allocation:
    """From its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Allocation(tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0)


def pass_arguments(
    kernel: str,
    program: Program,
    arguments: Sequence[Argument | bytes],
    names: Sequence[str],
    areas: list[Area],
    find: Find | None,
) -> array:
    """Constant memory, with the arguments in it. What they point into is added to `areas`."""
    parameters, constants = program.parameters, array("B", program.constants)
    if len(arguments) != len(parameters):
        raise KernelFault(f"{kernel} takes {counted(len(parameters), 'argument')}, and is given {len(arguments)}")
    for position, (argument, (parameter, offset)) in enumerate(zip(arguments, parameters, strict=True)):
        name = names[position] if position < len(names) else f"argument {position + 1}"
        if isinstance(argument, np.generic):
            given, described = argument.tobytes(), str(argument.dtype)
        elif isinstance(argument, bytes):
            given = _with_pointers(argument, offset, name, areas, find) if find else argument
            described = counted(len(argument), "byte")
        else:
            given, described = _pointer_to(argument, name, areas).to_bytes(8, "little"), "a pointer"
        lacks_a_float = parameter.type.is_float and not isinstance(argument, np.floating | bytes)
        if len(given) != parameter.size or lacks_a_float:
            wanted = f"{'a float of ' if parameter.type.is_float else ''}{counted(parameter.size, 'byte')}"
            raise KernelFault(f"{kernel} takes {wanted} as {name}, and is given {described}")
        constants[offset : offset + len(given)] = array("B", given)
    return constants


def _with_pointers(raw: bytes, offset: int, name: str, areas: list[Area], find: Find) -> bytes:
    """Any aligned word that points into an allocation is taken for a pointer. `offset` is the parameter's."""
    given = bytearray(raw)
    for at in range(-offset % 8, len(raw) - 7, 8):
        (word,) = struct.unpack_from("Q", raw, at)
        if not (found := find(word)):
            continue
        if not (area := next((area for area in areas if (area.data, area.size) == found), None)):
            described = f"{name}'s pointer at byte {at}" if len(raw) > 8 else name
            areas.append(area := Area(described, start_of(FIRST_REGION + len(areas)), found.size, found.start))
        struct.pack_into("Q", given, at, area.address + word - found.start)
    return bytes(given)


def _pointer_to(tensor: Tensor | None, name: str, areas: list[Area]) -> int:
    if tensor is None or not tensor.numel():
        return 0
    # Aligned as it would be on a GPU, where every allocation starts on 256 bytes.
    address = start_of(FIRST_REGION + len(areas)) + int(tensor.storage_offset()) * tensor.element_size() % 256
    described = f"{name} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)})"
    area = Area(described, address, extent_of(tensor).size, tensor.data_ptr(), tensor)
    for index, other in enumerate(areas):  # a kernel may compare its pointers
        if other.data == area.data and (other.tensor is not None or other.size == area.size):
            areas[index] = max(other, area._replace(address=other.address), key=lambda candidate: candidate.size)
            return other.address
    areas.append(area)
    return address
