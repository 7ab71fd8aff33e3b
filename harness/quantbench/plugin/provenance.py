"""What a run of the suite adds to a saved run's description: its commit, and its devices' ceilings."""

from collections.abc import Mapping
from typing import Any

import pytest

from quantbench.gate.records import describe_run
from quantbench.measure.bandwidth import Ceiling
from quantbench.measure.devices import Device
from quantbench.measure.health import package_versions


def describe_session(config: pytest.Config, ceilings: Mapping[Device, Ceiling]) -> dict[str, Any]:
    commit = config.hook.pytest_benchmark_generate_commit_info(config=config)
    run = describe_run() | {"commit_info": {name: commit.get(name) for name in ("id", "time", "dirty")}}
    run["machine_info"]["packages"] |= package_versions()
    run["machine_info"]["devices"] = {
        device.key: {
            "name": device.name,
            "target": device.target,
            "cache_bytes": device.cache_bytes,
            "bandwidth_gbps": ceiling.gbps,
            "bandwidth_probe": ceiling.probe,
        }
        for device, ceiling in ceilings.items()
    }
    return run
