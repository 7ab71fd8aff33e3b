"""What one rank keeps for each request: keys and values, and the state of linear attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantbench.architectures import gdn, gqa
from quantbench.architectures.config import Config
from quantbench.architectures.decoder import require_known_family
from quantbench.formats.splits import Section, require_split

_MAX_WINDOW = 2**31


@dataclass(frozen=True)
class KvLayout:
    heads: str  # in words
    elements: int  # of one token in one layer
    full_layers: int
    sliding_layers: int = 0
    window: int = 0
    state_layers: int = 0
    state_bytes: int = 0  # of one request in all those layers, whatever its length and the KV format

    def request_elements(self, length: int) -> int:
        return self.elements * (self.full_layers * length + self.sliding_layers * min(length, self.window))


def plain_layout(layers: int, kv_heads: int, head_dim: int, world: int) -> KvLayout:
    keys = Section(kv_heads * head_dim, kv_heads, replicate=True)
    require_split("the KV cache", world, lambda size: None if keys.can_split(size) else f"it has {kv_heads} heads")
    replicated = ", replicated so that each card has a whole one" if world > kv_heads else ""
    return KvLayout(f"{kv_heads} KV heads of {head_dim}{replicated}", 2 * keys.shard(world).rows, layers)


def kv_layout(config: Config, world: int = 1) -> KvLayout:
    require_known_family(config)
    linear = gdn.linear_attention_layers(config)
    attending = [layer for layer in config.layers if layer not in linear]
    if rank := config.size("kv_lora_rank", default=0):
        # One latent vector serves as key and value of every head, so each rank needs all of it.
        latent = rank + config.size("qk_rope_head_dim")
        heads, elements = f"an MLA latent of {latent}, whole on each card", latent
    else:
        plain = plain_layout(len(attending), *gqa.head_sizes(config)[1:], world)
        heads, elements = plain.heads, plain.elements
    sliding = _sliding_layers(config, attending)
    window = config.size("sliding_window", limit=_MAX_WINDOW) if sliding else 0
    state = len(linear) * _state_bytes(config, world) if linear else 0
    return KvLayout(heads, elements, len(attending) - sliding, sliding, window, len(linear), state)


def _sliding_layers(config: Config, layers: Sequence[int]) -> int:
    fields, family = config.fields, config.model_type
    if not fields.get("sliding_window") or not fields.get("use_sliding_window", True):
        return 0
    if kinds := config.entries("layer_types"):
        return sum(str(kinds[layer]).lower() == "sliding_attention" for layer in layers)
    # Older configs leave the pattern to each family's code.
    if family in ("gemma2", "gemma3", "gpt_oss"):
        period = config.size("sliding_window_pattern", default=6) if family == "gemma3" else 2
        return sum((layer + 1) % period != 0 for layer in layers)
    boundary = config.size("max_window_layers", default=0)
    if family == "qwen2_moe":
        return sum(layer % 2 == 0 and layer < boundary for layer in layers)
    if family in ("qwen2", "qwen3"):
        return sum(layer >= boundary for layer in layers)
    if family == "smollm3":
        return len(layers) // config.size("no_rope_layer_interval", default=4)
    return len(layers) if family in ("", "mistral", "mixtral", "phi3", "qwen3_moe") else 0


def _state_bytes(config: Config, world: int) -> int:
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    convolution = (2 * key_heads * key_dim + value_heads * value_dim) * (config.size("linear_conv_kernel_dim") - 1)
    recurrent = value_heads * value_dim * key_dim
    return (2 * convolution + (4 if config.fields.get("mamba_ssm_dtype") == "float32" else 2) * recurrent) // world
