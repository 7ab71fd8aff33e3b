"""Each worker's share of the machine, and the timed cases that cannot be spread over it."""

import os
from collections.abc import Iterable

import pytest
import torch

from quantbench.errors import InputError
from quantbench.phrases import counted
from quantbench.plugin.opt_in import is_opt_in
from quantbench.plugin.suite import suite_of, target_of, uses
from quantbench.runner.devices import OWN_CORES, own_cores

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def thread_variables(workers: int) -> dict[str, str]:
    share = max(1, own_cores() // workers)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(share, int(asked) or share) if asked.isdecimal() else share
    return {OWN_CORES: str(share), **dict.fromkeys(_THREAD_COUNTS, str(threads))}


def gpu_variables(worker: int, workers: int) -> dict[str, str]:
    """Worker i sees only the i-th visible GPU. Where there is none for each, all see what the controller does."""
    if _why_no_gpu_each(workers):
        return {}
    name = (
        "HIP_VISIBLE_DEVICES" if torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    return {name: os.environ[name].split(",")[worker].strip() if name in os.environ else str(worker)}


def require_undisturbed_times(items: Iterable[pytest.Item], workers: int) -> None:
    for item in items:
        device = suite_of(item.config).machine.device_for(target_of(item)) if uses(item, "benchmark") else None
        if not device or item.get_closest_marker("skip"):
            continue
        if is_opt_in(item) or not device.is_gpu:
            kind = "whole models, servers and ranks" if is_opt_in(item) else "CPU cases"
            raise InputError(
                f"timed {kind} would disturb each other under -n, as {item.name} would: "
                "drop -n, or add --benchmark-disable to check accuracy alone"
            )
        if reason := _why_no_gpu_each(workers):
            raise InputError(reason)


def _why_no_gpu_each(workers: int) -> str | None:
    if (count := torch.cuda.device_count()) < workers:
        return f"{workers} workers cannot time their cases on {counted(count, 'GPU')}: use -n {count}"
    if len(models := dict.fromkeys(map(torch.cuda.get_device_name, range(workers)))) > 1:
        return (
            f"one run cannot hold the times of {' and '.join(models)}: name GPUs of one model in CUDA_VISIBLE_DEVICES"
        )
    return None
