"""Helpers for an adapter: from a layer's parts to a library's operands. See docs/write-a-kernel/kernels.md."""

from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.kernels.merging import (
    block_scales,
    channel_scales,
    int4_groups,
    nvfp4_factors,
    refuse_act_order,
    require_multiples,
    shared_scale,
    stacked,
)
from quantbench.kernels.swizzle import swizzled_matrix
from quantbench.kernels.tuning import tuned_for_each_m

__all__ = [
    "block_scales",
    "channel_scales",
    "int4_groups",
    "nvfp4_factors",
    "pack_nibbles",
    "refuse_act_order",
    "require_multiples",
    "shared_scale",
    "stacked",
    "swizzled_matrix",
    "tuned_for_each_m",
    "unpack_nibbles",
]
