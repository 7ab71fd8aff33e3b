"""The requests that a cache holds: their lengths, their shuffled pages, and which of them an input names."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantbench.formats.schemes import blocks_along
from quantbench.operations.attention.cache import PAGE_SIZE
from quantbench.operations.inputs import Draw

_SHORT_LENGTHS = (1, 2, PAGE_SIZE, PAGE_SIZE + 1, 4 * PAGE_SIZE, 8 * PAGE_SIZE + 3)
_LONGEST_SPLIT = 1024  # tokens. A multiple of every usual tile and split of a context
_SPREAD = 32  # the timed requests are within this fraction of the context


@dataclass(frozen=True)
class Requests:
    """The first `batch` are timed. The others are shorter, and only checked."""

    context: int
    batch: int
    window: int | None

    @cached_property
    def lengths(self) -> list[int]:
        spread = max(self.context // _SPREAD, min(2 * PAGE_SIZE, self.context // 2), 1)
        shortfalls = torch.randint(spread, (self.batch - 1,), generator=torch.Generator().manual_seed(self.context))
        timed = [_mid_page(self.context - shortfall) for shortfall in [0, *shortfalls.tolist()]]
        around_the_window = (self.window, self.window + 1) if self.window else ()
        # The timed ones never end with a page, a tile or a split. These two do, and go one token further.
        edge = min(2 ** int(math.log2(max(self.context - 1, 1))), _LONGEST_SPLIT)
        checked = dict.fromkeys((*_SHORT_LENGTHS, *around_the_window, edge, edge + 1))
        return [*timed, _mid_page(self.context // 2 + 1), *(length for length in checked if length <= self.context)]

    def attended(self, request: int) -> range:
        return attended_tokens(self.lengths[request], self.window)

    @property
    def timed_tokens(self) -> int:
        return sum(len(self.attended(request)) for request in range(self.batch))

    @property
    def pages(self) -> int:
        return 1 + sum(len(self._own_pages(request)) for request in range(len(self.lengths)))

    @cached_property
    def page_table(self) -> Tensor:
        """int32 [requests, pages]. As in vLLM, page 0 stands for those past the end and those behind the window."""
        table = torch.zeros(len(self.lengths), blocks_along(self.context, PAGE_SIZE), dtype=torch.int32)
        spans = list(map(self._own_pages, range(len(self.lengths))))
        free = 1 + torch.randperm(self.pages - 1, generator=torch.Generator().manual_seed(self.batch))
        # The pool's last page is the first of a timed request, so that a read past a slot's end can leave the pool.
        free[free.argmax()], free[0] = int(free[0]), self.pages - 1
        for row, span, pages in zip(table, spans, free.split(list(map(len, spans))), strict=True):
            row[span.start : span.stop] = pages
        return table

    def named_by(self, draw: Draw) -> Tensor:
        """The request of each row. It differs from draw to draw, so that a remembered table or length shows."""
        generator, rows = draw.generator(), torch.arange(draw.rows)
        timed = torch.randperm(self.batch, generator=generator)[rows % self.batch]
        spares = len(self.lengths) - self.batch
        if draw.kind == "massive":  # every other row is short, and the first is half as long as the timed ones
            return torch.where(rows % 2 == 0, self.batch + rows // 2 % spares, timed)
        if draw.number:  # beside the timed sizes: the short ones, from a place that differs, and one timed one
            return self.batch - 1 + (rows + draw.number + 1) % (spares + 1)
        return timed

    def _own_pages(self, request: int) -> range:
        tokens = self.attended(request)
        return range(tokens.start // PAGE_SIZE, blocks_along(tokens.stop, PAGE_SIZE))


def _mid_page(length: int) -> int:
    return length if length % PAGE_SIZE else length - 3


def attended_tokens(length: int, window: int | None) -> range:
    return range(max(0, length - (window or length)), length)


def slots_of(pages: Tensor, tokens: range) -> tuple[Tensor, Tensor]:
    """The page and the slot of each token, from one row of a page table."""
    positions = torch.arange(tokens.start, tokens.stop)
    return pages[positions // PAGE_SIZE].long(), positions % PAGE_SIZE
