"""DeepSeek's multi-head latent attention, and the indexer that makes it sparse."""

from collections.abc import Sequence

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section

_SHARES_INDEXER = ("s", "shared")


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    heads, hidden = config.size("num_attention_heads"), config.hidden
    nope, rope, value = (config.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
    is_biased = bool(config.get("attention_bias"))

    query, key_value = Section(heads * (nope + rope), heads), Section(heads * (nope + value), heads)
    compress: Projections = {"self_attn.q_a_proj": (Section(query_rank),)} if query_rank else {}
    compress["self_attn.kv_a_proj_with_mqa"] = (Section(kv_rank + rope),)
    gate, is_gated = Section(heads * value, heads), config.get("mla_use_output_gate")  # as in Kimi K3
    query_module = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    return [
        ShapeClass("mla_a", "replicated", hidden, [compress], layers, is_biased=is_biased, beside=query_rank + kv_rank),
        single("mla_q", "column", query_module, query_rank or hidden, query, layers),
        single("mla_kv_b", "column", "self_attn.kv_b_proj", kv_rank, key_value, layers),
        single("attn_out", "row", "self_attn.o_proj", heads * value, Section(hidden), layers, is_biased),
        *([single("mla_gate", "column", "self_attn.g_proj", hidden, gate, layers)] if is_gated else []),
        *_indexer(config),
    ]


def indexer_layers(config: Config) -> list[int]:
    """Those with an indexer of their own. The others reuse the tokens that an earlier layer chose."""
    if not config.size("index_head_dim", default=0):
        return []
    pattern = config.get("index_topk_pattern")
    kinds = list(pattern.lower()) if isinstance(pattern, str) else config.for_each_layer("index_topk_pattern")
    if kinds := config.for_each_layer("indexer_types") or kinds:
        return [layer for layer, kind in zip(config.layers, kinds, strict=False) if kind not in _SHARES_INDEXER]
    period = config.size("index_topk_freq", default=1)
    offset = config.size("index_skip_topk_offset", default=0) if "index_skip_topk_offset" in config.fields else 2
    return [layer for layer in config.layers if max(layer - offset + 1, 0) % period == 0]


def _indexer(config: Config) -> list[ShapeClass]:
    if not (layers := indexer_layers(config)):
        return []
    heads, width, rank = config.size("index_n_heads"), config.size("index_head_dim"), config.size("q_lora_rank")
    beside = config.hidden * heads + 2 * width  # the heads' weights, and the key's layer norm
    return [
        single("index_q", "replicated", "self_attn.indexer.wq_b", rank, Section(heads * width), layers),
        single("index_k", "replicated", "self_attn.indexer.wk", config.hidden, Section(width), layers, beside=beside),
    ]
