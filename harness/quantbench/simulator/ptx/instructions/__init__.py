"""What each PTX instruction becomes, in terms of the core's handlers."""

from quantbench.simulator.ptx.instructions import control, conversions, floats, integers, matrices, memory, wmma  # noqa: F401
