"""The rate at which a device reads its memory: the ceiling for a cold decode kernel."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels.native.library import default_core, read_all, threads_for
from quantbench.runner.devices import Device
from quantbench.runner.timing.bare_read import bare_reads
from quantbench.runner.timing.timers import probe_timer, undisturbed

IMPOSSIBLE_SHARE = 1.5
_CACHE_MULTIPLE = 8
_LEAST_BYTES = 2**28
_LEAST_GPU_BYTES = 2**30  # a launch costs a few microseconds, which is then under 1% of the read
_COLUMNS = 4096
_REPEATS = 5

Probe = Callable[[Tensor], object]  # reads all of a float32 [rows, 4096] once


def _probes(device: Device, size: int) -> dict[str, Probe]:
    vector = torch.ones(_COLUMNS, device=device.torch_device)
    probes: dict[str, Probe] = {
        "sum": torch.sum,
        "amax": torch.amax,
        "dot": lambda matrix: torch.dot(*matrix.view(2, -1)),
        "mv": lambda matrix: matrix @ vector,
    }
    if device.is_gpu:
        probes |= bare_reads(device, size)
    else:
        with suppress(Unsupported, InputError):  # the native cases say why there is no core
            threads_for(default_core())
            probes |= {f"native x{streams}": partial(read_all, streams=streams) for streams in (2, 4, 8)}
    return probes


class BandwidthCeiling:
    """The best of several probes, on the threads that torch is set to."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.gbps = 0.0
        self.probe = ""
        self._measure()

    def admit(self, gbps: float) -> None:
        """Refuse a cold rate that memory cannot have delivered."""
        if gbps > self.gbps:
            self._measure()  # the probes may have run in a slow moment
        if gbps > IMPOSSIBLE_SHARE * self.gbps:
            self._measure(is_final=True)
        if gbps > IMPOSSIBLE_SHARE * self.gbps:
            raise KernelFault(
                f"{gbps:.0f} GB/s from cold memory is far above this device's {self.gbps:.0f} GB/s, so it is not "
                "recorded: the kernel skips work, or shares weights between prepared copies"
            )

    def _measure(self, is_final: bool = False) -> None:
        """A final measurement can fail a kernel, so it raises CoresBusy sooner than read low."""
        device = self._device
        least = _LEAST_GPU_BYTES if device.is_gpu else _LEAST_BYTES
        rows = max(least, _CACHE_MULTIPLE * device.cache_bytes) // (8 * _COLUMNS) * 2
        # numpy asks for huge pages, as the fastest kernel might. Random, since hardware can compress constants.
        values = np.empty((rows, _COLUMNS), dtype=np.float32)
        values[:] = np.random.default_rng(0).random(_COLUMNS, dtype=np.float32)
        matrix = torch.from_numpy(values).to(device.torch_device)
        for name, probe in _probes(device, matrix.nbytes).items():
            gbps = matrix.nbytes / self._best_seconds(probe, matrix, is_final) / 1e9
            if gbps > self.gbps:
                self.gbps, self.probe = gbps, name

    def _best_seconds(self, probe: Probe, matrix: Tensor, is_final: bool) -> float:
        timer = probe_timer(lambda: partial(probe, matrix), matrix.nbytes, self._device, hot=False)

        def sample() -> float:
            return timer.sample()[0]

        return min(undisturbed(sample, timer) if is_final else sample() for _ in range(_REPEATS))
