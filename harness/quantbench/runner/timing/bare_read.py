"""read.cu, which reads its bytes and does nothing with them: the least time that a launch of that size can take."""

from collections.abc import Callable
from functools import cache, partial
from math import ceil

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.kernels.nvrtc.kernel import cuda_kernel
from quantbench.runner.devices import Device
from quantbench.runner.timing.timers import probe_timer

READ = cuda_kernel("read.cu", "read")

_THREADS, _PIECE_BYTES, _PIECES_IN_FLIGHT = 512, 16, 4
_BLOCK_BYTES = _THREADS * _PIECES_IN_FLIGHT * _PIECE_BYTES
_MOST_BYTES = 2**33  # it counts pieces in 32 bits
_SAMPLES = 5


def bare_reads(device: Device, size: int) -> dict[str, Callable[[Tensor], None]]:
    """Each way to read a tensor of `size` bytes. There is none without NVRTC and an NVIDIA GPU."""
    try:
        READ.compile(READ.launcher.architecture())
    except Unsupported:
        return {}
    never_written = torch.zeros(1, dtype=torch.int32, device=device.torch_device)

    def read(tensor: Tensor, blocks: int) -> None:
        READ(blocks, _THREADS, (tensor, never_written, size // _PIECE_BYTES))

    # A block for each 32 KiB, or as many as can be resident, each going round its loop.
    blocks = ceil(size / _BLOCK_BYTES)
    resident = 4 * torch.cuda.get_device_properties(device.torch_device).multi_processor_count
    return {f"read.cu x{count}": partial(read, blocks=count) for count in (min(blocks, resident), blocks)}


@cache
def bare_read_seconds(device: Device, size: int) -> float | None:
    """Timed as a cold case of `size` bytes is. None where it cannot be had."""
    size = ceil(size / _PIECE_BYTES) * _PIECE_BYTES
    reads = bare_reads(device, size) if size <= _MOST_BYTES else {}
    try:
        return min((_cold_seconds(read, device, size) for read in reads.values()), default=None)
    except torch.OutOfMemoryError:  # beside the case's own copies
        return None


def _cold_seconds(read: Callable[[Tensor], None], device: Device, size: int) -> float:
    def prepare() -> Callable[[], None]:
        # Random, since hardware can compress constants.
        return partial(read, torch.empty(size // 8, dtype=torch.int64, device=device.torch_device).random_())

    timer = probe_timer(prepare, size, device, hot=False)
    return sorted(timer.sample()[0] for _ in range(_SAMPLES))[_SAMPLES // 2]
