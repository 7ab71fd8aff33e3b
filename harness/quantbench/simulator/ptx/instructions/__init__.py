"""What each PTX instruction becomes, in terms of the core's handlers."""

from quantbench.simulator.ptx.instructions import (  # noqa: F401
    bulk,
    control,
    conversions,
    floats,
    integers,
    matrices,
    mbarriers,
    memory,
    wgmma,
    wmma,
)
