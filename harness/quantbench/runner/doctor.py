"""Whether each kernel runs on this machine, found out by running it on a small problem."""

import platform
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

import torch

from quantbench.checkpoints.model import open_model
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.backends import BACKENDS
from quantbench.kernels.registry import Declaration
from quantbench.operations import operation_named
from quantbench.operations.operation import Problem
from quantbench.results.run import installed_versions
from quantbench.runner.cases.case import Case
from quantbench.runner.cases.matrix import is_named
from quantbench.runner.devices import Device, Machine
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.suite.requests import CheckAfterTiming, CheckBeforeTiming
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.parent import CASE_TIMEOUT

_BATCH = 16


def package_versions() -> dict[str, str]:
    versions = installed_versions(package for backend in BACKENDS.values() for package in backend.packages)
    builds = {name: value for name in ("cuda", "hip") if (value := getattr(torch.version, name))}
    return {"python": platform.python_version()} | versions | {"torch": str(torch.__version__)} | builds


def examine(machine: Machine, kernel_files: Sequence[Path], named: str = "") -> dict[str, Any]:
    devices = [
        {"name": device.name, "target": device.target, "baselines": device.key, "obstacle": device.obstacle}
        for device in (machine.cpu, machine.gpu)
        if device
    ]
    with closing(SuiteClient(kernel_files, Timing(hot=True), CASE_TIMEOUT)) as client:
        kernels = [
            {"name": kernel.key, **kernel_status(machine, kernel, client, named)} for kernel in client.declarations()
        ]
    return {"target": machine.own_target, "devices": devices, "versions": package_versions(), "kernels": kernels}


def kernel_status(machine: Machine, kernel: Declaration, client: SuiteClient, named: str = "") -> dict[str, str]:
    if kernel.backend.is_absent:
        package, targets = kernel.backend.packages[0], ", ".join(kernel.targets)
        return {"status": "cannot run", "reason": f"{package} is not installed; needs {targets}"}
    devices = list(filter(None, map(machine.device_for, kernel.targets)))
    if not devices:
        is_for_this_gpu = machine.gpu and machine.gpu.target in kernel.targets
        reason = machine.gpu.obstacle if machine.gpu and is_for_this_gpu else f"needs {', '.join(kernel.targets)}"
        return {"status": "cannot run", "reason": str(reason)}
    if kernel.backend.takes_minutes and not is_named(kernel, named):
        return {"status": "not tried", "reason": f"it compiles or tunes for minutes: add -k {kernel.backend.name}"}
    attempts, refusals = list(product(devices, kernel.formats)), []
    for device, request in attempts:
        try:
            _check(kernel, device, request, client)
        except Unsupported as error:
            refusals.append(str(error))
        except (KernelFault, InputError) as error:
            return {"status": "fails", "reason": f"{request} on {device.target}: {first_line(error)}"}
    status = "cannot run" if len(refusals) == len(attempts) else "runs"
    return {"status": status, "reason": "; ".join(dict.fromkeys(refusals))}


def _check(kernel: Declaration, device: Device, request: str, client: SuiteClient) -> None:
    operation = operation_named(kernel.op)
    model = open_model(operation.probe_model)
    problem = Problem(operation, model, 1, operation.sites(model)[0], request)
    with client.opened(Case(str(device.target), problem, kernel, _BATCH), device, [_BATCH]):
        client.ask(CheckBeforeTiming())
        client.ask(CheckAfterTiming())
