"""Gated DeltaNet, the linear attention of the hybrid Qwen models."""

from collections.abc import Sequence

from quantbench.architectures.config import Config
from quantbench.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def linear_attention_layers(config: Config) -> list[int]:
    if kinds := config.entries("layer_types"):
        if len(kinds) != len(config.layers):
            raise config.error(f"layer_types has {len(kinds)} entries for {len(config.layers)} layers: correct one")
        return [layer for layer in config.layers if str(kinds[layer]).lower() == "linear_attention"]
    if not config.size("linear_num_value_heads", default=0):
        return []
    interval = config.size("full_attention_interval", default=4)
    return [layer for layer in config.layers if (layer + 1) % interval]


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    query = key = Section(key_heads * config.size("linear_key_head_dim"), key_heads)
    value = gate = Section(value_heads * config.size("linear_value_head_dim"), value_heads)
    spellings: list[Projections] = [
        {"linear_attn.in_proj_qkv": (query, key, value), "linear_attn.in_proj_z": (gate,)},
        # Qwen3-Next interleaves the four by key head, so it is cut as one block.
        {"linear_attn.in_proj_qkvz": (Section(2 * key.rows + 2 * value.rows, key_heads),)},
    ]
    return [
        ShapeClass("gdn_in", "column", config.hidden, spellings, layers),
        single("gdn_out", "row", "linear_attn.out_proj", value.rows, Section(config.hidden), layers),
    ]
