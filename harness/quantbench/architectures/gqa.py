"""Grouped-query attention."""

from collections.abc import Sequence

from quantbench.architectures.config import Config
from quantbench.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def head_sizes(config: Config) -> tuple[int, int, int]:
    """(query heads, KV heads, the width of one head)"""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads: correct one of the two")
    head_dim = config.size("head_dim", default=0)
    if not head_dim and config.hidden % heads:
        raise config.error(f"hidden_size {config.hidden} is no multiple of {heads} heads: add head_dim")
    return heads, kv_heads, head_dim or config.hidden // heads


def shape_classes(config: Config, layers: Sequence[int], gated: bool) -> list[ShapeClass]:
    heads, kv_heads, head_dim = head_sizes(config)
    # An output gate is stored inside q_proj, head by head, so a cut between heads is still right.
    query = Section(heads * head_dim * (2 if gated else 1), heads)
    key = value = Section(kv_heads * head_dim, kv_heads, replicate=True)
    spellings: list[Projections] = [
        {"self_attn.q_proj": (query,), "self_attn.k_proj": (key,), "self_attn.v_proj": (value,)},
        {"self_attn.qkv_proj": (query, key, value)},
    ]
    return [
        ShapeClass("attn_qkv", "column", config.hidden, spellings, layers),
        single("attn_out", "row", "self_attn.o_proj", heads * head_dim, Section(config.hidden), layers),
    ]
