"""The cache that llama.cpp keeps for a GGUF, from its metadata. The keys mean the same in every architecture."""

import re

from quantbench.checkpoints.architectures.config import MAX_LAYERS
from quantbench.checkpoints.architectures.kv import KvLayout, unknown_layout
from quantbench.checkpoints.gguf.header import GgufHeader
from quantbench.checkpoints.gguf.names import layer_count, whole_setting

# What llama.cpp's code holds, for files that do not say. One layer in so many is a full one.
_PERIODS = {"gemma2": 2, "gpt-oss": 2, "gemma3": 6, "gemma3n": 5, "plamo3": 8}
_PERIODS |= dict.fromkeys(["cohere2", "olmo2", "exaone4", "exaone-moe", "afmoe", "llama4"], 4)
_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_RECURRENT = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")
_KNOWN_KEYS = re.compile(
    r"head_count(_kv)?|(key|value)_length(_mla|_swa)?|sliding_window(_pattern)?|shared_kv_layers|causal|indexer\..*|"
    r".*(epsilon|scale|lora_rank)|group_norm_groups|max_alibi_bias|clamp_kqv|temperature_length"
)


def gguf_layout(header: GgufHeader, notes: list[str]) -> KvLayout:
    prefix = f"{header.architecture}.attention."
    keys = [key.removeprefix(prefix) for key in header.metadata if key.startswith(prefix)]
    if header.setting("block_count") is None or header.setting("attention.causal") is False:
        return unknown_layout("the file describes no decoder")
    if any("compress" in key for key in keys):
        return unknown_layout("each engine keeps its compressed caches in a way of its own")
    if unknown := [key for key in keys if not _KNOWN_KEYS.fullmatch(key)]:
        notes.append(f"the file sets {', '.join(unknown[:20])}, which quantbench does not know: the KV may be wrong")
    if not 0 < (count := layer_count(header)) <= MAX_LAYERS:
        raise header.error(f"it has {count} layers, and the limit is from 1 to {MAX_LAYERS}: convert the model again")

    heads = _for_each_layer(header, "attention.head_count", count, [0] * count)
    kv_heads = _for_each_layer(header, "attention.head_count_kv", count, heads)
    recurrent = {int(match[1]) for match in map(_RECURRENT.match, header.tensors) if match} & set(range(count))
    own = 20 if header.architecture == "gemma3n" else count - whole_setting(header, "attention.shared_kv_layers", 0)
    attending = [
        layer
        for layer in range(min(own, count))
        if kv_heads[layer] and (layer not in recurrent or f"blk.{layer}.attn_output.weight" in header.tensors)
    ]
    if not attending and not recurrent:
        return unknown_layout("the file names no attention heads and no recurrent layers")
    layout = _attention(header, attending, max(heads), kv_heads, notes) if attending else KvLayout("no KV", 0, 0)
    if not recurrent:
        return layout
    convolution, state = _state_elements(header, max(heads))
    return layout.with_state("recurrent", len(recurrent), convolution, state, 4)


def _for_each_layer(header: GgufHeader, key: str, count: int, default: list[int]) -> list[int]:
    value = header.setting(key, default)
    values = value[:count] if isinstance(value, list) else [value] * count
    if len(values) < count or not all(isinstance(number, int) and number >= 0 for number in values):
        raise header.error(f"{header.architecture}.{key} has no count for each layer: convert the model again")
    return values


def _attention(header: GgufHeader, layers: list[int], heads: int, kv_heads: list[int], notes: list[str]) -> KvLayout:
    usual = whole_setting(header, "embedding_length") // max(heads, 1)
    key, value = (whole_setting(header, f"attention.{part}_length", usual) for part in ("key", "value"))
    window_key = whole_setting(header, "attention.key_length_swa", key)
    window_value = whole_setting(header, "attention.value_length_swa", value)
    is_latent = header.setting("attention.key_length_mla") is not None  # the value is then a part of the key
    window, slides = _windows(header, len(kv_heads), notes)
    full = [kv_heads[layer] for layer in layers if not slides[layer]]
    sliding = [kv_heads[layer] for layer in layers if slides[layer]]

    def mean_elements(counts: list[int], width: int) -> int:
        return -(-sum(counts) * (key if is_latent else width) // max(len(counts), 1))

    counts = " or ".join(map(str, sorted({*full, *sliding})))
    words = f"an MLA latent of {key}" if is_latent else f"{counts} KV heads of {key}"
    index = whole_setting(header, "attention.indexer.key_length", 0)
    return KvLayout(
        words,
        mean_elements(full or sliding, key + value),
        len(full),
        len(sliding),
        window if sliding else 0,
        sliding_elements=mean_elements(sliding, window_key + window_value),
        is_chunked=header.architecture == "llama4",
        is_latent=is_latent,
        index_layers=len(full) if index else 0,
        index_elements=index,
    )


def _windows(header: GgufHeader, count: int, notes: list[str]) -> tuple[int, list[bool]]:
    """The window, and whether each layer has it."""
    architecture, key = header.architecture, "attention.sliding_window"
    window = _WINDOWS.get(architecture, 0) if header.setting(key) is None else whole_setting(header, key, 0)
    pattern = header.setting(f"{key}_pattern", _PERIODS.get(architecture))
    if window and isinstance(pattern, list):
        return window, list(map(bool, _for_each_layer(header, f"{key}_pattern", count, [])))
    if window and type(pattern) is int and pattern > 0:
        return window, [(layer + 1) % pattern != 0 for layer in range(count)]
    if window:
        notes.append(f"the file does not say which layers have its window of {window:,}, so all are counted as full")
    return 0, [False] * count


def _state_elements(header: GgufHeader, heads: int) -> tuple[int, int]:
    """(convolution, recurrent) of one request in one layer"""
    hidden = whole_setting(header, "embedding_length")
    if head := whole_setting(header, "wkv.head_size", 0):  # RWKV
        return whole_setting(header, "token_shift_count", 2) * hidden, hidden * head
    if taps := whole_setting(header, "shortconv.l_cache", 0):  # LFM2
        return hidden * (taps - 1), 0
    taps = whole_setting(header, "ssm.conv_kernel")
    if head := whole_setting(header, "kda.head_dim", 0):  # Kimi Linear
        return 3 * (taps - 1) * heads * head, heads * head * head
    inner, state = whole_setting(header, "ssm.inner_size"), whole_setting(header, "ssm.state_size")
    return (taps - 1) * (inner + 2 * whole_setting(header, "ssm.group_count", 0) * state), inner * state
