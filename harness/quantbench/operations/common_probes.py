"""The probes that suit any operation whose rows are tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantbench.formats.activations import quantizer_named
from quantbench.formats.schemes import rounded_up
from quantbench.operations.inputs import FEW_ROWS, KINDS, Draw, Kind
from quantbench.operations.operation import Operands
from quantbench.operations.probe import FAR, PILOT_SHARE, PREFILL_SIZES, Feed, Probe, Subject, copy_of
from quantbench.operations.trial import Arithmetic, Trial

TO_REFUSE_AN_M = "If it is not meant for that M, raise quantbench.Unsupported"
TALL_GRID = "a batch of over 65,535 rows"

# A kernel often has a path for each. Those at 1 and 16 get every kind of input.
_USUAL_SIZES: dict[int, tuple[Kind, ...]] = {1: KINDS, 8: KINDS[:2], 16: KINDS, 64: KINDS[:2]}
_HAZARD_ROWS = 4
_MOST_BLOCKS = 2**16 - 1  # along a grid's y and z
_MOST_TOKENS = 2**17  # that an engine sends in one step
_ALIGNMENT = 64  # elements, so that a strided x is aligned as any slice of a merged projection is


def trial_of(operands: Operands, arithmetic: Arithmetic, rows: int, kind: Kind = "plain") -> Trial:
    """Its reference is of a few rows, which repeat."""
    draw = Draw(min(rows, FEW_ROWS - 1), kind, number=rows)
    (trial,) = operands.trials([operands.draw(draw, arithmetic)], arithmetic)
    return trial.shuffled(rows, draw.generator())


def has_one_scale(arithmetic: Arithmetic) -> bool:
    """It declares that every row of x counts in the scale of every other."""
    return arithmetic.activations is not None and not quantizer_named(arithmetic.activations).rows_are_independent


def at_both_ends(few: Trial, rows: int, what: str, operands: Operands) -> Feed:
    """At least so many rows, of which only the first and the last few are judged."""
    rows = rounded_up(rows, few.rows)
    ends = replace(few.repeated(2 * few.rows), inputs=tuple(one.repeat(rows // few.rows, 1) for one in few.inputs))

    def first_and_last(output: Tensor) -> Tensor:
        return torch.cat([output[: few.rows], output[rows - few.rows :]])

    return Feed(what.format(rows=rows), [ends], copy_of(operands), judged=first_and_last, has_many_rows=True)


def tall_grid(operands: Operands, arithmetic: Arithmetic, rows_a_token: int = 1) -> Feed:
    """Too many for a launch that has them on its grid's y or z. The rows are a multiple of 16, as at prefill."""
    few, tokens = trial_of(operands, arithmetic, 16), _MOST_BLOCKS // rows_a_token + 1
    pilot = partial(at_both_ends, few, tokens // PILOT_SHARE, "M={rows}", operands)
    return replace(at_both_ends(few, tokens, "M={rows}", operands), control=pilot)


def far_rows(name: str, feeds: Callable[[Subject], Iterable[Feed]], width: int, rows_a_token: int = 1) -> list[Probe]:
    """For a tensor with rows of that width, if an engine's tokens can take it past 2^31 elements."""
    tokens = FAR // (width * rows_a_token)
    needs = TALL_GRID if tokens * rows_a_token > _MOST_BLOCKS else None
    return [Probe(name, feeds, "far", only_warns=tokens > _MOST_BLOCKS, needs=needs)] if tokens < _MOST_TOKENS else []


def with_pilot(feed_of: Callable[[int], Feed], elements: int = FAR) -> Feed:
    """`feed_of` takes the number of elements to pass."""
    pilot = partial(feed_of, elements // PILOT_SHARE)
    return replace(feed_of(elements), control=pilot, advice="Compute offsets in 64 bits")


def far_feeds(subject: Subject, feed_of: Callable[[int], Feed]) -> Iterator[Feed]:
    """A simulated GPU sees only an access that strays. By 2^31 elements, an offset in bytes has wrapped back inside."""
    in_bytes = {"bytes": FAR // subject.arithmetic.dtype.itemsize} if subject.device == "simulated" else {}
    for unit, elements in ({"elements": FAR} | in_bytes).items():
        feed = with_pilot(feed_of, elements)
        yield replace(feed, what=f"{feed.what}, which has over 2^31 {unit}")


def at_prefill(
    subject: Subject, on_the_real: Callable[[int], Feed], on_a_narrow: Callable[..., Feed]
) -> Iterator[Feed]:
    """Both take M. The real layer would take seconds on a CPU, and minutes on a simulated GPU."""
    for rows in PREFILL_SIZES:
        if subject.device == "gpu":
            yield replace(on_the_real(rows), make=None)
        else:
            is_affordable = subject.device == "cpu" and rows == min(PREFILL_SIZES)
            fallback = partial(on_the_real, rows) if is_affordable else None
            yield replace(on_a_narrow(rows), control=on_a_narrow, fallback=fallback)


def _other_sizes(subject: Subject) -> Iterator[Feed]:
    operands, arithmetic = subject.operands, subject.arithmetic
    sizes = {rows: kinds for rows, kinds in _USUAL_SIZES.items() if rows not in subject.selected_rows}
    draws = [(rows, Draw(operands.distinct_rows(kind, rows), kind)) for rows in sizes for kind in sizes[rows]]
    inputs = [operands.draw(draw, arithmetic) for _, draw in draws]
    answers = zip(draws, operands.trials(inputs, arithmetic) if inputs else [], strict=True)
    trials = {(rows, draw.kind): trial.shuffled(rows, draw.generator()) for (rows, draw), trial in answers}
    special: dict[Kind, str] = {"massive": operands.massive_input, "padded": operands.padded_input}
    for rows in sizes:
        usual = [trials[rows, "plain"], trials[rows, "outliers"]]
        yield Feed(f"M={rows}, which was not selected", usual, in_place=True, advice=TO_REFUSE_AN_M)
        for kind, what in special.items():
            if kind in sizes[rows] and trials[rows, kind].can_be_held:
                yield Feed(f"M={rows} with {what}", [trials[rows, kind]], advice=TO_REFUSE_AN_M)


def _few_rows(subject: Subject) -> Trial:
    return subject.few_rows or trial_of(subject.operands, subject.arithmetic, _HAZARD_ROWS)


def _no_tokens(subject: Subject) -> Iterator[Feed]:
    yield Feed("M=0", [_few_rows(subject).repeated(0)])


def _strided(subject: Subject) -> Iterator[Feed]:
    def as_slice(x: Tensor) -> Tensor:
        width = x[0].numel()
        wide = torch.full((len(x), rounded_up(width, _ALIGNMENT) + 2 * _ALIGNMENT), 3.0, dtype=x.dtype, device=x.device)
        return wide[:, _ALIGNMENT : _ALIGNMENT + width].view(x.shape).copy_(x)

    trial = _few_rows(subject)
    yield Feed("an input that is a slice of a wider tensor", [trial], present=as_slice)


def _nan_in_padding(subject: Subject) -> Iterator[Feed]:
    if has_one_scale(subject.arithmetic):
        return
    trial = _few_rows(subject)
    inputs = tuple(tensor.clone() for tensor in trial.inputs)
    for tensor in filter(torch.is_floating_point, inputs):
        tensor[-1] = torch.nan
    real_rows = replace(trial.repeated(trial.rows - 1), inputs=inputs)
    yield Feed("NaN in a padding row", [real_rows], judged=lambda output: output[:-1])


OTHER_SIZES = Probe("the usual M that were not selected", _other_sizes)
HAZARDS = (
    Probe("M=0", _no_tokens, "hazard"),
    Probe("a strided input", _strided, "hazard"),
    Probe("NaN in a padding row", _nan_in_padding, "hazard"),
)
