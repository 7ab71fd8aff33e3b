"""Kimi Delta Attention, the linear attention of Kimi Linear and Kimi K3."""

from collections.abc import Sequence

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def _sizes(config: Config) -> tuple[int, int, int]:
    """(heads, the width of each, the convolution's taps)"""
    return config.size("linear_num_heads"), config.size("linear_head_dim"), config.size("linear_conv_kernel_dim")


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    (heads, width, taps), hidden = _sizes(config), config.hidden
    inner, narrow = Section(heads * width, heads), (Section(width),)
    # The decay goes through one head's width. So does the output's gate, except in K3.
    has_full_gate = config.get("use_full_rank_gate")
    inputs: Projections = {f"self_attn.{letter}_proj": (inner,) for letter in ("qkvg" if has_full_gate else "qkv")}
    decays = "self_attn", "self_attn.forget_gate"  # on disk, and in transformers
    gate: Projections = {} if has_full_gate else {"self_attn.g_a_proj": narrow}
    low_ranks = [{f"{home}.f_a_proj": narrow} | gate for home in decays]
    # Each head's step size and rate of decay; the decay's bias; the convolution; the output's norm.
    beside = heads * (hidden + 1) + inner.rows + 3 * inner.rows * taps + width
    return [
        ShapeClass("kda_in", "column", hidden, [inputs], layers, beside=beside),
        ShapeClass("kda_a", "replicated", hidden, low_ranks, layers),
        single("kda_decay", "column", [f"{home}.f_b_proj" for home in decays], width, inner, layers),
        *([single("kda_gate", "column", "self_attn.g_b_proj", width, inner, layers)] if gate else []),
        single("kda_out", "row", "self_attn.o_proj", inner.rows, Section(hidden), layers),
    ]


def state_elements(config: Config, world: int) -> tuple[int, int]:
    """(convolution, recurrent) of one request in one layer, on one rank"""
    heads, width, taps = _sizes(config)
    return 3 * heads * width * (taps - 1) // world, heads * width * width // world
