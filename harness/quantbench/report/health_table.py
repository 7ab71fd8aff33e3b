"""`quantbench doctor`'s report as text."""

from collections.abc import Mapping
from typing import Any

from quantbench.report.text import table, wrapped


def health_table(report: Mapping[str, Any]) -> list[str]:
    lines = []
    for device in report["devices"]:
        note = device["obstacle"] or f"baselines in {device['baselines']}"
        lines += wrapped(f"{device['name']}: target {device['target'] or 'none'}, {note}")
    if len(report["devices"]) == 1:
        lines.append("torch finds no GPU. `pytest -m sm120`, or any other target, still compiles and interprets.")
    lines += wrapped(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    rows = ([kernel["name"], kernel["status"], kernel["reason"]] for kernel in report["kernels"])
    return [*lines, f"A bare run times the {report['target']} cases.", "", *table(["<kernel", "<here", "<why"], rows)]
