"""One launch as plain data, held to the function's parameters and to the limits that every GPU has."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.phrases import counted

Extents = tuple[int, int, int]
Argument = Tensor | np.generic | None

_MOST_THREADS = 1024
_LIMITS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (8, 8, 8)}
_MOST_CLUSTER_BLOCKS = 8
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.([a-z]+)(\d+)\b[^,\[]*(?:\[(\d+)\])?")
_POINTER_BYTES = 8


@dataclass(frozen=True)
class CudaLaunch:
    name: str  # as the author wrote it
    binary: Binary
    grid: Extents
    block: Extents
    arguments: tuple[Argument, ...]
    shared_bytes: int  # dynamic
    cluster: Extents
    overlaps: bool
    shared_carveout: int | None

    def __post_init__(self) -> None:
        most = min(_MOST_THREADS, math.prod(directive(self.binary, "maxntid") or [_MOST_THREADS]))
        if (threads := math.prod(self.block)) > most:
            raise KernelFault(f"{self.name} takes at most {most} threads in a block, and got {threads}: use fewer")
        if math.prod(self.cluster) > _MOST_CLUSTER_BLOCKS or any(map(operator.mod, self.grid, self.cluster)):
            raise KernelFault(
                f"{self.name} cannot have clusters of {self.cluster} on a grid of {self.grid}: "
                f"a cluster divides the grid, and has at most {_MOST_CLUSTER_BLOCKS} blocks"
            )
        if (fixed := directive(self.binary, "reqnctapercluster")) and as_extents("cluster", fixed) != self.cluster:
            raise KernelFault(f"{self.name} has __cluster_dims__{tuple(fixed)}, and got {self.cluster}: omit `cluster`")
        if not isinstance(self.shared_bytes, int) or self.shared_bytes < 0:
            raise KernelFault(f"{self.name} cannot have shared_mem={self.shared_bytes!r}: give a whole number of bytes")


def as_extents(kind: str, given: int | Sequence[int]) -> Extents:
    """`kind` is "grid", "block" or "cluster"."""
    sizes = list(given) if isinstance(given, Sequence) else [given]
    limits = _LIMITS[kind]
    are_whole = 0 < len(sizes) <= 3 and all(isinstance(size, int | np.integer) for size in sizes)
    if not are_whole or not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
        raise KernelFault(f"a {kind} cannot be {given!r}: give one to three whole numbers, from 1 up to {limits}")
    x, y, z = map(int, [*sizes, 1, 1][:3])
    return x, y, z


def as_arguments(name: str, binary: Binary, given: Sequence[object]) -> tuple[Argument, ...]:
    """A GPU would take the wrong bytes without a word, so each argument is held to its parameter's size and kind."""
    parameters = _parameters(binary)
    if not isinstance(given, Sequence):
        raise KernelFault(f"the arguments of {name} are a {type(given).__name__}: give a tuple, such as (x,)")
    if len(given) != len(parameters):
        raise KernelFault(f"{name} takes {counted(len(parameters), 'argument')}, and got {len(given)}")
    return tuple(
        _as_argument(f"argument {place} of {name}", value, *parameter)
        for place, (value, parameter) in enumerate(zip(given, parameters, strict=True), start=1)
    )


def directive(binary: Binary, name: str) -> list[int]:
    """The numbers of one that stands before the function's body, such as __launch_bounds__'s `maxntid`."""
    found = re.search(rf"\.{name} ([\d, ]+)", _heading(binary))
    return [int(number) for number in found[1].split(",")] if found else []


def _as_argument(where: str, value: object, kind: str, size: int) -> Argument:
    argument: Argument
    if value is None or isinstance(value, Tensor | np.generic):
        argument = value
    elif isinstance(value, bool) and size == 1:
        argument = np.bool_(value)
    elif isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise KernelFault(f"{where} is {value}, and a Python int is passed as int32: pass numpy.int64 or uint32")
        argument = np.int32(value)
    elif isinstance(value, float):
        argument = np.float32(value)
    else:
        raise KernelFault(f"{where} is a {type(value).__name__}: pass a tensor, None, a number or a numpy scalar")
    passed, own_size = "a pointer", _POINTER_BYTES
    if isinstance(argument, np.generic):
        passed, own_size = argument.dtype.name, argument.nbytes
    is_float = isinstance(argument, np.floating)
    if own_size != size or (kind != "b" and is_float != (kind == "f")):  # a struct is bytes, of no kind
        wanted = {"f": f"a {8 * size}-bit float", "b": f"{size} bytes"}.get(kind, f"a {8 * size}-bit integer")
        if size == _POINTER_BYTES and kind != "f":
            wanted = f"a pointer or {wanted}"
        raise KernelFault(f"{where} is passed as {passed}, and the function takes {wanted}: pass that type")
    return argument


@cache
def _heading(binary: Binary) -> str:
    start = binary.ptx.index(f".entry {binary.entry}(")
    return binary.ptx[start : binary.ptx.index("{", start)]


@cache
def _parameters(binary: Binary) -> list[tuple[str, int]]:
    """PTX's letter for each one's kind, and its bytes."""
    return [(kind, int(bits) // 8 * int(count or 1)) for kind, bits, count in _PARAMETER.findall(_heading(binary))]
