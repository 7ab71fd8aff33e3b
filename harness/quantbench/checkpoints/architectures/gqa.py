"""Grouped-query attention."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.layers import BLOCK_SPARSE, FULL, SLIDING, first_sharing_layer, layer_kinds
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section

_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "value_head_dim")


class HeadSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int


def head_sizes(config: Config) -> HeadSizes:
    """Of the layers that have no sizes of their own."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads: correct one of the two")
    head_dim = config.size("head_dim", default=0)
    if not head_dim and config.hidden % heads:
        raise config.error(f"hidden_size {config.hidden} is no multiple of {heads} heads: add head_dim")
    head_dim = head_dim or config.hidden // heads
    return HeadSizes(heads, kv_heads, head_dim, config.size("value_head_dim", default=head_dim))


def heads_of_layers(config: Config) -> list[HeadSizes]:
    usual, own = head_sizes(config), _own_sizes(config)
    return [head_sizes(config.having(own[layer])) if layer in own else usual for layer in config.layers]


def head_sizes_by_layer(config: Config) -> list[tuple[int, int, int]]:
    """(heads, KV heads, width), for attention kernels. Those read every token, and values as wide as the keys."""
    sizes = heads_of_layers(config)
    if indexer_layers(config):
        raise config.error("its attention reads chosen blocks, and that of --op=attention reads all: use --op=linear")
    if any(own.value_dim != own.head_dim for own in sizes):
        raise config.error("its values and keys differ in width, and those of --op=attention do not: use --op=linear")
    return [own[:3] for own in sizes]


def indexer_layers(config: Config) -> list[int]:
    """MiniMax-M3's, which choose the blocks of tokens to attend to."""
    return [layer for layer, kind in enumerate(config.for_each_layer("layer_types")) if kind == BLOCK_SPARSE]


def _own_sizes(config: Config) -> dict[int, dict[str, Any]]:
    listed = config.get("per_layer_config")
    if listed is None and config.family.has_global_heads:
        sizes = {"head_dim": config.size("global_head_dim")}
        if (kv_heads := config.size("num_global_key_value_heads", default=0)) and config.get("attention_k_eq_v"):
            sizes["num_key_value_heads"] = kv_heads
        return {layer: sizes for layer, kind in enumerate(layer_kinds(config)) if kind == FULL}
    try:
        own = {int(layer): dict(sizes) for layer, sizes in (listed or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise config.error("per_layer_config is malformed: give it an object for each layer's number") from None
    if other := [name for sizes in own.values() for name in sizes if name not in _HEAD_FIELDS]:
        raise config.error(f"per_layer_config sets {other[0]}: only {', '.join(_HEAD_FIELDS)} can differ by layer")
    return own


def shape_classes(config: Config, layers: Sequence[int]) -> list[ShapeClass]:
    sizes, kinds, sharing = heads_of_layers(config), layer_kinds(config), first_sharing_layer(config)
    inputs: dict[tuple[HeadSizes, str], list[int]] = defaultdict(list)
    outputs: dict[HeadSizes, list[int]] = defaultdict(list)
    other = "sliding" if config.family.has_sliding_heads else "global"
    for layer in sorted(layers, key=lambda layer: other == "sliding" and kinds[layer] == SLIDING):
        # Gemma 4's full layers may take their values from k_proj too.
        has_values = not (config.get("attention_k_eq_v") and kinds[layer] == FULL)
        inputs[sizes[layer], "q" if layer >= sharing else "qkv" if has_values else "qk"].append(layer)
        outputs[sizes[layer]].append(layer)

    suffixes = {own: f"_{other}{number if number > 1 else ''}" if number else "" for number, own in enumerate(outputs)}
    home = "mixer" if config.blocks else "self_attn"
    classes = [
        _inputs(config, f"attn_{letters}{suffixes[own]}", home, own, letters, sorted(alike))
        for (own, letters), alike in inputs.items()
    ]
    for own, alike in outputs.items():
        name, width, is_biased = f"attn_out{suffixes[own]}", own.heads * own.value_dim, _has_bias(config, "out")
        classes.append(single(name, "row", f"{home}.o_proj", width, Section(config.hidden), sorted(alike), is_biased))
    return classes + _indexer(config)


def _indexer(config: Config) -> list[ShapeClass]:
    if not (layers := indexer_layers(config)):
        return []
    heads, width, hidden = config.size("index_n_heads"), config.size("index_head_dim"), config.hidden
    query, key = ((f"self_attn.index_{letter}_proj", f"self_attn.indexer.{letter}_proj") for letter in "qk")
    return [  # each has a norm beside it
        single("index_q", "column", query, hidden, Section(heads * width, heads, replicate=True), layers, beside=width),
        single("index_k", "replicated", key, hidden, Section(width), layers, beside=width),
    ]


def _inputs(config: Config, name: str, home: str, sizes: HeadSizes, letters: str, layers: list[int]) -> ShapeClass:
    heads, kv_heads, head_dim, value_dim = sizes
    # An output gate is stored inside q_proj, head by head, so a cut between heads is still right.
    is_gated = config.get("attn_output_gate", "linear_num_value_heads" in config.fields)
    query = Section(heads * head_dim * (2 if is_gated else 1), heads)
    key, value = (Section(kv_heads * width, kv_heads, replicate=True) for width in (head_dim, value_dim))
    sections = dict(zip(letters, (query, key, value), strict=False))
    spellings: list[Projections] = [{f"{home}.{letter}_proj": (section,) for letter, section in sections.items()}]
    if letters == "qkv":
        spellings.append({f"{home}.qkv_proj": (query, key, value)})

    norm = "head" if config.model_type == "glm4_moe" and config.get("use_qk_norm") else config.family.qk_norm
    beside = {"head": len(letters[:2]) * head_dim, "whole": (heads + kv_heads) * head_dim}.get(norm, 0)
    if config.model_type == "gpt_oss":
        beside += heads  # the sinks
    if config.model_type == "step3p5" and config.get("use_head_wise_attn_gate"):
        beside += heads * config.hidden
    is_biased = _has_bias(config, "qkv") or bool(config.get("qkv_bias"))
    return ShapeClass(name, "column", config.hidden, spellings, layers, is_biased=is_biased, beside=beside)


def _has_bias(config: Config, projection: str) -> bool:
    return bool(config.get("attention_bias")) and projection in config.family.attention_bias
