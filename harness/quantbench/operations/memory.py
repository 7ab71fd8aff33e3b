"""How much memory there is for operands."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OUR_OWN_BYTES = 2**31  # the system, pytest, and a worker with torch in it


@cache
def host_bytes() -> int:
    """Not what is free at the moment, so that the same cases run every time."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return max(min(limits) - _OUR_OWN_BYTES, min(limits) // 2)


def gpu_bytes(device: torch.device) -> int:
    """With what this process holds already."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def tightest_memory(device: torch.device, on_device: int, on_host: int) -> tuple[str, int, int]:
    """For operands of so many bytes: "host" or "GPU", whichever they fill more, with the bytes needed and its room."""
    if device.type == "cpu":
        return "host", on_device + on_host, host_bytes()
    room = gpu_bytes(device)
    return ("host", on_host, host_bytes()) if on_host * room >= on_device * host_bytes() else ("GPU", on_device, room)
