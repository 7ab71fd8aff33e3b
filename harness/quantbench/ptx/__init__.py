"""Running a compiled GPU kernel on the CPU, from its PTX."""

from quantbench.ptx.faults import UndefinedResult
from quantbench.ptx.launch import execute

__all__ = ["UndefinedResult", "execute"]
