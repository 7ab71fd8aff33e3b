"""DeepSeek-V4's attention over compressed tokens. Each projection has DeepSeek's name, then that of transformers."""

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section

_SPARSE = "compressed_sparse_attention"  # it has an indexer, and its compressors overlap
_RATES = {"sliding_attention": 0, _SPARSE: 4, "heavily_compressed_attention": 128}


def shape_classes(config: Config) -> list[ShapeClass]:
    hidden, layers, rank = config.hidden, config.layers, config.size("q_lora_rank")
    heads, head_dim, groups = config.size("num_attention_heads"), config.size("head_dim"), config.size("o_groups")
    query, out = Section(heads * head_dim, heads), Section(groups * config.size("o_lora_rank"), groups)
    compress: list[Projections] = [
        {query_name: (Section(rank),), key_name: (Section(head_dim),)}
        for query_name, key_name in (("attn.wq_a", "attn.wkv"), ("self_attn.q_a_proj", "self_attn.kv_proj"))
    ]
    classes = [
        ShapeClass("mla_a", "replicated", hidden, compress, layers, beside=rank + head_dim),
        single("mla_q", "column", ("attn.wq_b", "self_attn.q_b_proj"), rank, query, layers, beside=heads),
        # Each group of heads has its own rows of this one, so it has a linear layer's bytes and FLOP.
        single("attn_out_a", "column", ("attn.wo_a", "self_attn.o_a_proj"), query.rows // groups, out, layers),
        single("attn_out", "row", ("attn.wo_b", "self_attn.o_b_proj"), out.rows, Section(hidden), layers),
    ]
    if indexed := [layer for layer, kind in enumerate(_kinds(config)) if kind == _SPARSE]:
        index_heads = config.size("index_n_heads")
        names = "attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"
        rows = Section(index_heads * config.size("index_head_dim"))
        classes.append(single("index_q", "replicated", names, rank, rows, indexed, beside=hidden * index_heads))
    return classes


def float_parameters(config: Config) -> int:
    """The compressors, and the hyper-connections that mix the residual streams."""
    hidden, streams, given = config.hidden, config.size("hc_mult"), config.get("compress_rates") or {}
    if not isinstance(given, dict) or not all(type(rate) is int for rate in given.values()):
        raise config.error("compress_rates is malformed: give it a whole number for each type of layer")
    total = streams * (streams * hidden + 1) + 1
    for kind in _kinds(config):
        total += 2 * ((2 + streams) * streams * (streams * hidden + 1) + 3)
        rate, head_dim = (_RATES | given)[kind], config.size("head_dim")
        # A compressor has two projections, a bias for each position, and a norm.
        if kind == _SPARSE:
            total += (head_dim + config.size("index_head_dim")) * (2 * (2 * hidden + rate) + 1)
        elif rate:
            total += head_dim * (2 * hidden + rate + 1)
    return total


def _kinds(config: Config) -> list[str]:
    by_rate = {str(rate): kind for kind, rate in _RATES.items()}
    # Both lists may go on, for the MTP layers.
    listed = config.entries("layer_types") or config.entries("compress_ratios")
    kinds = [by_rate.get(str(entry), str(entry)) for entry in listed[: len(config.layers)]]
    if len(kinds) < len(config.layers) or not set(kinds) <= _RATES.keys():
        raise config.error(f"compress_ratios needs one of {', '.join(by_rate)} for each layer: correct it")
    return kinds
