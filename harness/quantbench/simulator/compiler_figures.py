"""What the compiler made of one launch, and the faults that shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantbench.operations.operation import Tiling

# The most that one program may ask for.
SHARED_LIMITS = {
    "sm70": 96 * 1024,
    "sm80": 163 * 1024,
    "sm89": 99 * 1024,
    "sm90": 227 * 1024,
    "sm100": 227 * 1024,
    "sm120": 99 * 1024,
    "gfx1201": 64 * 1024,
}
_MOST_TOKENS, _COLUMN_RANGE, _DEPTH = 64, (16, 256), 256


@dataclass(frozen=True)
class Figures:
    function: str
    registers: int
    spill_bytes: int  # per thread
    shared_bytes: int
    mma: str  # the tensor-core instructions, or ""

    def __str__(self) -> str:
        usage = f"{self.registers} registers, {self.spill_bytes} spilled, {self.shared_bytes} shared"
        return f"{self.function} ({usage}, {self.mma or 'no MMA'})"


@dataclass(frozen=True)
class Launch:
    figures: Figures
    tiling: Tiling
    largest_tensor: int  # in bytes. It tells the product from its prologue
    config: dict[str, str]  # its autotune settings, if it has any


class GridLaunch(NamedTuple):
    """C++ names no tile, so its grid stands for one."""

    figures: Figures
    grid: Sequence[int]
    largest_tensor: int
    compiler: str  # "NVRTC" for a `cuda_kernel`, and "CUDA" for what came through CUDA's own API

    def tiled_for(self, shape: Sequence[int]) -> Launch:
        """A guess from the output's shape: the grid's longest side is taken to cut its columns."""
        share = 1 << (math.ceil(shape[-1] / max(self.grid)) - 1).bit_length()
        tiling = Tiling(min(shape[0], _MOST_TOKENS), min(max(share, _COLUMN_RANGE[0]), _COLUMN_RANGE[1]), _DEPTH)
        return Launch(self.figures, tiling, self.largest_tensor, {})


@dataclass(frozen=True)
class Compiled:
    launches: list[Launch]
    dropped_configs: int
    compiler: str  # "Triton", unless any launch is of C++
    version: str

    @property
    def figures(self) -> list[Figures]:
        return list(dict.fromkeys(launch.figures for launch in self.launches))


def worst_by_function(launches: Sequence[Figures]) -> dict[str, tuple[int, ...]]:
    """The most registers, spilled bytes and shared bytes."""
    usage: dict[str, tuple[int, ...]] = {}
    for launch in launches:
        own = launch.registers, launch.spill_bytes, launch.shared_bytes
        usage[launch.function] = tuple(map(max, own, usage.get(launch.function, own)))
    return usage


def spill_faults(launches: Sequence[Figures], accepted: Sequence[Figures]) -> list[str]:
    """A function may spill as much as it does in `accepted`."""
    allowed = worst_by_function(accepted)
    found = []
    for function, (_, spilled, _) in worst_by_function(launches).items():
        if spilled > (most := allowed.get(function, (0, 0, 0))[1]):
            advice = ": use smaller tiles or more warps"
            if accepted:
                advice = f", and {most} are stored: use smaller tiles, or accept it with --benchmark-save=NAME"
            found.append(f"{function} spills {spilled} bytes a thread{advice}")
    return found


def faults(launches: Sequence[Figures], target: str, declared_mma: str | None) -> list[str]:
    found = []
    for launch in launches:
        if launch.shared_bytes > SHARED_LIMITS[target]:
            found.append(
                f"{launch.function} needs {launch.shared_bytes} bytes of shared memory, and {target} has "
                f"{SHARED_LIMITS[target]}: use smaller tiles or fewer stages"
            )
    if declared_mma and not any(piece in launch.mma for piece in declared_mma.split("|") for launch in launches):
        used = ", ".join(dict.fromkeys(launch.mma for launch in launches if launch.mma)) or "no tensor cores"
        found.append(f"it declares the instruction {declared_mma!r}, and compiles to {used}")
    return found
