"""Gated DeltaNet, the linear attention of the hybrid Qwen models."""

from collections.abc import Sequence

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    query = key = Section(key_heads * config.size("linear_key_head_dim"), key_heads)
    value = gate = Section(value_heads * config.size("linear_value_head_dim"), value_heads)
    spellings: list[Projections] = [
        {"linear_attn.in_proj_qkv": (query, key, value), "linear_attn.in_proj_z": (gate,)},
        # Qwen3-Next interleaves the four by key head, so it is cut as one block.
        {"linear_attn.in_proj_qkvz": (Section(2 * key.rows + 2 * value.rows, key_heads),)},
    ]
    # Two gates, each a projection and a constant for every head; the output's norm; the convolution.
    beside = 2 * value_heads * (config.hidden + 1) + config.size("linear_value_head_dim")
    beside += (2 * key.rows + value.rows) * config.size("linear_conv_kernel_dim")
    return [
        ShapeClass("gdn_in", "column", config.hidden, spellings, layers, beside=beside),
        single("gdn_out", "row", "linear_attn.out_proj", value.rows, Section(config.hidden), layers),
    ]


def state_elements(config: Config, world: int) -> tuple[int, int]:
    """(convolution, recurrent) of one request in one layer, on one rank"""
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    convolution = (2 * key_heads * key_dim + value_heads * value_dim) * (config.size("linear_conv_kernel_dim") - 1)
    return convolution // world, value_heads * value_dim * key_dim // world
