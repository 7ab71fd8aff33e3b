"""Latency and throughput from the replies that succeeded, as `vllm bench serve` defines them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from quantbench.serving.stream import Reply

PERCENTILES = (50, 90, 99)


def end_to_end(reply: Reply) -> float:
    return reply.arrivals[-1] - reply.sent


def summarize(replies: Sequence[Reply]) -> dict[str, float | None]:
    """What needs a count of tokens is None unless the server gave one for every reply."""
    outputs = [reply.output_tokens for reply in replies if reply.output_tokens is not None]
    prompts = [reply.prompt_tokens for reply in replies if reply.prompt_tokens is not None]
    is_counted, are_prompts_counted = len(outputs) == len(replies), len(prompts) == len(replies)
    counted = zip(replies, outputs, strict=True) if is_counted else ()
    samples = {
        "ttft": [reply.arrivals[0] - reply.sent for reply in replies],
        "tpot": [(reply.arrivals[-1] - reply.arrivals[0]) / (tokens - 1) for reply, tokens in counted if tokens > 1],
        "itl": [gap for reply in replies for gap in _gaps(reply)],
        "e2e": [end_to_end(reply) for reply in replies],
    }
    metrics: dict[str, float | None] = {}
    for name, seconds in samples.items():
        metrics[f"{name}_mean_ms"] = float(np.mean(seconds)) * 1e3 if seconds else None
        metrics |= {f"{name}_p{p}_ms": float(np.percentile(seconds, p)) * 1e3 if seconds else None for p in PERCENTILES}
    duration = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return metrics | {
        "duration_s": duration,
        "requests_per_s": len(replies) / duration,
        "output_tok_per_s": sum(outputs) / duration if is_counted else None,
        "total_tok_per_s": (sum(outputs) + sum(prompts)) / duration if is_counted and are_prompts_counted else None,
        "input_tokens_mean": float(np.mean(prompts)) if are_prompts_counted else None,
        "output_tokens_mean": float(np.mean(outputs)) if is_counted else None,
    }


def _gaps(reply: Reply) -> list[float]:
    # llama.cpp closes with an empty chunk. Where there are more chunks than tokens, that one is surely no token.
    has_closing_chunk = reply.ends_without_text and len(reply.arrivals) > (reply.output_tokens or len(reply.arrivals))
    return [later - earlier for earlier, later in pairwise(reply.arrivals[: -1 if has_closing_chunk else None])]
