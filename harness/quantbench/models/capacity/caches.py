"""What one request costs in each engine's cache. The rules are those of vLLM 0.35, SGLang 1.0 and llama.cpp."""

from dataclasses import dataclass, replace

from quantbench.checkpoints.architectures.kv import KvLayout
from quantbench.formats.schemes import DENSE, FP8, NVFP4, Q4_0, Q8_0, blocks_along, rounded_up
from quantbench.models.options import one_of

KV_FORMATS = {"bf16": DENSE, "fp16": DENSE, "fp8": FP8, "nvfp4": NVFP4, "q8_0": Q8_0, "q4_0": Q4_0}

_VLLM_BLOCK = 64
# For each request under prefix caching, in GDN and Mamba-2 alike: the running state, the one that it was copied from,
# and a checkpoint from inside the prefill. See MambaManager.max_allocated_blocks_per_request.
_VLLM_STATES = 3
_SGLANG_WINDOW_RATIO, _SGLANG_STATE_RATIO = 0.8, 0.9  # of those pools to the full one
_SGLANG_STATES = 5  # for each running request, under its radix cache and overlap scheduler
_LLAMACPP_PADDING = 256


@dataclass(frozen=True)
class RequestBytes:
    """What one request of full length takes of the cache's budget."""

    attention: float  # its keys and values
    total: float  # the engine's count of tokens follows from this
    running: float = 0.0  # above `total` where a second pool fills first


def kv_bits(name: str) -> float:
    """For one element. A scale for a whole tensor or head weighs nothing beside the cache."""
    scheme = KV_FORMATS[one_of("KV format", name, KV_FORMATS)]
    return scheme.code_bits + (scheme.scale_bits / scheme.block[1] if scheme.block[1] else 0)


def usual_batch_tokens(engine: str | None, vram_gib: float) -> int:
    """vLLM's max_num_batched_tokens as a server on such a card, or llama.cpp's n_ubatch."""
    if engine == "llamacpp":
        return 512
    return 16384 if vram_gib >= 160 else 8192 if vram_gib >= 70 else 2048


def _least(layout: KvLayout, kv: str, length: int, batch_tokens: int) -> RequestBytes:
    attention = layout.request_elements(length) * kv_bits(kv) / 8
    return RequestBytes(attention, attention + layout.state_bytes)


def _full_token_bytes(layout: KvLayout, kv: str) -> float:
    """Of one layer, in vLLM and SGLang."""
    if not layout.index_layers:
        return layout.elements * kv_bits(kv) / 8
    if not layout.is_latent:  # MiniMax-M3's indexer keeps its key in 16 bits
        return layout.elements * kv_bits(kv) / 8 + 2 * layout.index_elements * layout.index_layers / layout.full_layers
    # Sparse MLA has entries of its own, with float32 scales. The indexer's key is always FP8.
    latent = {("fp8", 576): 656, ("nvfp4", 576): 352}.get((kv, layout.elements), layout.elements * kv_bits(kv) / 8)
    return latent + layout.index_elements * (1 + 4 / 128) * layout.index_layers / layout.full_layers


def _vllm(layout: KvLayout, kv: str, length: int, batch_tokens: int) -> RequestBytes:
    """Every layer takes pages of one size from one pool, in groups of equally many layers."""
    full, sliding = _full_token_bytes(layout, kv), layout.sliding_elements * kv_bits(kv) / 8
    page = _VLLM_BLOCK * max(full, sliding)
    if layout.state_layers:  # the block grows until a page holds a state
        page *= -(-layout.state_bytes / layout.state_layers // page)

    counts = (layout.full_layers, layout.sliding_layers, layout.state_layers)
    fewest, most = min(filter(None, counts)), max(counts)
    group = most if most < 1.5 * fewest else fewest
    full_layers, sliding_layers, state_layers = (rounded_up(count, group) for count in counts)

    pages = full_layers * blocks_along(length, int(page // full))
    if sliding_layers:
        # Two batches are in flight, and a sliding window seldom starts where a block does.
        kept = min(layout.window - (0 if layout.is_chunked else 1) + 2 * batch_tokens, length)
        pages += sliding_layers * (blocks_along(kept, int(page // sliding)) + (0 if layout.is_chunked else 1))
    return RequestBytes(pages * page, (pages + _VLLM_STATES * state_layers) * page)


def _sglang(layout: KvLayout, kv: str, length: int, batch_tokens: int) -> RequestBytes:
    """It divides the budget between its pools in fixed ratios, whatever the length."""
    ratio = _SGLANG_WINDOW_RATIO if layout.full_layers else 1  # with windows alone, it keeps whole sequences
    sliding = layout.sliding_layers * layout.sliding_elements * kv_bits(kv) / 8
    token_bytes = layout.full_layers * _full_token_bytes(layout, kv) + ratio * sliding
    attention = token_bytes * length
    if not layout.state_layers:
        return RequestBytes(attention, attention, token_bytes * min(layout.window, length) / ratio)
    state = 2 * layout.convolution_elements + (layout.recurrent_bytes or 4) * layout.recurrent_elements
    states = _SGLANG_STATES * layout.state_layers * state / _SGLANG_STATE_RATIO
    return RequestBytes(attention, attention * (1 + _SGLANG_STATE_RATIO), states * (1 + _SGLANG_STATE_RATIO))


def _llamacpp(layout: KvLayout, kv: str, length: int, batch_tokens: int) -> RequestBytes:
    """Each slot has its own cells. It uses no window in a model that has nothing else, and keeps states in float32."""
    kept = min(layout.window + batch_tokens, length) if layout.full_layers else length
    cells, window_cells = (rounded_up(count, _LLAMACPP_PADDING) for count in (length, kept))
    attention = replace(layout, window=window_cells).request_elements(cells) * kv_bits(kv) / 8
    state = 4 * layout.state_layers * (layout.convolution_elements + layout.recurrent_elements)
    return RequestBytes(attention, attention + state)


RULES = {"vllm": _vllm, "sglang": _sglang, "llamacpp": _llamacpp}


def request_bytes(layout: KvLayout, kv: str, length: int, engine: str | None, batch_tokens: int) -> RequestBytes:
    """With no engine, the least that any could take. So too for a model without attention, unless in llama.cpp."""
    has_attention = layout.full_layers or layout.sliding_layers
    rule = RULES[engine] if engine and (has_attention or engine == "llamacpp") else _least
    return rule(layout, kv, length, batch_tokens)


def rule_notes(layout: KvLayout, engine: str | None, batch_tokens: int) -> list[str]:
    windows = {
        "vllm": f"vLLM keeps a window and two batches of {batch_tokens:,} tokens (--batch-tokens; 2,048 on an A100)",
        "sglang": "SGLang gives window layers 0.8 of the full pool, and all of it for Gemma 3 on its fa3 back end",
        "llamacpp": f"llama.cpp keeps a window and one batch of {batch_tokens:,} tokens in each slot",
    }
    states = {
        "vllm": f"vLLM keeps {_VLLM_STATES} padded states for each request under prefix caching, which is its default",
        "sglang": f"SGLang gives states 0.9/1.9 of the budget, and {_SGLANG_STATES} to each running request, "
        "so concurrency may be under tokens / length",
        "llamacpp": "llama.cpp keeps one float32 state in each slot",
    }
    if engine == "sglang" and layout.index_layers and not layout.is_latent:
        return ["the indexer's key is counted in 16 bits; on an H100 or H200, SGLang keeps it in FP8 with an fp8 cache"]
    if engine:
        kinds = (windows, layout.sliding_layers), (states, layout.state_layers)
        return [by_engine[engine] for by_engine, layers in kinds if layers]
    if layout.sliding_layers or layout.state_layers:
        return ["upper bounds: engines keep more for windows and states than this. Add --engine NAME"]
    if layout.index_layers:
        kept = "FP8" if layout.is_latent else "16 bits"
        return [f"the indexer's key is counted in the KV format; vLLM and SGLang keep it in {kept}. Add --engine NAME"]
    return []
