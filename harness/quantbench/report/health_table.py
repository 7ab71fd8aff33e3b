"""`quantbench doctor`'s report as text."""

from collections.abc import Mapping
from typing import Any

from quantbench.report.sheet import Sheet


def health_sheets(report: Mapping[str, Any]) -> list[Sheet]:
    lines = []
    for device in report["devices"]:
        note = device["obstacle"] or f"baselines in {device['baselines']}"
        lines.append(f"{device['name']}: target {device['target'] or 'none'}, {note}")
    if len(report["devices"]) == 1:
        lines.append(
            "torch finds no GPU. `pytest -m sm120`, or any other target, checks its kernels on a simulated one."
        )
    lines.append(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    lines.append(f"A bare run times the {report['target']} cases.")
    rows = [[kernel["name"], kernel["status"], kernel["reason"]] for kernel in report["kernels"]]
    return [Sheet(notes=lines), Sheet("", ["<kernel", "<here", "<why"], rows)]
