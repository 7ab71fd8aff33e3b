"""One launch of a kernel, on CPU tensors."""

import ctypes
import re
from array import array
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.formats.schemes import rounded_up
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.phrases import counted
from quantbench.simulator.ptx.faults import Area, Explainer, readable
from quantbench.simulator.ptx.library import CoreLaunch, Finding, Region, assemble, core
from quantbench.simulator.ptx.program import FIRST_REGION, OF_A_LAUNCH, OF_A_THREAD, start_of
from quantbench.simulator.ptx.syntax import parse
from quantbench.simulator.ptx.translating import translate

PATIENCE = 100_000_000  # warp instructions in one cluster: a hundred times what a small case takes
_MOST_THREADS, _MOST_BLOCKS, _MOST_IN_CLUSTER = 1024, (2**31 - 1, 65535, 65535), 16


class _Loaded:
    """Its __device__ variables keep their values from one launch to the next, as on a GPU."""

    def __init__(self, ptx: str, entry: str) -> None:
        module = parse(ptx)
        self.name, self.files, self.program = readable(entry), module.files, translate(module, entry)
        self.directives = module.functions[entry].directives
        self.code, self.operands = assemble(self.program.instructions)
        self.reset()

    def reset(self) -> None:
        self.variables = [array("B", initial) for _, initial in self.program.global_variables]

    def declared(self, directive: str) -> tuple[int, ...] | None:
        found = re.search(rf"\.{directive}\s+([\d, \t]+)", self.directives)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None


_load = lru_cache(maxsize=64)(_Loaded)


def execute(
    ptx: str,
    entry: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[Argument],
    shared_bytes: int = 0,
    cluster: Sequence[int] = (1, 1, 1),
    names: Sequence[str] = (),
) -> None:
    """Runs one launch, in place. `names` are those of the arguments, for messages.

    Raises KernelFault with the source line, or Unsupported on coming to an instruction that it does not know.
    """
    kernel = _load(ptx, entry)
    program, cluster = kernel.program, kernel.declared("reqnctapercluster") or cluster
    _check_dimensions(kernel, tuple(grid), tuple(block), tuple(cluster))
    areas = [
        Area(readable(variable.name), start_of(FIRST_REGION + index), variable.size, _address(held))
        for index, ((variable, _), held) in enumerate(zip(program.global_variables, kernel.variables, strict=True))
    ]
    constants = _pass_arguments(kernel, arguments, names, areas)
    dynamic_start = rounded_up(program.shared_end, 1024)
    shared = [
        # The compiler may widen a load over the padding that a variable's alignment gives it.
        Area(readable(variable.name), offset, rounded_up(variable.size, min(variable.alignment, 16)))
        for variable, offset in program.shared_variables
    ]
    shared.append(Area("dynamic shared memory", dynamic_start, shared_bytes))

    values = array("Q", program.initial_values)
    clusters = [blocks // per_cluster for blocks, per_cluster in zip(grid, cluster, strict=True)]
    of_launch = (*grid, *block, *cluster, *clusters, prod(cluster), prod(cluster) > 1, shared_bytes, dynamic_start)
    values[len(OF_A_THREAD) : len(OF_A_THREAD) + len(OF_A_LAUNCH)] = array("Q", of_launch)
    regions, shared_regions = _regions(areas), _regions(shared)
    launch = CoreLaunch(
        *map(_address, (kernel.code, kernel.operands, values, regions, shared_regions, constants)),
        *(len(values), len(areas), len(shared), len(constants), rounded_up(program.local_bytes, 16)),
        *(tuple(grid), tuple(block), tuple(cluster), PATIENCE),
    )
    fault, doubt, changed = Finding(), Finding(), (ctypes.c_bool * len(areas))()
    core().qb_execute(ctypes.byref(launch), ctypes.byref(fault), ctypes.byref(doubt), changed)
    if fault.kind or doubt.kind:
        explainer = Explainer(kernel.name, program, kernel.files, tuple(grid), areas, shared)
        if not fault.kind:
            raise explainer.undefined_result(doubt, [area for area, has in zip(areas, changed, strict=True) if has])
        kernel.reset()
        raise explainer.fault(fault, doubt)


def _address(buffer: array) -> int:
    return buffer.buffer_info()[0]


def _regions(areas: list[Area]) -> array:
    return array("B", b"".join(Region(area.data, area.address, area.size) for area in areas))


def _check_dimensions(kernel: _Loaded, grid: tuple[int, ...], block: tuple[int, ...], cluster: tuple[int, ...]) -> None:
    required, most = kernel.declared("reqntid"), prod(kernel.declared("maxntid") or [_MOST_THREADS])
    if min(*grid, *block, *cluster) < 1 or any(size > limit for size, limit in zip(grid, _MOST_BLOCKS, strict=True)):
        problem = f"no GPU takes a grid of {grid} with blocks of {block}"
    elif required and block != required:
        problem = f"it requires blocks of {required}, not {block}"
    elif prod(block) > most or block[2] > 64:
        problem = f"blocks of {block} are too large: it takes {most} threads at most, and 64 along z"
    elif prod(cluster) > _MOST_IN_CLUSTER or any(size % blocks for size, blocks in zip(grid, cluster, strict=True)):
        problem = f"clusters of {cluster} must divide the grid of {grid}, and hold {_MOST_IN_CLUSTER} blocks at most"
    else:
        return
    raise KernelFault(f"{kernel.name} cannot be launched: {problem}")


def _pass_arguments(kernel: _Loaded, arguments: Sequence[Argument], names: Sequence[str], areas: list[Area]) -> array:
    """Constant memory, with the arguments in it. Tensors are added to `areas`."""
    parameters, constants = kernel.program.parameters, array("B", kernel.program.constants)
    if len(arguments) != len(parameters):
        raise KernelFault(f"{kernel.name} takes {counted(len(parameters), 'argument')}, and is given {len(arguments)}")
    for position, (argument, (parameter, offset)) in enumerate(zip(arguments, parameters, strict=True)):
        name = names[position] if position < len(names) else f"argument {position + 1}"
        if isinstance(argument, np.generic):
            given, described = argument.tobytes(), str(argument.dtype)
        else:
            given, described = _pointer_to(argument, name, areas).to_bytes(8, "little"), "a pointer"
        if len(given) != parameter.size or (parameter.type.is_float and not isinstance(argument, np.floating)):
            wanted = f"{'a float of ' if parameter.type.is_float else ''}{counted(parameter.size, 'byte')}"
            raise KernelFault(f"{kernel.name} takes {wanted} as {name}, and is given {described}")
        constants[offset : offset + len(given)] = array("B", given)
    return constants


def _pointer_to(tensor: Tensor | None, name: str, areas: list[Area]) -> int:
    if tensor is None or not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # Aligned as it would be on a GPU, where every allocation starts on 256 bytes.
    address = start_of(FIRST_REGION + len(areas)) + int(tensor.storage_offset()) * tensor.element_size() % 256
    described = f"{name} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)})"
    area = Area(described, address, (last + 1) * tensor.element_size(), tensor.data_ptr(), tensor)
    for index, other in enumerate(areas):
        if other.data == area.data:  # a kernel may compare its pointers
            areas[index] = max(other, area._replace(address=other.address), key=lambda candidate: candidate.size)
            return other.address
    areas.append(area)
    return address
