"""One rank's cache for one M."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.operations.attention.cache import (
    PAGE_SIZE,
    SCALE_BLOCK,
    PagedCache,
    Vectors,
    bits_per_element,
    roll_channels,
)
from quantbench.operations.attention.contents import LARGEST_KEY, LARGEST_VALUE, Contents
from quantbench.operations.attention.reference import Answer, attend, make_trial
from quantbench.operations.attention.requests import attended_tokens, slots_of
from quantbench.operations.inputs import Draw, stamp
from quantbench.operations.memory import tightest_memory
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Arithmetic, Inputs, Trial
from quantbench.phrases import figure

_CACHES_AT_ONCE = 3  # two prepared copies, and one that is being prepared
_BYTES_A_BANK_ELEMENT = 48  # keys and values in float32 and float64, and one request's in the reference


@dataclass(frozen=True, eq=False)
class AttentionOperands(Operands):
    """Nothing is allocated until it is needed."""

    contents: Contents
    format: str
    rank: int = 0
    world: int = 1
    dtype: torch.dtype = torch.bfloat16  # of a dense cache
    stored: tuple[Vectors, Vectors] | None = None  # the banks of keys and of values, in the place of the usual ones
    massive_input = "short requests and scores near +-120 (keep them in float32, and subtract their maximum)"
    padded_input = "nearly even weights, and a q of zeros"

    @property
    def stored_bytes(self) -> int:
        return self._bytes_of(self.contents.requests.timed_tokens)

    @property
    def bits_per_weight(self) -> float:
        return bits_per_element(self.format, self.dtype)

    @cached_property
    def format_error(self) -> float:
        """Of keys and of values, in the mean square."""
        floats = self.contents.float_keys(), self.contents.float_values()
        pairs = ((bank.decode()[:-1], exact[:-1]) for bank, exact in zip(self.banks, floats, strict=True))
        return math.sqrt(sum(float((stored - exact).norm() / exact.norm()) ** 2 for stored, exact in pairs) / 2)

    def cast(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype) if self.format == "dense" and dtype != self.dtype else self

    def require_room(self, device: torch.device) -> None:
        requests = self.contents.requests
        caches = _CACHES_AT_ONCE * self._bytes_of(requests.pages * PAGE_SIZE)
        banks = _BYTES_A_BANK_ELEMENT * self.contents.bank_rows * self.contents.geometry.head_dim
        place, needed, room = tightest_memory(device, caches, banks)
        if needed > room:
            raise Unsupported(
                f"the {self.format} cache for M={requests.batch} and a context of {requests.context} needs "
                f"{figure(needed / 1e9)} GB of {place} memory with its copies, and there is room for "
                f"{figure(room / 1e9)}: use a smaller --batch or --context"
            )

    def copy(self, device: torch.device, number: int) -> PagedCache:
        """The same cache, with the channels of its values in another order."""
        geometry, (key_bank, value_bank), (key_rows, value_rows) = self.contents.geometry, self.banks, self._rows
        keys, values = key_bank.take(key_rows, device), value_bank.rolled(number).take(value_rows, device)
        return PagedCache(
            format=self.format,
            keys=keys.codes,
            values=values.codes,
            key_scale=keys.scale,
            value_scale=values.scale,
            softmax_scale=geometry.softmax_scale,
            window=geometry.window,
            key_block_scales=keys.block_scales,
            value_block_scales=values.block_scales,
        )

    def shifted(self, output: Tensor, steps: int) -> Tensor:
        return roll_channels(output, self.format, steps)

    def draw(self, draw: Draw, arithmetic: Arithmetic) -> Inputs:
        if arithmetic.activations:
            raise Unsupported("attention has no reference for a quantized q: leave out `activations`")
        return self.inputs_for(draw, self.contents.requests.named_by(draw), arithmetic)

    def inputs_for(self, draw: Draw, named: Tensor, arithmetic: Arithmetic) -> Inputs:
        """`named` is the request of each row."""
        requests = self.contents.requests
        q = self.contents.queries(draw, named, self._heads[0]).to(arithmetic.dtype).contiguous()
        return q, requests.page_table[named], torch.tensor(requests.lengths, dtype=torch.int32)[named]

    def stamp(self, inputs: Sequence[Tensor], count: int) -> None:
        stamp(inputs[0][:, 0], count)

    def trials(self, inputs: Sequence[Inputs], arithmetic: Arithmetic) -> list[Trial]:
        q, table, lengths = (torch.cat(tensors) for tensors in zip(*inputs, strict=True))
        whole = self._answer(q, table, lengths, arithmetic)
        pieces = (tensor.split([len(own[0]) for own in inputs]) for tensor in whole)
        return [
            make_trial(own, Answer(*parts), arithmetic, len(self._attended(int(own[2].max()))))
            for own, *parts in zip(inputs, *pieces, strict=True)
        ]

    def bytes_and_flop(self, rows: int, dtype: torch.dtype) -> tuple[int, int]:
        width = len(self._heads[0]) * self.contents.geometry.head_dim
        return self.stored_bytes + 2 * rows * width * dtype.itemsize, 4 * width * self.contents.requests.timed_tokens

    def _answer(self, q: Tensor, table: Tensor, lengths: Tensor, arithmetic: Arithmetic) -> Answer:
        """It gathers a request's keys and values once, for all the rows that name it."""
        grouped = (q.double() * self.contents.geometry.softmax_scale).unflatten(1, (len(self._heads[1]), -1))
        parts = [torch.empty_like(grouped) for _ in Answer._fields]  # [rows, kv heads, group, head dim]
        banks = [bank.decode(torch.float64) for bank in self.banks]
        rows_by_request = defaultdict(list)
        for row, length in enumerate(lengths.tolist()):
            rows_by_request[length, table[row].numpy().tobytes()].append(row)
        for (length, _), rows in rows_by_request.items():
            pages, slots = slots_of(table[rows[0]], self._attended(length))
            for head in range(grouped.shape[1]):
                keys, values = (
                    bank.index_select(0, named[pages, head, slots])
                    for bank, named in zip(banks, self._rows, strict=True)
                )
                block = SCALE_BLOCK if self.format == "nvfp4" else 1
                answer = attend(grouped[rows, head].flatten(0, 1), keys, values, arithmetic, block)
                for part, found in zip(parts, answer, strict=True):
                    part[rows, head] = found.unflatten(0, (len(rows), -1))
        return Answer(*(part.flatten(1, 2) for part in parts))

    def _attended(self, length: int) -> range:
        return attended_tokens(length, self.contents.geometry.window)

    def _bytes_of(self, tokens: int) -> int:
        return round(2 * tokens * len(self._heads[1]) * self.contents.geometry.head_dim * self.bits_per_weight / 8)

    @property
    def _heads(self) -> tuple[range, range]:
        return self.contents.geometry.heads_of(self.rank, self.world)

    @cached_property
    def banks(self) -> tuple[Vectors, Vectors]:
        if self.stored:
            return self.stored
        keys = Vectors.encode(self.contents.float_keys(), self.format, self.dtype, LARGEST_KEY)
        return keys, Vectors.encode(self.contents.float_values(), self.format, self.dtype, LARGEST_VALUE)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        return self.contents.rows(self._heads[1])
