"""quantbench.cuda_kernel"""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from quantbench.errors import InputError, KernelFault
from quantbench.kernels.nvrtc.building import build
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.kernels.nvrtc.driver import Gpu
from quantbench.kernels.nvrtc.launch import CudaLaunch, as_arguments, as_extents, directive
from quantbench.kernels.nvrtc.overlap import require_declared_overlap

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
            if not (isinstance(architecture, str) and re.fullmatch(r"sm\d+", architecture)):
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
        Its `@quantbench.kernel` must then say `overlaps=True`.
        """
        architecture = self.launcher.architecture()
        binary = self.compile(architecture)
        blocks = as_extents("cluster", (directive(binary, "reqnctapercluster") or 1) if cluster is None else cluster)
        if (overlap or blocks != (1, 1, 1)) and int(architecture[2:]) < _FIRST_WITH_CLUSTERS:
            raise KernelFault(f"{self._name} asks for a cluster or for overlap, and {architecture} has neither")
        if overlap:
            require_declared_overlap(self._name)
        sizes = as_extents("grid", grid), as_extents("block", block)
        arguments = as_arguments(self._name, binary, args)
        shared_bytes = int(shared_mem) if isinstance(shared_mem, np.integer) else shared_mem
        launch = CudaLaunch(self._name, binary, *sizes, arguments, shared_bytes, blocks, overlap, self._carveout)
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
    if "__global__" in str(path):
        raise InputError("cuda_kernel takes a path, and got source code: save it in a .cu file")
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f"a CUDA kernel's name cannot be {name!r}: give that of a __global__ function")
    if not isinstance(defines or {}, Mapping):
        raise InputError(f'defines cannot be {defines!r}: give a dict, such as {{"WARPS": 4}}')
    if shared_carveout is not None and not (isinstance(shared_carveout, int) and 0 <= shared_carveout <= 100):
        raise InputError(f"shared_carveout cannot be {shared_carveout!r}: give a whole percentage, from 0 to 100")
    include_dirs = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
    options = [options] if isinstance(options, str) else options
    folder = Path(sys._getframe(1).f_globals.get("__file__", "")).parent
    source, folders = (folder / path).resolve(), [(folder / given).resolve() for given in include_dirs]
    if not source.is_file():
        raise InputError(f"there is no CUDA source {source}: give its path from the calling file's folder")
    if missing := [included for included in folders if not included.is_dir()]:
        raise InputError(f"there is no folder {missing[0]}: check include_dirs")
    macros = [f"-D{key}={int(value) if isinstance(value, bool) else value}" for key, value in (defines or {}).items()]
    return CudaKernel(source, name, [*macros, *options], folders, shared_carveout)
