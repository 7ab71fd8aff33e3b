"""Running a compiled GPU kernel on the CPU, from its PTX."""

from quantbench.simulator.ptx.faults import UndefinedResult
from quantbench.simulator.ptx.launch import execute

__all__ = ["UndefinedResult", "execute"]
