"""The devices at hand, and the names that their baselines are kept under."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from quantbench.kernels.targets import CPU, target_of

OWN_CORES = "QUANTBENCH_OWN_CORES"  # set for each worker of `pytest -n`

_ASSUMED_CACHE_BYTES = 128 * 2**20  # where the system does not say: too large only costs time


@dataclass(frozen=True)
class Device:
    target: str | None  # None: a GPU that belongs to no target
    name: str
    architecture: str
    cache_bytes: int  # the last level
    place: str  # as torch names it
    obstacle: str | None = None  # why nothing can run on it
    is_simulated: bool = False

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.place)

    @property
    def is_gpu(self) -> bool:
        return self.target != CPU

    @property
    def has_streams(self) -> bool:
        """All GPUs but one that is simulated on CPU tensors."""
        return self.is_gpu and not (self.is_simulated and self.place == "cpu")

    @property
    def key(self) -> str:
        """The folder under baselines/."""
        words = f"{self.architecture} {self.name}" if self.is_gpu else f"cpu {self.name} {self.architecture}"
        return re.sub(r"[^a-z0-9]+", "-", re.sub(r"\((r|tm)\)", "", words.lower())).strip("-")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """For our own work, such as references. Other workers may have the rest."""
    return int(os.environ.get(OWN_CORES) or usable_cores())


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def kernel_threads(count: int) -> Iterator[None]:
    """Holds numpy's BLAS to the count as well."""
    with torch_threads(count), threadpool_limits(count, user_api="blas"):
        yield


@cache
def cpu_device(threads: int = 1) -> Device:
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    # A virtual machine may call every generation just "AMD EPYC".
    generation = f"f{info['family']}m{info.get('model', 0)}" if "family" in info else platform.machine()
    name = info.get("brand_raw") or platform.machine()
    return Device(CPU, name, generation, _last_level_cache(threads), "cpu")


def gpu_device() -> Device | None:
    if not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device()
    properties = torch.cuda.get_device_properties(index)
    cache_bytes, obstacle = properties.L2_cache_size, None
    if torch.version.hip:
        # ROCm answers through torch.cuda too. Its capability means nothing, and its L2 is not the last level.
        architecture, cache_bytes = properties.gcnArchName.partition(":")[0], 256 * 2**20
    else:
        architecture = f"sm{properties.major}{properties.minor}"
        if not _torch_has_code_for(properties.major, properties.minor):
            advice = "the CUDA 12.6 build of torch" if architecture == "sm70" else "a build of torch that has"
            obstacle = f"this build of torch has no {architecture} code: install {advice}"
    return Device(target_of(architecture), properties.name, architecture, cache_bytes, f"cuda:{index}", obstacle)


def _torch_has_code_for(major: int, minor: int) -> bool:
    # Machine code runs on later members of its own generation. PTX ("compute") runs on anything later.
    built = (re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list())
    return any(
        (int(code[2]), int(code[3])) <= (major, minor) and (code[1] == "compute" or int(code[2]) == major)
        for code in filter(None, built)
    )


@dataclass(frozen=True)
class Machine:
    cpu: Device
    gpu: Device | None

    @property
    def own_target(self) -> str:
        return (self.gpu and not self.gpu.obstacle and self.gpu.target) or CPU

    def device_for(self, target: str) -> Device | None:
        if target == CPU:
            return self.cpu
        return self.gpu if target == self.own_target else None

    def why_not(self, target: str) -> str:
        if self.gpu and self.gpu.target == target:
            return str(self.gpu.obstacle)
        here = f"this machine's is {self.gpu.name} ({self.gpu.architecture})" if self.gpu else "torch finds no GPU"
        return f"timed only on a GPU of the {target} family, and {here}"


def _last_level_cache(threads: int) -> int:
    """All that `threads` threads can reach: a large CPU has several, each shared by some of its cores."""
    sizes: dict[tuple[int, str], int] = {}
    for size in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size"):
        level, cores = int(size.with_name("level").read_text()), size.with_name("shared_cpu_list").read_text()
        sizes[level, cores] = int(size.read_text().strip().removesuffix("K")) * 1024
    last = sorted((size for (level, _), size in sizes.items() if level == max(sizes)[0]), reverse=True)
    return sum(last[:threads]) or _ASSUMED_CACHE_BYTES
