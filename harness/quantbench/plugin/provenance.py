"""What a saved run says of its machine and commit. No host name and no path, since baselines are shared."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import pytest
import pytest_benchmark

from quantbench.measure.bandwidth import Ceiling
from quantbench.measure.devices import Device
from quantbench.measure.health import package_versions


def describe_run(config: pytest.Config, ceilings: Mapping[Device, Ceiling]) -> dict[str, Any]:
    commit = config.hook.pytest_benchmark_generate_commit_info(config=config)
    devices = {
        device.key: {
            "name": device.name,
            "target": device.target,
            "cache_bytes": device.cache_bytes,
            "bandwidth_gbps": ceiling.gbps,
            "bandwidth_probe": ceiling.probe,
        }
        for device, ceiling in ceilings.items()
    }
    return {
        "version": pytest_benchmark.__version__,
        "datetime": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit_info": {name: commit.get(name) for name in ("id", "time", "dirty")},
        "machine_info": {
            "system": platform.system(),
            "machine": platform.machine(),
            "python_version": platform.python_version(),
            "packages": package_versions(),
            "devices": devices,
        },
    }
