"""An NVIDIA GPU's clocks, and what held them down, from NVML."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from quantbench.results.record import MachineState
from quantbench.runner.devices import Device

# NVML's bits. Idling and clocks that someone has set are not throttling.
_THROTTLING = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}


@dataclass(frozen=True)
class Clocks:
    sm_mhz: int
    memory_mhz: int
    reasons: int


@cache
def _handle(nvml: Any, device: Device) -> Any:
    nvml.nvmlInit()
    # By UUID, since CUDA_VISIBLE_DEVICES renumbers devices for torch and not for NVML.
    return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device.torch_device).uuid}")


def read_clocks(device: Device) -> list[Clocks]:
    """One reading, or none where NVML has no answer."""
    if not device.architecture.startswith("sm") or device.torch_device.type != "cuda":
        return []
    try:
        import pynvml
    except ImportError:
        return []
    try:
        handle = _handle(pynvml, device)
        speeds = (pynvml.nvmlDeviceGetClockInfo(handle, kind) for kind in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM))
        return [Clocks(next(speeds), next(speeds), pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))]
    except pynvml.NVMLError:
        return []


def summarize(readings: Sequence[Clocks]) -> MachineState:
    """The lowest clocks seen, and every reason for throttling."""
    if not readings:
        return MachineState()
    reasons = {name for bit, name in _THROTTLING.items() if any(reading.reasons & bit for reading in readings)}
    return MachineState(
        sm_mhz=min(reading.sm_mhz for reading in readings),
        memory_mhz=min(reading.memory_mhz for reading in readings),
        throttled_by=sorted(reasons),
    )
