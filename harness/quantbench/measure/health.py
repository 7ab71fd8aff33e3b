"""Whether each kernel runs on this machine, found out by running it on a small layer."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from typing import Any

import torch

from quantbench.errors import Unsupported, first_line
from quantbench.formats.encoding import draw_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.kernels.registry import Kernel
from quantbench.measure.devices import Device, Machine
from quantbench.measure.subject import Subject, as_given_to, draw_trials, prepare_copies
from quantbench.measure.timers import Timing

_SIZE, _ROWS = 512, 16


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "onnxruntime", "tensorrt_llm", "quantbench"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions | {name: value for name in ("cuda", "hip") if (value := getattr(torch.version, name))}


def examine(machine: Machine, kernels: Sequence[Kernel]) -> dict[str, Any]:
    devices = [
        {"name": each.name, "target": each.target, "baselines": each.key, "obstacle": each.obstacle}
        for each in (machine.cpu, machine.gpu)
        if each
    ]
    return {
        "target": machine.own_target,
        "devices": devices,
        "versions": package_versions(),
        "kernels": [{"name": kernel.name, **_status(machine, kernel)} for kernel in kernels],
    }


def _status(machine: Machine, kernel: Kernel) -> dict[str, str]:
    devices = list(filter(None, map(machine.device_for, kernel.targets)))
    if not devices:
        is_for_this_gpu = machine.gpu and machine.gpu.target in kernel.targets
        reason = machine.gpu.obstacle if machine.gpu and is_for_this_gpu else f"needs {', '.join(kernel.targets)}"
        return {"status": "cannot run", "reason": str(reason)}
    attempts, refusals = list(product(devices, kernel.formats)), []
    for device, format_name in attempts:
        try:
            _check(kernel, device, format_name)
        except Unsupported as error:
            refusals.append(str(error))
        except Exception as error:  # whatever a kernel raises is this command's finding
            return {"status": "fails", "reason": f"{format_name} on {device.target}: {first_line(error)}"}
    status = "cannot run" if len(refusals) == len(attempts) else "runs"
    return {"status": status, "reason": "; ".join(dict.fromkeys(refusals))}


@torch.no_grad()
def _check(kernel: Kernel, device: Device, format_name: str) -> None:
    dtype = kernel.dtype_on(str(device.target))
    layer = as_given_to(Linear((draw_part(_SIZE, _SIZE, choose_scheme(format_name, _SIZE), seed=0),)), dtype)
    trials = draw_trials(layer, dtype, kernel.activations, {_ROWS: _ROWS})[_ROWS]
    subject = Subject(prepare_copies(kernel, layer, device, hot=True), trials, device, Timing(hot=True))
    subject.check_before_timing()
    subject.check_after_timing()
