"""A quantized KV cache, simulated: keys and values are rounded on their way in, as an engine stores them."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor

from quantbench.checkpoints.architectures.kv import KvLayout
from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.checkpoints.gguf.names import CONVERSIONS
from quantbench.errors import InputError, Unsupported, first_line
from quantbench.formats.elements import E2M1_MAX, round_to_e2m1, round_to_e4m3

# The engines whose way of storing it is known. The first stands in where none is named.
ENGINES_OF_CACHE = {"fp8": ("vllm", "sglang"), "nvfp4": ("vllm",), "q8_0": ("llamacpp",), "q4_0": ("llamacpp",)}

_LEAST_ROTATION = 64
_PAIRING_MODELS = {conversion.model_type for conversion in CONVERSIONS.values() if conversion.pairs_rotary_rows}
_SCALE_NAME = re.compile(r"layers\.(\d+)\..*\.(kv|k|v)(?:_scale|_proj\.output_scale)$")

Scales = dict[tuple[int, str], Tensor]  # (the layer's number, "k" or "v") -> [1 or heads, 1, 1]


@dataclass(frozen=True)
class KvRounding:
    format: str
    model_type: str
    scales: Scales = field(default_factory=dict)  # an engine takes 1 where the checkpoint has none

    def new_cache(self, config: Any) -> Any:
        """For transformers' `past_key_values`."""
        made = _cache_class()(config=config)
        made.rounding = self
        return made

    def apply(self, states: Tensor, layer: int, side: str) -> Tensor:
        """[B, heads, T, head dim], after the rotary embedding. `side` is "k" or "v"."""
        values = states.float()
        if self.format in ("q8_0", "q4_0"):
            return self._as_in_llamacpp(values, side).to(states.dtype)
        scale = self.scales.get((layer, side), torch.ones(1)).to(values.device)
        if len(scale) not in (1, values.shape[1]):
            raise InputError(f"layer {layer} has {len(scale)} KV scales for {values.shape[1]} heads: export it again")
        return ((round_to_e4m3 if self.format == "fp8" else _to_nvfp4)(values / scale) * scale).to(states.dtype)

    def _as_in_llamacpp(self, values: Tensor, side: str) -> Tensor:
        """Its `attn_rot_k` and `attn_rot_v` spread a head's outliers by a Hadamard matrix, which is its own inverse."""
        width = values.shape[-1]
        is_paired = side == "k" and self.model_type in _PAIRING_MODELS
        order = torch.arange(width).view(2, -1).T.flatten() if is_paired else torch.arange(width)
        # Keys take the largest power of two that divides a head.
        size = 1 if width % _LEAST_ROTATION else width & -width if side == "k" else _LEAST_ROTATION
        rotation = torch.from_numpy(hadamard(size) / size**0.5).to(values)
        rotated = (_blocks(values[..., order], size) @ rotation).flatten(-2)
        rounded = (_to_q8_0 if self.format == "q8_0" else _to_q4_0)(rotated)
        return (_blocks(rounded, size) @ rotation).flatten(-2)[..., order.argsort()]


def _blocks(values: Tensor, size: int) -> Tensor:
    if values.shape[-1] % size:
        raise Unsupported(f"its blocks of {size} do not divide this model's heads of {values.shape[-1]}")
    return values.unflatten(-1, (-1, size))


def _in_steps(blocks: Tensor, step: Tensor) -> Tensor:
    return blocks * torch.where(step == 0, 0, 1 / step)


def _to_q8_0(values: Tensor) -> Tensor:
    blocks = _blocks(values, 32)
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return (_in_steps(blocks, step).round() * step.half()).flatten(-2)


def _to_q4_0(values: Tensor) -> Tensor:
    """The value that is farthest from zero gets the code -8, whichever its sign."""
    blocks = _blocks(values, 32)
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return (((_in_steps(blocks, step) + 8.5).floor().clamp(max=15) - 8) * step.half()).flatten(-2)


def _to_nvfp4(values: Tensor) -> Tensor:
    blocks = _blocks(values, 16)
    step = round_to_e4m3(blocks.abs().amax(-1, keepdim=True) / E2M1_MAX)
    return (round_to_e2m1(_in_steps(blocks, step)) * step).flatten(-2)


def stored_scales(checkpoint: Checkpoint) -> Scales:
    scales: Scales = {}
    for name in checkpoint.store.tensors:
        if match := _SCALE_NAME.search(name):
            scale = checkpoint.store.load(name).float().reshape(-1, 1, 1)
            if not (scale.isfinite() & (scale > 0)).all():
                raise InputError(f"{checkpoint.origin} has a {name} that is not above zero: export it again")
            scales |= {(int(match[1]), side): scale for side in match[2]}
    return scales


@cache
def _cache_class() -> type:
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        rounding: KvRounding

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *more: Any, **options: Any) -> Any:
            stored = self.rounding.apply(keys, layer_idx, "k"), self.rounding.apply(values, layer_idx, "v")
            return super().update(*stored, layer_idx, *more, **options)

    return RoundingCache


@dataclass(frozen=True)
class KvObserver(KvRounding):
    """It rounds nothing, and notes the largest of the keys and of the values in each layer."""

    largest: dict[tuple[int, str], float] = field(default_factory=dict)

    def apply(self, states: Tensor, layer: int, side: str) -> Tensor:
        super().apply(states[:1], layer, side)  # which refuses heads that the format cannot hold
        self.largest[layer, side] = max(self.largest.get((layer, side), 0), float(states.abs().max()))
        return states


def cache_obstacle(
    observe: Callable[[], Collection[object]], kv: str, layout: KvLayout, engine: str | None
) -> str | None:
    """Why its cost cannot be measured, if so. `observe` runs the model, and gives the layers that used the cache."""
    if engine and engine not in (engines := ENGINES_OF_CACHE[kv]):
        return f"it is simulated only as {' or '.join(engines)} stores it, and the engine is {engine}"
    if not layout.is_known or layout.is_latent or layout.index_layers:
        return "engines keep this model's latent or sparse attention in layouts of their own"
    try:
        cached = len(observe())
    except Unsupported as error:
        return str(error)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:  # as where a model wants a class of its own
        return f"transformers takes no other cache for this model ({first_line(error)})"
    if cached < (expected := layout.full_layers + layout.sliding_layers):
        return f"transformers caches only {cached} of this model's {expected} attention layers"
    return None
