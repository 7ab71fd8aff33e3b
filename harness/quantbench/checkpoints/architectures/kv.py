"""What one rank keeps for each request: keys and values, and the state of recurrent layers."""

from dataclasses import dataclass, replace

from quantbench.checkpoints.architectures import gqa, mla
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import RECURRENT, require_known_family
from quantbench.checkpoints.architectures.layers import (
    CHUNKED,
    FULL,
    attention_layers,
    first_sharing_layer,
    layer_kinds,
    state_layers,
    window_of,
)
from quantbench.formats.splits import Section, require_split


@dataclass(frozen=True)
class KvLayout:
    heads: str  # in words
    elements: int  # of one token in one full layer
    full_layers: int
    sliding_layers: int = 0
    window: int = 0
    state_layers: int = 0
    state_bytes: int = 0  # of one request in all those layers, whatever its length and the KV format
    sliding_elements: int = 0  # of one token in one layer with a window
    is_chunked: bool = False  # the window does not slide: it starts afresh at each multiple of its length
    is_latent: bool = False  # MLA
    index_layers: int = 0  # with an indexer for sparse attention, which keeps a key of its own
    index_elements: int = 0
    state_kind: str = "GDN"
    convolution_elements: int = 0  # of one request in one layer
    recurrent_elements: int = 0
    recurrent_bytes: int | None = None  # of one element, where the config says
    is_known: bool = True  # False: the engine decides, and `heads` says why

    def request_elements(self, length: int) -> int:
        per_token = self.elements * self.full_layers + self.index_elements * self.index_layers
        return per_token * length + self.sliding_elements * self.sliding_layers * min(length, self.window)

    def with_state(self, kind: str, layers: int, convolution: int, recurrent: int, width: int | None) -> "KvLayout":
        return replace(
            self,
            state_kind=kind,
            state_layers=layers,
            state_bytes=layers * (2 * convolution + (width or 2) * recurrent),
            convolution_elements=convolution,
            recurrent_elements=recurrent,
            recurrent_bytes=width,
        )


def unknown_layout(reason: str) -> KvLayout:
    return KvLayout(reason, 0, 0, is_known=False)


def plain_layout(layers: int, kv_heads: int, head_dim: int, world: int, value_dim: int | None = None) -> KvLayout:
    value_dim = value_dim or head_dim
    keys = Section(kv_heads * (head_dim + value_dim), kv_heads, replicate=True)  # with the values
    require_split("the KV cache", world, lambda size: None if keys.can_split(size) else f"it has {kv_heads} heads")
    replicated = ", replicated so that each card has a whole one" if world > kv_heads else ""
    values = f" with values of {value_dim}" if value_dim != head_dim else ""
    return KvLayout(f"{kv_heads} KV heads of {head_dim}{values}{replicated}", keys.shard(world).rows, layers)


def kv_layout(config: Config, world: int = 1) -> KvLayout:
    require_known_family(config)
    if config.model_type == "deepseek_v4":
        return unknown_layout("each engine keeps its compressed caches in a way of its own")
    kinds, sharing = layer_kinds(config), first_sharing_layer(config)
    caching = [layer for layer in attention_layers(config) if layer < sharing]
    full, windowed = [i for i in caching if kinds[i] == FULL], [i for i in caching if kinds[i] != FULL]
    layout = replace(_attention(config, full or windowed, world), full_layers=len(full))
    if windowed:
        if len({kinds[layer] for layer in windowed}) > 1:
            raise config.error("layer_types has both sliding and chunked layers: quantbench sizes only one of the two")
        kind, own = kinds[windowed[0]], _attention(config, windowed, world)
        layout = replace(
            layout,
            heads=own.heads if own.heads == layout.heads else f"{layout.heads} ({own.heads} with the window)",
            sliding_layers=len(windowed),
            sliding_elements=own.elements,
            window=window_of(config, kind) or 0,
            is_chunked=kind == CHUNKED,
        )
    if not (recurrent := state_layers(config)):
        return layout
    dtype = config.get("mamba_ssm_cache_dtype") or config.get("mamba_ssm_dtype")
    width = {"float32": 4, "bfloat16": 2, "float16": 2}.get(str(dtype))
    convolution, state = RECURRENT[config.family.state].state_elements(config, world)
    return layout.with_state(config.family.state, len(recurrent), convolution, state, width)


def _attention(config: Config, layers: list[int], world: int) -> KvLayout:
    if rank := config.size("kv_lora_rank", default=0):
        # One latent vector serves as key and value of every head, so each rank needs all of it.
        latent, indexers = rank + config.size("qk_rope_head_dim"), len(mla.indexer_layers(config))
        key = config.size("index_head_dim", default=0)
        words = f"an MLA latent of {latent}" + (f" and an indexer's key of {key}" if indexers else "")
        return KvLayout(
            f"{words}, whole on each card",
            latent,
            len(layers),
            is_latent=True,
            index_layers=indexers,
            index_elements=key,
        )
    by_layer = gqa.heads_of_layers(config)
    alike = [by_layer[layer] for layer in layers] or [gqa.head_sizes(config)]
    sizes = {(own.kv_heads, own.head_dim, own.value_dim) for own in alike}
    if len(sizes) > 1:
        raise config.error("it gives layers of one type different KV heads: quantbench cannot size that")
    kv_heads, head_dim, value_dim = sizes.pop()
    layout = plain_layout(len(layers), kv_heads, head_dim, world, value_dim)
    if not (indexers := len(gqa.indexer_layers(config))):
        return layout
    key = config.size("index_head_dim")
    words = f"{layout.heads}, and in {indexers} layers an indexer's key of {key}, whole on each card"
    return replace(layout, heads=words, index_layers=indexers, index_elements=key)
