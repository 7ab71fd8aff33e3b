"""Running a compiled GPU kernel on the CPU, from its PTX."""

from quantbench.simulator.ptx.areas import Allocation
from quantbench.simulator.ptx.faults import UndefinedResult
from quantbench.simulator.ptx.launch import execute
from quantbench.simulator.ptx.loading import Reach, describe
from quantbench.simulator.ptx.overlap import TouchedMemory, Unfinished

__all__ = ["Allocation", "Reach", "TouchedMemory", "UndefinedResult", "Unfinished", "describe", "execute"]
