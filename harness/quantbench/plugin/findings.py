"""What cases leave behind, beside their records. It is plain data, so that one process can hand it to another."""

from dataclasses import dataclass, field
from typing import TypeVar

from quantbench.report.compiler_table import CompiledCase
from quantbench.report.simulation_table import SimulatedCase
from quantbench.results.run import Run
from quantbench.runner.devices import Device
from quantbench.runner.recording import CaseMetrics


@dataclass
class Findings:
    compiled: list[CompiledCase] = field(default_factory=list)
    simulated: list[SimulatedCase] = field(default_factory=list)
    metrics: list[tuple[Device, CaseMetrics]] = field(default_factory=list)  # of each timed case
    backends: dict[str, dict[str, str]] = field(default_factory=dict)  # the packages of each that was timed
    skips: list[tuple[str, str]] = field(default_factory=list)  # the reason, and the kernel
    hazards: list[str] = field(default_factory=list)  # as in `Caveats`, and repeated for each case
    gaps: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # that belong to no one case. They fail the run, and are saved


Growing = TypeVar("Growing", Findings, Run)


def move_into(target: Growing, source: Growing) -> Growing:
    """The contents of every list and dict. They stay the same objects, since others hold on to them."""
    for name, contents in vars(source).items():
        if isinstance(contents, list | dict):
            own = getattr(target, name)
            (own.extend if isinstance(own, list) else own.update)(contents)
            contents.clear()
    return target
