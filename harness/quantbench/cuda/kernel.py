"""quantbench.cuda_kernel"""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from quantbench.cuda.building import build
from quantbench.cuda.driver import Gpu
from quantbench.cuda.launch import CudaLaunch, as_arguments, as_extents, directive
from quantbench.cuda.nvrtc import Binary
from quantbench.errors import InputError, KernelFault

_FIRST_WITH_CLUSTERS = 90


class Launcher(Protocol):
    def architecture(self) -> str: ...

    def run(self, launch: CudaLaunch) -> None: ...


class CudaKernel:
    launcher: ClassVar[Launcher] = Gpu()  # the checks that need no GPU put their own here

    def __init__(
        self, source: Path, name: str, options: Sequence[str], include_dirs: Sequence[Path], carveout: int | None
    ) -> None:
        self._source, self._name, self._options, self._include_dirs = source, name, options, include_dirs
        self._carveout = carveout
        self._binaries: dict[str, Binary] = {}

    def compile(self, architecture: str) -> Binary:
        """For an architecture such as "sm120", with no GPU. The result has `ptx`, `cubin` and `entry`."""
        if architecture not in self._binaries:
            if not re.fullmatch(r"sm\d+", architecture):
                raise InputError(f"CUDA C++ cannot be compiled for {architecture!r}: name one such as 'sm90'")
            binary = build(self._source, self._name, self._options, self._include_dirs, architecture)
            self._binaries[architecture] = binary
        return self._binaries[architecture]

    def __call__(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[object],
        shared_mem: int = 0,
        cluster: int | Sequence[int] | None = None,
        overlap: bool = False,
    ) -> None:
        """Launch it on torch's current stream.

        `args`: a tensor or None is a pointer, an int is int32, a float is float32, and a numpy scalar is its own type.
        `shared_mem` is the bytes of `extern __shared__` memory.
        `cluster` is the blocks of one cluster. It needs sm90 or later.
        `overlap` lets it start before the kernel ahead of it has ended (programmatic dependent launch, sm90 or later).
        """
        architecture = self.launcher.architecture()
        binary = self.compile(architecture)
        blocks = as_extents("cluster", cluster or directive(binary, "reqnctapercluster") or 1)
        if (overlap or blocks != (1, 1, 1)) and int(architecture[2:]) < _FIRST_WITH_CLUSTERS:
            raise KernelFault(f"{self._name} asks for a cluster or for overlap, and {architecture} has neither")
        sizes = as_extents("grid", grid), as_extents("block", block)
        arguments = as_arguments(self._name, binary, args)
        launch = CudaLaunch(self._name, binary, *sizes, arguments, int(shared_mem), blocks, overlap, self._carveout)
        self.launcher.run(launch)


def cuda_kernel(
    path: str | os.PathLike[str],
    name: str,
    defines: Mapping[str, object] | None = None,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] = (),
    shared_carveout: int | None = None,
) -> CudaKernel:
    """A `__global__` function of a CUDA C++ file. It is compiled at its first launch, and cached.

    `path` and `include_dirs` are taken from the folder of the calling file.
    `name` may be an instance of a template, such as "gemv<half, 4>".
    `defines` are macros.
    `options` go to NVRTC, such as "--use_fast_math".
    `shared_carveout` is the percentage of L1 that it prefers to have as shared memory.
    """
    folder = Path(sys._getframe(1).f_globals.get("__file__", "")).parent
    source, folders = (folder / path).resolve(), [(folder / each).resolve() for each in include_dirs]
    if not source.is_file():
        raise InputError(f"there is no CUDA source {source}: give its path from the calling file's folder")
    if missing := [each for each in folders if not each.is_dir()]:
        raise InputError(f"there is no folder {missing[0]}: check include_dirs")
    macros = [f"-D{key}={int(value) if isinstance(value, bool) else value}" for key, value in (defines or {}).items()]
    return CudaKernel(source, name, [*macros, *options], folders, shared_carveout)
