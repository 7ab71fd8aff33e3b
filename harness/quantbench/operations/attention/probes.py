"""An attention kernel as requests grow and move, on extreme caches, on many requests, and on a pool past 2^31."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantbench.formats.elements import E4M3_MAX
from quantbench.operations.attention.cache import PAGE_SIZE, PagedCache, Vectors
from quantbench.operations.attention.contents import LARGEST_KEY, LARGEST_VALUE, Contents
from quantbench.operations.attention.operands import AttentionOperands
from quantbench.operations.attention.requests import Requests
from quantbench.operations.common_probes import HAZARDS, OTHER_SIZES, with_pilot
from quantbench.operations.inputs import Draw, Kind
from quantbench.operations.probe import PREFILL_SIZES, Feed, Probe, Subject, copy_of, range_feed
from quantbench.operations.trial import Arithmetic, Trial

_SHORT_CONTEXT = 150
_ROWS = 5  # no other check has it, so a plan that is kept for each M is made here
_TO_SUBNORMAL = E4M3_MAX / torch.finfo(torch.float8_e4m3fn).tiny
_SATURATION = 4
_RANGES = {
    "fp8": ("extreme_codes", "subnormal_codes"),
    "nvfp4": ("zero_scales", "subnormal_scales", "largest_scales"),
}
_PAGED = ("keys", "values", "key_block_scales", "value_block_scales")


def _trial(
    operands: AttentionOperands,
    arithmetic: Arithmetic,
    named: Sequence[int],
    lengths: Sequence[int] = (),
    kind: Kind = "plain",
) -> Trial:
    """A row for each of the `named` requests, which `lengths` may cut short."""
    draw = Draw(len(named), kind, number=sum(lengths))
    q, table, whole = operands.inputs_for(draw, torch.tensor(named), arithmetic)
    return operands.trials([(q, table, torch.tensor(lengths).int() if lengths else whole)], arithmetic)[0]


def _on_every_request(operands: AttentionOperands, arithmetic: Arithmetic, kind: Kind = "plain") -> Trial:
    requests = operands.contents.requests
    return _trial(operands, arithmetic, range(requests.batch - 1, len(requests.lengths)), kind=kind)


def _short(operands: AttentionOperands) -> AttentionOperands:
    """The same heads, with a small cache."""
    geometry, context = operands.contents.geometry, min(operands.contents.requests.context, _SHORT_CONTEXT)
    return replace(operands, contents=Contents(geometry, Requests(context, 1, geometry.window)))


def _every_length(subject: Subject) -> Iterator[Feed]:
    """A case meets only as many of them as it has rows."""
    operands, arithmetic = subject.operands, subject.arithmetic
    kinds: dict[Kind, str] = {"massive": operands.massive_input, "padded": operands.padded_input}
    for kind, what in kinds.items():
        yield Feed(f"requests of every length, with {what}", [_on_every_request(operands, arithmetic, kind)])


def _few_long_requests(subject: Subject) -> Iterator[Feed]:
    """A kernel splits the context only where requests are few and long. The ragged M have short ones."""
    longest, half = 0, subject.operands.contents.requests.batch
    for named in ([longest, half], [half, longest, longest]):
        yield Feed(f"{len(named)} long requests", [_trial(subject.operands, subject.arithmetic, named)])


def _time_passing(subject: Subject) -> Iterator[Feed]:
    operands, arithmetic = subject.operands, subject.arithmetic
    requests = operands.contents.requests
    # Only a request that is seen from its first token on can be cut short.
    whole = [number for number in range(len(requests.lengths)) if requests.attended(number).start == 0]
    by_length = sorted(whole, key=requests.lengths.__getitem__, reverse=True)
    first, second = by_length[0], by_length[:2][-1]

    def step(request: int, length: int) -> Trial:
        return _trial(operands, arithmetic, [request] * _ROWS, [min(length, requests.lengths[request])] * _ROWS)

    longest = _trial(operands, arithmetic, [0, *[first] * (_ROWS - 1)])
    growing = [step(first, 1), step(first, PAGE_SIZE), step(first, PAGE_SIZE + 1), longest]
    moving = [step(first, requests.lengths[second]), step(second, requests.lengths[second]), step(second, 2)]
    what = "requests that grow, move to other pages and shrink, in the same tensors"
    yield Feed(what, growing + moving, in_place=True, advice="Read the lengths and the table anew in every call")


def _extreme_cache(subject: Subject) -> Iterator[Feed]:
    short = _short(subject.operands)
    for name in subject.taken(_RANGES.get(short.format, ())):
        operands = replace(short, stored=_banks_in(name, short))
        yield range_feed([name], [_on_every_request(operands, subject.arithmetic)], copy_of(operands), "a cache")


def _banks_in(name: str, operands: AttentionOperands) -> tuple[Vectors, Vectors]:
    """A scale that was calibrated on other text is too large or too small for this one."""
    contents, (keys, values) = operands.contents, operands.banks
    encode = partial(Vectors.encode, format_name=operands.format, dtype=operands.dtype)
    if name.startswith("subnormal"):
        floats = contents.float_keys(), contents.float_values().clamp(max=LARGEST_VALUE)
        return encode(floats[0], largest=LARGEST_KEY * _TO_SUBNORMAL), encode(
            floats[1], largest=LARGEST_VALUE * _TO_SUBNORMAL
        )
    if name != "zero_scales":
        return keys, encode(contents.float_values(), largest=LARGEST_VALUE / _SATURATION)
    # Whole channels of the values, where nothing else would hide a wrong one.
    return _with_zero_scales(keys, slice(None, -1, 3)), _with_zero_scales(values, slice(None))


def _with_zero_scales(bank: Vectors, rows: slice) -> Vectors:
    assert bank.block_scales is not None
    scales = bank.block_scales.clone()
    scales.view(torch.uint8)[rows, -1] = 0
    return replace(bank, block_scales=scales)


def _many_requests(subject: Subject) -> Iterator[Feed]:
    operands, rows = _short(subject.operands), min(PREFILL_SIZES)
    trial = _on_every_request(operands, subject.arithmetic).shuffled(rows, torch.Generator().manual_seed(0))
    yield Feed(f"{rows} short requests", [trial], copy_of(operands))


def _far_pages(subject: Subject) -> Iterator[Feed]:
    """The pages that are used lie at the top of a pool, and nothing touches the rest."""
    operands = _short(subject.operands)
    trial = _on_every_request(operands, subject.arithmetic)
    page_elements = operands.copy(torch.device("cpu"), 0).keys[0].numel()

    def feed(elements: int) -> Feed:
        gap = elements // page_elements + 1

        def in_a_pool(pages: Tensor) -> Tensor:
            pool = pages.new_empty(gap + len(pages), *pages.shape[1:])
            pool[0], pool[gap:] = pages[0], pages
            return pool

        def make(device: torch.device) -> PagedCache:
            cache = operands.copy(device, 0)
            paged = {name: getattr(cache, name) for name in _PAGED}
            pools: dict[str, Any] = {name: in_a_pool(pages) for name, pages in paged.items() if pages is not None}
            return replace(cache, **pools)

        q, table, lengths = trial.inputs
        moved = replace(trial, inputs=(q, torch.where(table > 0, table + gap, 0), lengths))
        what = f"pages from number {gap} on, which lie past 2^31 elements of the pool"
        return Feed(what, [moved], make)

    yield with_pilot(feed)


def _nan_in_unused_slots(subject: Subject) -> Iterator[Feed]:
    def with_nan(bank: Vectors) -> Vectors:
        name = "codes" if bank.block_scales is None else "block_scales"
        stored = getattr(bank, name)
        return replace(bank, **{name: torch.cat([stored[:-1], torch.full(stored[:1].shape, torch.nan).to(stored)])})

    short = _short(subject.operands)
    keys, values = map(with_nan, short.banks)  # a bank's last row fills every unused slot
    operands = replace(short, stored=(keys, values))
    yield Feed("NaN in unused slots of the cache", [_on_every_request(operands, subject.arithmetic)], copy_of(operands))


ATTENTION_PROBES = (
    OTHER_SIZES,
    Probe("requests of every length", _every_length),
    Probe("a few long requests", _few_long_requests),
    Probe("requests that change", _time_passing),
    Probe("extreme codes and scales", _extreme_cache),
    Probe("many requests", _many_requests),
    Probe("a pool of over 2^31 elements", _far_pages, "far"),
    *HAZARDS,
    Probe("NaN in unused slots of the cache", _nan_in_unused_slots, "hazard"),
)
