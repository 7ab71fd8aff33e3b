"""torch's attention. It has no paged form, so each call first gathers and decodes the pages that it needs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quantbench.formats.elements import decode_e2m1
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU, TARGETS
from quantbench.operations.attention.cache import CACHE_FORMATS, SCALE_BLOCK, PagedCache

_MOST_GATHERED = 2**29  # elements of the keys, on a GPU at one time


@kernel(op="attention", formats=CACHE_FORMATS, targets=list(TARGETS))
def torch_attention(cache: PagedCache, target: str) -> Call:
    readers = _reader(cache.keys, cache.key_block_scales), _reader(cache.values, cache.value_block_scales)
    score_scale, value_scale = cache.softmax_scale * float(cache.key_scale), float(cache.value_scale)
    kv_heads, page_size, window, device = cache.kv_heads, cache.page_size, cache.window, cache.keys.device
    heads = torch.arange(kv_heads, device=device)[:, None]

    def attend(q: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
        width = page_table.shape[1]
        starts = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
        count = min(width, blocks_along(window, page_size) + 1) if window else width
        columns = starts[:, None] // page_size + torch.arange(count, device=device)  # [M, count]
        pages = page_table.gather(1, columns.clamp(max=width - 1))
        places = pages[:, None] * kv_heads + heads  # [M, kv heads, count]
        tokens = columns[:, :1] * page_size + torch.arange(count * page_size, device=device)
        is_seen = (tokens >= starts[:, None]) & (tokens < lengths[:, None])
        # A weight of zero does not hide a NaN in an unused slot.
        keys, values = (read(places, q.dtype).masked_fill_(~is_seen[:, None, :, None], 0) for read in readers)
        return weighted(q, keys, values, is_seen[:, None, None])

    def weighted(q: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor | None) -> Tensor:
        # A group's heads stand where the tokens of a prompt would, so that they share one read of their KV head.
        groups = q.unflatten(1, (kv_heads, -1))
        out = scaled_dot_product_attention(groups, keys, values, attn_mask=is_seen, scale=score_scale)
        return out.flatten(1, 2) * value_scale

    def one_by_one(q: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
        """What is gathered then stays in the CPU's cache."""
        out = q.new_empty(q.shape)
        for row, length in enumerate(lengths.tolist()):
            first_page, skipped = divmod(max(0, length - (window or length)), page_size)
            places = page_table[row, first_page : blocks_along(length, page_size)] * kv_heads + heads
            seen = slice(skipped, length - first_page * page_size)
            keys, values = (read(places[None], q.dtype)[:, :, seen] for read in readers)
            out[row] = weighted(q[row : row + 1], keys, values, None)
        return out

    def in_groups(q: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
        """Rows may share pages, so what is gathered can be many times the cache."""
        tokens = min(page_table.shape[1] * page_size, window or math.inf)
        size = max(1, int(_MOST_GATHERED / (tokens * kv_heads * q.shape[2])))
        if len(q) <= size:
            return attend(q, page_table, lengths)
        return torch.cat(list(map(attend, q.split(size), page_table.split(size), lengths.split(size))))

    return one_by_one if target == CPU else in_groups


def _reader(codes: Tensor, block_scales: Tensor | None) -> Callable[[Tensor, torch.dtype], Tensor]:
    """From places [M, kv heads, pages] to [M, kv heads, tokens, head dim], without the tensor's own scale."""
    pairs = decode_e2m1(torch.arange(256, dtype=torch.uint8)[:, None]).to(codes.device)  # [256, 2]

    def gather(tensor: Tensor, places: Tensor) -> Tensor:
        taken = tensor.view(torch.uint8).flatten(0, 1).index_select(0, places.flatten())
        return taken.view(tensor.dtype).view(*places.shape[:2], -1, tensor.shape[-1])

    def read(places: Tensor, dtype: torch.dtype) -> Tensor:
        taken = gather(codes, places)
        if block_scales is None:
            return taken.to(dtype)
        blocks = pairs.to(dtype).index_select(0, taken.flatten().int()).view(*taken.shape[:-1], -1, SCALE_BLOCK)
        return blocks.mul_(gather(block_scales, places).to(dtype)[..., None]).flatten(-2)

    return read
