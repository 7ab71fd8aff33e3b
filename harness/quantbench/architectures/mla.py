"""DeepSeek's multi-head latent attention."""

from collections.abc import Sequence

from quantbench.architectures.config import Config
from quantbench.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    heads = config.size("num_attention_heads")
    nope, rope, value = (config.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")

    query, key_value = Section(heads * (nope + rope), heads), Section(heads * (nope + value), heads)
    compress: Projections = {"self_attn.q_a_proj": (Section(query_rank),)} if query_rank else {}
    compress["self_attn.kv_a_proj_with_mqa"] = (Section(kv_rank + rope),)
    query_module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    return [
        ShapeClass("mla_a", "replicated", config.hidden, [compress], layers),
        single("mla_q", "column", query_module, query_rank or config.hidden, query, layers),
        single("mla_kv_b", "column", "self_attn.kv_b_proj", kv_rank, key_value, layers),
        single("attn_out", "row", "self_attn.o_proj", heads * value, Section(config.hidden), layers),
    ]
