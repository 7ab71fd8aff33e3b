"""Records and runs for measurements that are taken outside pytest."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from quantbench.gate.runs import Record, write_run

_PACKAGES = ("torch", "triton", "onnxruntime", "transformers", "nvidia-modelopt", "tensorrt_llm", "quantbench")


def make_record(name: str, samples: Sequence[float], extra_info: Mapping[str, Any]) -> Record:
    """An entry as pytest-benchmark writes it. `samples` are seconds, at least one."""
    from pytest_benchmark.stats import Stats

    stats = Stats()
    for sample in samples:
        stats.update(sample)
    return {
        "group": None,
        "name": name,
        "fullname": name,
        "params": None,
        "param": None,
        "extra_info": dict(extra_info),
        "options": {},
        "stats": stats.as_dict() | {"data": list(samples), "iterations": 1},
    }


def save_records(path: Path, records: Sequence[Record]) -> None:
    write_run(path, describe_run() | {"benchmarks": list(records)})


def describe_run() -> dict[str, Any]:
    """No host name and no path, since runs are shared."""
    packages = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[package] = version(package)
    return {
        "version": version("pytest-benchmark"),
        "datetime": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "commit_info": {"id": "unversioned", "time": None, "dirty": False},
        "machine_info": {
            "system": platform.system(),
            "machine": platform.machine(),
            "python_version": platform.python_version(),
            "packages": packages,
        },
    }
