"""Grouped-query attention."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.layers import FULL, first_sharing_layer, layer_kinds
from quantbench.checkpoints.architectures.shapes import Projections, ShapeClass, single
from quantbench.formats.splits import Section

_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim")


class HeadSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


def head_sizes(config: Config) -> HeadSizes:
    """Of the layers that have no sizes of their own."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads: correct one of the two")
    head_dim = config.size("head_dim", default=0)
    if not head_dim and config.hidden % heads:
        raise config.error(f"hidden_size {config.hidden} is no multiple of {heads} heads: add head_dim")
    return HeadSizes(heads, kv_heads, head_dim or config.hidden // heads)


def head_sizes_by_layer(config: Config) -> list[HeadSizes]:
    usual, own = head_sizes(config), _own_sizes(config)
    return [
        head_sizes(Config(config.given | {"text_config": None} | own[layer], config.origin)) if layer in own else usual
        for layer in config.layers
    ]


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
    sizes, kinds, sharing = head_sizes_by_layer(config), layer_kinds(config), first_sharing_layer(config)
    inputs: dict[tuple[HeadSizes, str], list[int]] = defaultdict(list)
    outputs: dict[HeadSizes, list[int]] = defaultdict(list)
    for layer in layers:
        # Gemma 4's full layers may take their values from k_proj too.
        has_values = not (config.get("attention_k_eq_v") and kinds[layer] == FULL)
        inputs[sizes[layer], "q" if layer >= sharing else "qkv" if has_values else "qk"].append(layer)
        outputs[sizes[layer]].append(layer)

    suffixes = {own: f"_global{number if number > 1 else ''}" if number else "" for number, own in enumerate(outputs)}
    home = "mixer" if config.blocks else "self_attn"
    classes = [
        _inputs(config, f"attn_{letters}{suffixes[own]}", home, own, letters, alike)
        for (own, letters), alike in inputs.items()
    ]
    for own, alike in outputs.items():
        name, width, is_biased = f"attn_out{suffixes[own]}", own.heads * own.head_dim, _has_bias(config, "out")
        classes.append(single(name, "row", f"{home}.o_proj", width, Section(config.hidden), alike, is_biased))
    return classes


def _inputs(config: Config, name: str, home: str, sizes: HeadSizes, letters: str, layers: list[int]) -> ShapeClass:
    heads, kv_heads, head_dim = sizes
    # An output gate is stored inside q_proj, head by head, so a cut between heads is still right.
    is_gated = config.get("attn_output_gate", "linear_num_value_heads" in config.fields)
    query = Section(heads * head_dim * (2 if is_gated else 1), heads)
    key = value = Section(kv_heads * head_dim, kv_heads, replicate=True)
    sections = dict(zip(letters, (query, key, value), strict=False))
    spellings: list[Projections] = [{f"{home}.{letter}_proj": (section,) for letter, section in sections.items()}]
    if letters == "qkv":
        spellings.append({f"{home}.qkv_proj": (query, key, value)})

    norm = "head" if config.model_type == "glm4_moe" and config.get("use_qk_norm") else config.family.qk_norm
    beside = {"head": len(letters[:2]) * head_dim, "whole": (heads + kv_heads) * head_dim}.get(norm, 0)
    if config.model_type == "gpt_oss":
        beside += heads  # the sinks
    is_biased = _has_bias(config, "qkv") or bool(config.get("qkv_bias"))
    return ShapeClass(name, "column", config.hidden, spellings, layers, is_biased=is_biased, beside=beside)


def _has_bias(config: Config, projection: str) -> bool:
    return bool(config.get("attention_bias")) and projection in config.family.attention_bias
