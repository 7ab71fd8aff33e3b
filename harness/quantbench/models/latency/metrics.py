"""Latency and throughput from the replies that succeeded, as `vllm bench serve` defines them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from quantbench.models.latency.stream import Reply

PERCENTILES = (50, 90, 99)

_BURST_GAP = 0.25e-3  # seconds a chunk: 4,000 tokens a second in one stream is no GPU's pace


def end_to_end(reply: Reply) -> float:
    return reply.arrivals[-1] - reply.sent


def first_token(reply: Reply) -> int:
    """The first chunk that holds a token. One without text may still hold a special token, or half a character."""
    arrivals, empty = reply.arrivals, reply.leading_empty
    surplus = len(arrivals) - reply.ends_without_text - (reply.output_tokens or len(arrivals))
    if empty in (0, len(arrivals)):
        return 0
    if surplus > 0:
        return min(empty, surplus)
    # The count cannot tell. But no later token takes longer than the first, which waited for the prompt.
    return empty if (arrivals[empty] - arrivals[0]) / empty > arrivals[0] - reply.sent else 0


def reply_length(reply: Reply) -> int:
    """Its tokens as the server counted them. Failing that, its chunks, each of which holds at least one."""
    return reply.output_tokens or max(1, len(reply.arrivals) - first_token(reply) - reply.ends_without_text)


def was_held_back(reply: Reply) -> bool:
    """Whether a wait ended with much of the reply at once, as when a proxy buffers it."""
    arrivals = reply.arrivals[first_token(reply) :]
    tokens, wait = reply.output_tokens or len(arrivals), arrivals[0] - reply.sent
    burst = max(count for count, time in enumerate(arrivals, 1) if time - arrivals[0] <= (count - 1) * _BURST_GAP)
    is_much = burst == len(arrivals) or burst >= max(8, len(arrivals) / 10)
    # A short reply may come in one piece by chance, when this client is late to read it.
    return tokens > 1 and is_much and wait > max(0.05, 0.5 / tokens, 10 * (arrivals[burst - 1] - arrivals[0]))


def is_buffered(replies: Sequence[Reply]) -> bool:
    return 2 * sum(map(was_held_back, replies)) > len(replies)


def summarize(replies: Sequence[Reply]) -> dict[str, float | None]:
    """What needs a count of tokens is None unless the server gave one for every reply."""
    is_paced = not is_buffered(replies)
    replies = [replace(reply, arrivals=reply.arrivals[first_token(reply) :]) for reply in replies]
    outputs = [reply.output_tokens for reply in replies if reply.output_tokens is not None]
    prompts = [reply.prompt_tokens for reply in replies if reply.prompt_tokens is not None]
    is_counted, are_prompts_counted = len(outputs) == len(replies), len(prompts) == len(replies)
    counted = zip(replies, outputs, strict=True) if is_counted and is_paced else ()
    samples = {
        "ttft": [reply.arrivals[0] - reply.sent for reply in replies],
        "tpot": [(reply.arrivals[-1] - reply.arrivals[0]) / (tokens - 1) for reply, tokens in counted if tokens > 1],
        "itl": [gap for reply in replies for gap in _gaps(reply) if is_paced],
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
