"""Attention kernels with one fault each, and right ones that round in different places."""

import math
from dataclasses import replace

import torch

from quantbench.formats.elements import decode_e2m1


def slots(cache, table, tokens):
    return table[tokens // cache.page_size].long(), slice(None), tokens % cache.page_size


def seen(cache, length):
    return torch.arange(max(0, length - (cache.window or length)), length)


def exact(scores, values):
    return scores.softmax(-1) @ values


def attention(cache, *, tokens=seen, place=slots, mix=exact, decoded=None, scale_q=None, score=None, group=None):
    """In float32, one request at a time. Each argument replaces one step."""
    keys, values = decoded or cache.dequantize()

    def one(q, table, length):
        at = place(cache, table, tokens(cache, int(length)))
        k, v = (stored[at].transpose(0, 1).float() for stored in (keys, values))  # [kv heads, tokens, head dim]
        own = group(len(q), len(k)) if group else torch.arange(len(q)) // (len(q) // len(k))
        scaled = scale_q(q) if scale_q else q.float() * cache.softmax_scale
        scores = scaled[:, None] @ k[own].mT
        return mix(score(scores) if score else scores, v[own])[:, 0]

    return lambda q, page_table, lengths: torch.stack(list(map(one, q, page_table, lengths))).to(q.dtype)


def dropping(is_dropped):
    def tokens(cache, length):
        every = seen(cache, length)
        kept = every[~is_dropped(every)]
        return kept if len(kept) else every

    return lambda cache: attention(cache, tokens=tokens)


def flash(dtype, tile=64, fades=True, start=-math.inf):
    """A running maximum, and probabilities rounded to the dtype."""

    def mix(scores, values):
        largest, total, out = torch.full_like(scores[..., :1], start), 0, 0
        for part, v in zip(scores.split(tile, -1), values.split(tile, 1), strict=True):
            new = torch.maximum(largest, part.amax(-1, keepdim=True))
            weights, fade = (part - new).exp(), (largest - new).exp()
            out = out * (fade if fades else 1) + weights.to(dtype).float() @ v
            total, largest = total * fade + weights.sum(-1, keepdim=True), new
        return out / total

    return mix


def split(dtype, splits=5, weighs=True):
    """Each piece's result is rounded to the dtype, and the pieces are joined by their log sums."""

    def mix(scores, values):
        pieces = list(zip(scores.chunk(splits, -1), values.chunk(splits, 1), strict=True))
        partials = torch.stack([flash(dtype)(*piece).to(dtype).float() for piece in pieces])
        logs = torch.stack([part.logsumexp(-1, keepdim=True) for part, _ in pieces])
        return (partials * (logs if weighs else 0 * logs).softmax(0)).sum(0)

    return mix


def decoded_in(cache, dtype):
    """Each scale is rounded to the dtype, and so is each product."""

    def decode(codes, block_scales, scale):
        if block_scales is None:
            return codes.to(dtype) * scale.to(dtype)
        scales = (block_scales.float() * scale).to(dtype).repeat_interleave(16, -1)
        return decode_e2m1(codes).to(dtype) * scales

    keys = decode(cache.keys, cache.key_block_scales, cache.key_scale)
    return keys, decode(cache.values, cache.value_block_scales, cache.value_scale)


def rounds_everything(cache, dtype):
    scale = torch.tensor(cache.softmax_scale).to(dtype)
    return attention(cache, decoded=decoded_in(cache, dtype), scale_q=lambda q: (q * scale).float(), mix=split(dtype))


def masks_whole_pages(cache, dtype):
    """As engines do: it reads every slot of every page in the table, and gives the unused ones no weight."""
    keys, values = cache.dequantize()

    def call(q, page_table, lengths):
        k, v = (stored[page_table.long()].transpose(1, 2).flatten(2, 3) for stored in (keys, values))
        behind = lengths[:, None] - torch.arange(k.shape[2])
        is_seen = (behind > 0) & (behind <= (cache.window or math.inf))
        return torch.nn.functional.scaled_dot_product_attention(
            q.float()[:, :, None], k, v, is_seen[:, None, None], scale=cache.softmax_scale, enable_gqa=True
        )[:, :, 0].to(dtype)

    return call


RIGHT = {
    "float32": lambda cache, dtype: attention(cache),
    "flash": lambda cache, dtype: attention(cache, mix=flash(dtype)),
    "split contexts": lambda cache, dtype: attention(cache, mix=split(dtype)),
    "normalized, then rounded": lambda cache, dtype: attention(
        cache, mix=lambda scores, v: scores.softmax(-1).to(dtype).float() @ v
    ),
    "rounds everything": rounds_everything,
    "masks whole pages": masks_whole_pages,
}


def rounds_scores(cache, dtype):
    """Right only if it declares accumulate="split"."""
    return attention(cache, score=lambda scores: scores.to(dtype).float())


def remembering(position):
    def prepare(cache):
        call, kept = attention(cache), {}

        def stale(*inputs):
            inputs = list(inputs)
            inputs[position] = kept.setdefault(len(inputs[0]), inputs[position].clone())
            return call(*inputs)

        return stale

    return prepare


def first_length_for_all(cache):
    call = attention(cache)
    return lambda q, page_table, lengths: call(q, page_table, lengths[:1].expand_as(lengths))


def one_cache_for_all_copies():
    first = []

    def prepare(cache):
        first.append(cache)
        return attention(first[0])

    return prepare


def no_maximum(scores, values):
    return scores.exp() @ values / scores.exp().sum(-1, keepdim=True)


def in_order(cache, table, tokens):
    pages = (table[tokens[0] // cache.page_size] + (tokens - tokens[0]) // cache.page_size) % len(cache.keys)
    return pages.long(), slice(None), tokens % cache.page_size


def up_to(end):
    def tokens(cache, length):
        return torch.arange(int(seen(cache, length)[0]), end(length))

    return lambda cache: attention(cache, tokens=tokens)


def with_window(change):
    return lambda cache: attention(replace(cache, window=change(cache.window)))


def swapped_nibbles(codes):
    return codes << 4 | codes >> 4


BROKEN = {
    "drops the first token": dropping(lambda tokens: tokens == tokens[0]),
    "drops the last token": dropping(lambda tokens: tokens == tokens[-1]),
    "drops the first token of the last page": dropping(lambda tokens: tokens == tokens[-1] // 16 * 16),
    "drops the last token of the first page": dropping(lambda tokens: tokens == tokens[0] // 16 * 16 + 15),
    "drops a page that is not full": dropping(lambda tokens: tokens >= (tokens[-1] + 1) // 16 * 16),
    "drops one token where two splits meet": dropping(lambda tokens: tokens == tokens[len(tokens) // 2]),
    "drops a last split that is full": dropping(lambda tokens: (tokens[-1] % 256 == 255) & (tokens > tokens[-1] - 64)),
    "drops a last split of one token": dropping(lambda tokens: (tokens == tokens[-1]) & (tokens % 256 == 0)),
    "reads to the end of the last page": up_to(lambda length: -(-length // 16) * 16),
    "reads one token too many": up_to(lambda length: length + (length % 16 > 0)),
    "takes the first length for all": first_length_for_all,
    "takes pages to be in order": lambda cache: attention(cache, place=in_order),
    "has no maximum": lambda cache: attention(cache, mix=no_maximum),
    "starts its maximum at zero": lambda cache: attention(cache, mix=flash(torch.float32, start=0.0)),
    "clamps its scores": lambda cache: attention(cache, score=lambda scores: scores.clamp(-80, 80)),
    "does not fade its sums": lambda cache: attention(cache, mix=flash(torch.float32, fades=False)),
    "averages its splits": lambda cache: attention(cache, mix=split(torch.float32, weighs=False)),
    "deals heads round to the KV heads": lambda cache: attention(cache, group=lambda h, kv: torch.arange(h) % kv),
    "takes 1 / sqrt(dim) for the scale": lambda cache: attention(replace(cache, softmax_scale=cache.head_dim**-0.5)),
    "is 2% too large": lambda cache: attention(replace(cache, value_scale=cache.value_scale * 1.02)),
    "rounds its probabilities to FP8": lambda cache: attention(cache, mix=flash(torch.float8_e4m3fn)),
    "remembers the page table": remembering(1),
    "remembers the lengths": remembering(2),
}
BROKEN_WITH_A_WINDOW = {
    "ignores the window": with_window(lambda window: None),
    "has a window one too long": with_window(lambda window: window + 1),
    "has a window one too short": with_window(lambda window: window - 1),
}
BROKEN_WITH_SCALES = {
    "takes the keys' scale for the values": lambda cache: attention(replace(cache, value_scale=cache.key_scale)),
    "divides by the keys' scale": lambda cache: attention(replace(cache, key_scale=1 / cache.key_scale)),
}
BROKEN_IN_NVFP4 = {
    "swaps the keys' nibbles": lambda cache: attention(replace(cache, keys=swapped_nibbles(cache.keys))),
    "takes the keys' block scales for the values": lambda cache: attention(
        replace(cache, value_block_scales=cache.key_block_scales)
    ),
}
