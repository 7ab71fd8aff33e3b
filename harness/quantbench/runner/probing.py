"""In the parent: which probes a kernel still has to meet, and what came of the others."""

import re
import signal
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from quantbench.errors import KernelFault, NotSimulated, Unsupported, first_line
from quantbench.formats.ranges import RANGES
from quantbench.operations.probe import Probe
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.suite.requests import RunProbe
from quantbench.runner.worker.parent import WorkerLost

Ask = Callable[[RunProbe], list[str]]  # with the case's kernel prepared, in a new process if the last was lost


@dataclass
class Caveats:
    """Of a kernel that passed. Each is a sentence that starts with its name."""

    hazards: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what it refuses, or could not be checked on

    def add(self, other: "Caveats") -> None:
        self.hazards[:] = dict.fromkeys(self.hazards + other.hazards)
        self.gaps[:] = dict.fromkeys(self.gaps + other.gaps)


class Probing:
    def __init__(self) -> None:
        self._known: dict[Hashable, Caveats | Exception] = {}

    def run(self, case: Case, device: Device, ask: Ask) -> Caveats:
        """A probe that has failed fails every later case of that kernel and format."""
        kernel, found = case.kernel, Caveats()
        if kernel.refuses:
            refused = ", ".join(RANGES[name] for name in kernel.refuses)
            found.gaps.append(f"{kernel.name} declares that it refuses {refused}, and was not checked on those")
        for probe in case.operation.probes(case.problem):
            if _is_left_to_our_tests(probe, case, device):
                continue
            if probe.needs and any(probe.needs in hazard for hazard in found.hazards):
                found.gaps.append(f"{kernel.name} was not checked on {probe.name}: that takes {probe.needs}")
                continue
            key = case.target, kernel, case.operation.probe_scope(case.problem), probe.name, probe.only_warns
            if key not in self._known:
                self._known[key] = _outcome(probe, kernel.name, ask)
            if isinstance(outcome := self._known[key], Exception):
                raise type(outcome)(str(outcome))
            found.add(outcome)
        return found


def _is_left_to_our_tests(probe: Probe, case: Case, device: Device) -> bool:
    """Filling gigabytes of the host's memory for each built-in kernel would double a run."""
    is_costly = not device.is_gpu or (device.is_simulated and probe.fills_memory)
    return probe.kind == "far" and case.kernel.is_built_in and is_costly


def _outcome(probe: Probe, kernel: str, ask: Ask) -> Caveats | Exception:
    try:
        gaps = ask(RunProbe(probe.name))
    except Unsupported as gap:
        if probe.kind == "check" and isinstance(gap, NotSimulated):
            return NotSimulated(f"on {probe.name}, {gap}")
        gaps = [f"was not checked on {probe.name}: {first_line(gap)}"]
    except KernelFault as fault:
        if probe.kind == "far" and isinstance(fault, WorkerLost) and fault.status in (None, -signal.SIGKILL):
            gaps = [f"was not checked on {probe.name}: it ran out of {'time' if fault.status is None else 'memory'}"]
        elif probe.kind == "hazard" or probe.only_warns:
            return Caveats(hazards=[f"{kernel} {_as_hazard(probe, fault)}"])
        else:
            return KernelFault(f"{fault}\nThat was on {probe.name}" if isinstance(fault, WorkerLost) else str(fault))
    # To refuse a hazard is all that is asked.
    return Caveats(gaps=[f"{kernel} {gap}" for gap in gaps if probe.kind != "hazard" or not gap.startswith("refuses")])


def _as_hazard(probe: Probe, fault: KernelFault) -> str:
    wrong = re.search(r"wrong result [^:]*: (.*)", first_line(fault))
    how, cause = ("is silently wrong", wrong[1]) if wrong else ("crashes", first_line(fault))
    return f"{how} on {probe.name} ({cause}): handle that, or raise quantbench.Unsupported"
