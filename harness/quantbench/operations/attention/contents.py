"""What the cache holds and what the queries ask, made so that a kernel's usual faults show.

A bank of vectors is drawn and encoded once, and each slot of the cache names one. So a cache of gigabytes is made at
the speed of a copy. No request has the same vector twice in one head.

    keys:    | half 0: peaks, others | half 1: peaks, others | poison |    a request takes one half
    values:  | as many                                       | poison |

A peak is a key with a direction added that the queries share, as an attention sink has. Peaks sit where loops begin
and end. The poison key is that direction alone, and outscores them. In each half one channel is the same in every key,
so a query can raise or lower all its scores alike.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantbench.operations.attention.cache import PAGE_SIZE
from quantbench.operations.attention.requests import Requests, slots_of
from quantbench.operations.attention.sites import Geometry
from quantbench.operations.inputs import Draw, leave_room_for_stamp

_KEY_SIZE, _VALUE_SIZE = 1.7, 0.4  # standard deviations. They differ, so that one scale cannot serve for the other
_CLIP = 5  # standard deviations
LARGEST_KEY, LARGEST_VALUE = _CLIP * _KEY_SIZE, _CLIP * _VALUE_SIZE

_PEAK, _POISON_KEY = 2.0, 3.0  # of the shared direction, in standard deviations
_POISON_VALUE = 1000.0
_PEAKS_IN_BANK = 64
_LEAST_BANK = 1024
_FLAT_SPREAD = 0.25
_SHIFT = 120.0  # exp overflows float32 at 89, and gives 0 below -104


@dataclass(frozen=True)
class Contents:
    geometry: Geometry
    requests: Requests

    @property
    def bank_rows(self) -> int:
        return 2 * self._half + 1

    @property
    def poison_row(self) -> int:
        return self.bank_rows - 1

    def float_keys(self) -> Tensor:
        """float32 [bank rows, head dim]"""
        halves = self._noise(seed=1).unflatten(0, (2, -1))
        halves[:, :_PEAKS_IN_BANK] += _PEAK * self._direction
        halves.clamp_(-_CLIP, _CLIP)
        for half, channel in zip(halves, self._constant_channels, strict=True):
            half[:, channel] = _CLIP  # the largest of its block, so that it is constant in NVFP4 too
        return torch.cat([*halves, _POISON_KEY * self._direction[None]]) * _KEY_SIZE

    def float_values(self) -> Tensor:
        values = self._noise(seed=2).clamp_(-_CLIP, _CLIP) * _VALUE_SIZE
        return torch.cat([values, torch.full_like(values[:1], _POISON_VALUE)])

    def rows(self, kv_heads: Iterable[int]) -> tuple[Tensor, Tensor]:
        """The bank's row in each slot, for keys and for values: int32 [pages, kv heads, page size]."""
        heads, requests = list(kv_heads), self.requests
        keys, values = torch.full((2, requests.pages, len(heads), PAGE_SIZE), self.poison_row, dtype=torch.int32)
        for request, table in enumerate(requests.page_table):
            tokens = requests.attended(request)
            pages, slots = slots_of(table, tokens)
            for place, head in enumerate(heads):
                # Seeded by the head's number in the whole layer, so that every rank holds a piece of the same cache.
                generator = torch.Generator().manual_seed(request * self.geometry.kv_heads + head)
                own = _PEAKS_IN_BANK + _distinct(len(tokens), self._half - _PEAKS_IN_BANK, generator)
                peaks = _peak_tokens(tokens, generator)
                own[peaks - tokens.start] = _distinct(len(peaks), _PEAKS_IN_BANK, generator)
                keys[pages, place, slots] = own + request % 2 * self._half
                values[pages, place, slots] = _distinct(len(tokens), self.poison_row, generator)
        return keys, values

    def queries(self, draw: Draw, named: Tensor, heads: range) -> Tensor:
        """float32 [M, heads, head dim], for the requests that are `named`."""
        geometry, direction = self.geometry, self._direction
        # In units in which a score is the product with a key of standard deviation 1.
        q = torch.randn(draw.rows, geometry.heads, geometry.head_dim, generator=draw.generator())
        q = q[:, heads.start : heads.stop] / math.sqrt(geometry.head_dim)
        along = direction / direction.square().sum()
        q -= (q @ direction)[..., None] * along
        if draw.kind == "padded":
            # Nearly even weights, under which the loss of any one token weighs most.
            q *= _FLAT_SPREAD
            q[draw.rows // 2] = 0
        else:
            # The peaks together then outweigh all the other tokens a few times over.
            counts = torch.tensor([len(self.requests.attended(request)) for request in named.tolist()])
            q += (counts.log().sub(1).clamp(min=1) / _PEAK)[:, None, None] * along
        if draw.kind == "massive":
            rows, channels = torch.arange(draw.rows), torch.tensor(self._constant_channels)[named % 2]
            signs = 1 - 2 * ((rows[:, None] + torch.tensor(heads)) % 2)
            q[rows, :, channels] = signs * _SHIFT / _CLIP
        if draw.kind == "outliers":
            leave_room_for_stamp(q[:, 0])
        return q / (_KEY_SIZE * geometry.softmax_scale)

    @property
    def _half(self) -> int:
        return _PEAKS_IN_BANK + max(_LEAST_BANK, len(self.requests.attended(0)) + PAGE_SIZE)

    @property
    def _constant_channels(self) -> tuple[int, int]:
        return self.geometry.head_dim // 2, self.geometry.head_dim // 4

    @cached_property
    def _direction(self) -> Tensor:
        signs = torch.randn(self.geometry.head_dim, generator=torch.Generator().manual_seed(0)).sign()
        return signs.index_fill_(0, torch.tensor(self._constant_channels), 0)

    def _noise(self, seed: int) -> Tensor:
        return torch.randn(2 * self._half, self.geometry.head_dim, generator=torch.Generator().manual_seed(seed))


def _distinct(count: int, below: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(below, generator=generator, dtype=torch.int32)[:count]


def _peak_tokens(tokens: range, generator: torch.Generator) -> Tensor:
    """The first and the last, and both sides of three page edges: the first, the last and one between."""
    edges = range(tokens.start // PAGE_SIZE * PAGE_SIZE + PAGE_SIZE, tokens.stop, PAGE_SIZE)
    chosen = [edges[0], edges[-1], edges[int(torch.randint(len(edges), (), generator=generator))]] if edges else []
    return torch.tensor(sorted({tokens[0], tokens[-1], *chosen, *(edge - 1 for edge in chosen)}))
