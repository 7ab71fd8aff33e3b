"""A linear kernel on extreme weights, at prefill, on a long sum, on quiet channels, and with a huge x or output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.activations import quantizer_named
from quantbench.formats.elements import E4M3_MAX, round_to_e4m3
from quantbench.formats.encoding import draw_part, encode_part
from quantbench.formats.linear import Linear, Part
from quantbench.formats.ranges import FLOAT16_SPAN, Span, in_ranges, loud_columns, ranges_together, shared_ranges
from quantbench.formats.schemes import Scheme, rounded_up
from quantbench.operations.common_probes import (
    HAZARDS,
    OTHER_SIZES,
    TALL_GRID,
    TO_REFUSE_AN_M,
    at_both_ends,
    at_prefill,
    far_feeds,
    far_rows,
    has_one_scale,
    tall_grid,
    trial_of,
)
from quantbench.operations.inputs import Draw, draw_input
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.linear.reference import make_trials
from quantbench.operations.linear.settling import settle
from quantbench.operations.probe import (
    PREFILL_SIZES,
    Feed,
    Probe,
    Subject,
    copy_of,
    each_alone,
    range_feed,
)
from quantbench.operations.trial import Arithmetic, Trial

LONG_SUM = 8192
HEAD_TERMS = 64
# After HEAD_TERMS of size 1, 256 of these add up to less than half a unit of bfloat16. So its accumulator drops them.
TAIL_TERM = 0.9 * HEAD_TERMS * 2.0**-9 / 256
LONG_SUM_INPUT = "a long sum of small terms after large ones"
LONG_SUM_ADVICE = "An accumulator in bfloat16 loses those terms: keep it in float32"

_NARROW = 256  # K and N: what nearly every kernel takes
_TINY = 32, 128  # N and K
_SHORT = 64  # K, or a whole group
_WIDE_SPAN = Span(2.0**-100, 2.0**100)
_DECODE_SIZES = (1, 17)
_DISTINCT_ROWS = 7
_QUIET_CHANNELS = "channels of x that become subnormal in E4M3"
_LOUD, _FAINT = 1000.0, 2.0**-6
_LONG = 128, 18944  # N and K. That is Qwen2.5-7B's longest, and no sum of two powers of two
_FLOAT16_GAIN = 2.0**-4  # of x, so that a sum of the largest weights fits


def linear_probes(in_features: int, out_features: int, is_of_a_model: bool) -> list[Probe]:
    return [
        OTHER_SIZES,
        Probe("extreme codes and scales", _extreme_weights),
        Probe("a prefill size", _prefill),
        Probe(LONG_SUM_INPUT, _long_sum),
        Probe(_QUIET_CHANNELS, _quiet_channels),
        Probe("long and faint tokens", _faint_tokens),
        *HAZARDS,
        *([Probe(TALL_GRID, _tall_grid, "hazard")] if is_of_a_model else []),
        *far_rows("an output of over 2^31 elements", _far_output, out_features),
        *far_rows("an x of over 2^31 elements", _far_input, in_features),
    ]


def holds_float16(arithmetic: Arithmetic) -> bool:
    return arithmetic.dtype == torch.float16 or arithmetic.accumulate == "float16"


def may_sum_in_bfloat16(arithmetic: Arithmetic) -> bool:
    """Unseen by the other checks, and against its declaration."""
    return arithmetic.dtype == torch.bfloat16 and arithmetic.accumulate == "float32"


def drawn_like(part: Part, rows: int, columns: int, seed: int = 0) -> Part:
    """In the part's format, at another size."""
    scheme = _scheme_of(part)
    return _stored_like(part, draw_part(rows, rounded_up(columns, scheme.column_alignment), scheme, seed))


def encoded_like(part: Part, values: Tensor) -> Part:
    return _stored_like(part, encode_part(values, _scheme_of(part)))


def about_one(*shape: int) -> Tensor:
    """Positive, and uneven enough that roundings do not all fall one way."""
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _scheme_of(part: Part) -> Scheme:
    return replace(part.scheme, act_order=False)


def _stored_like(model: Part, part: Part) -> Part:
    weight = replace(part.weight, input_scale=model.weight.input_scale)
    if (legal := weight.legal_values) and legal.scale_dtype == torch.float16:  # as in llama.cpp's Q8_0
        weight = replace(weight, **{"scales": vars(weight)["scales"].half().float()})
    return replace(part, weight=weight)


def _extreme_weights(subject: Subject) -> Iterator[Feed]:
    return _in_every_range(subject, subject.operands.layer, _DECODE_SIZES)


def _in_every_range(subject: Subject, layer: Linear, sizes: Sequence[int]) -> Iterator[Feed]:
    weights = [part.weight for part in layer.parts]
    names = subject.taken(shared_ranges(weights))
    feed_of = partial(_in_ranges, layer, subject.arithmetic, sizes)
    for together in ranges_together(names, weights) if names else ():
        yield replace(feed_of(together), parts=each_alone(together, feed_of))


def _in_ranges(layer: Linear, arithmetic: Arithmetic, sizes: Sequence[int], names: Sequence[str]) -> Feed:
    span, gain = (FLOAT16_SPAN, _FLOAT16_GAIN) if holds_float16(arithmetic) else (_WIDE_SPAN, 1.0)
    parts = (replace(own, weight=in_ranges(own.weight, names, span, seed)) for seed, own in enumerate(layer.parts))
    sample, trials = Linear(tuple(parts)), []
    widths = [part.weight.shape[0] for part in layer.parts]
    for rows in sizes:
        draw = Draw(min(rows, _DISTINCT_ROWS), "plain")
        x = draw_input(draw, layer.in_features, arithmetic.dtype) * gain
        if "scale_spread" in names:  # the smallest scales count only where x is zero under the largest
            x[::2, _with_whole_rotations(loud_columns(sample.parts[0].weight), sample.parts[0])] = 0
        x = settle(x, sample, arithmetic.activations, draw.generator())
        trials.append(_widened(make_trials(sample, [x], arithmetic)[0], sample, widths).repeated(rows))
    return range_feed(names, trials, lambda device: _repeated(sample, widths).copy(device))


def _with_whole_rotations(columns: Tensor, part: Part) -> Tensor:
    size = part.rotation.group_size if part.rotation else 1
    return columns.view(-1, size).any(1).repeat_interleave(size)


def _repeated(sample: Linear, widths: Sequence[int]) -> Linear:
    pairs = zip(sample.parts, widths, strict=True)
    return Linear(tuple(replace(part, weight=part.weight.repeated(width)) for part, width in pairs))


def _widened(trial: Trial, sample: Linear, widths: Sequence[int]) -> Trial:
    """From the sample's answers, those of its repeated rows."""
    periods = [part.weight.shape[0] for part in sample.parts]
    runs = (sum(periods[:index]) + torch.arange(width) % periods[index] for index, width in enumerate(widths))
    columns = torch.cat(list(runs))
    return replace(trial, expected=trial.expected[:, columns], magnitude=trial.magnitude[:, columns])


def _resized(subject: Subject, rows: int, columns: int) -> LinearOperands:
    part = drawn_like(subject.operands.layer.parts[0], rows, columns)
    return LinearOperands(Linear((part,))).cast(subject.arithmetic.dtype)


def _usual(operands: LinearOperands, arithmetic: Arithmetic, rows: int = 3) -> Feed:
    what = f"M={rows}, K={operands.layer.in_features} and N={operands.layer.out_features}"
    return Feed(what, [trial_of(operands, arithmetic, rows)], copy_of(operands), advice=TO_REFUSE_AN_M)


def _on_a_narrow_layer(subject: Subject) -> Feed:
    return _usual(_resized(subject, _NARROW, _NARROW), subject.arithmetic)


def _prefill(subject: Subject) -> Iterator[Feed]:
    narrow = _resized(subject, _NARROW, _NARROW)
    control = partial(_usual, narrow, subject.arithmetic)
    yield from at_prefill(subject, partial(_usual, subject.operands, subject.arithmetic), control)
    # A prefill path often decodes the weights in a way of its own.
    for feed in _in_every_range(subject, narrow.layer, PREFILL_SIZES[:1]):
        yield replace(feed, control=partial(control, PREFILL_SIZES[0]))


def _long_sum(subject: Subject) -> Iterator[Feed]:
    if not may_sum_in_bfloat16(arithmetic := subject.arithmetic):
        return
    part = subject.operands.layer.parts[0]
    terms = rounded_up(LONG_SUM, part.scheme.column_alignment)
    sample = LinearOperands(Linear((encoded_like(part, about_one(_NARROW, terms) / 16),))).cast(arithmetic.dtype)
    x = about_one(1, terms)
    x[:, HEAD_TERMS:] *= TAIL_TERM
    x = settle(x.to(arithmetic.dtype), sample.layer, arithmetic.activations, torch.Generator().manual_seed(0))
    (trial,) = sample.trials([(x,)], arithmetic)
    # No term cancels here, so the roundings of a right kernel can all add up.
    trial = replace(trial, magnitude=2 * trial.magnitude.maximum(trial.expected.abs()))
    control = partial(_on_a_narrow_layer, subject)
    trials = [trial.repeated(rows) for rows in _DECODE_SIZES]
    yield Feed(LONG_SUM_INPUT, trials, copy_of(sample), control=control, advice=LONG_SUM_ADVICE)


def _quiet_channels(subject: Subject) -> Iterator[Feed]:
    """The loud ones set the scale, and have weights of zero. So the quantizer's lowest codes make the whole answer."""
    arithmetic, part = subject.arithmetic, subject.operands.layer.parts[0]
    if not arithmetic.activations or quantizer_named(arithmetic.activations).to_grid is not round_to_e4m3:
        return
    draw, columns = Draw(_DISTINCT_ROWS, "plain"), rounded_up(_NARROW, part.scheme.column_alignment)
    is_loud = torch.arange(columns) // (part.scheme.rotation_group or 16) % 2 == 0
    weights = torch.randn(_NARROW, columns, generator=draw.generator()) / 16 * ~is_loud
    sample = LinearOperands(Linear((encoded_like(part, weights),))).cast(arithmetic.dtype)
    quiet = _LOUD / E4M3_MAX * torch.finfo(torch.float8_e4m3fn).tiny
    x = draw_input(draw, columns, torch.float32) * torch.where(is_loud, _LOUD, quiet)
    x = settle(x.to(arithmetic.dtype), sample.layer, arithmetic.activations, draw.generator())
    (trial,) = sample.trials([(x,)], arithmetic)
    control = partial(_on_a_narrow_layer, subject)
    advice = f"Scale by amax / {E4M3_MAX:g}, and keep subnormal codes"
    trials = [trial.repeated(rows) for rows in _DECODE_SIZES]
    yield Feed(_QUIET_CHANNELS, trials, copy_of(sample), control=control, advice=advice)


def _faint_tokens(subject: Subject) -> Iterator[Feed]:
    """A quantizer takes a long row in pieces. It must find the largest value in any, and not in their padding."""
    if not (arithmetic := subject.arithmetic).activations:
        return
    operands, draw = _resized(subject, *_LONG), Draw(_DISTINCT_ROWS, "plain")
    x = draw_input(draw, operands.layer.in_features, arithmetic.dtype) * _FAINT
    x[0, -_SHORT:] *= 8
    trials = operands.trials([(settle(x, operands.layer, arithmetic.activations, draw.generator()),)], arithmetic)
    control = partial(_on_a_narrow_layer, subject)
    what, advice = f"faint tokens with K={x.shape[1]}", "If it is not meant for that K, raise quantbench.Unsupported"
    yield Feed(what, trials, copy_of(operands), control=control, advice=advice)


def _tall_grid(subject: Subject) -> Iterator[Feed]:
    def feed(rows: int, columns: int) -> Feed:
        return tall_grid(_resized(subject, rows, columns), subject.arithmetic)

    if subject.device != "cpu":
        yield replace(feed(*_TINY), fallback=partial(feed, _NARROW, _NARROW))


def _far_output(subject: Subject) -> Iterator[Feed]:
    """The layer's own N, and a short K. The last rows lie past 2^31 elements."""
    width = subject.operands.layer.out_features
    operands = _resized(subject, width, _SHORT if subject.device == "cpu" else _NARROW)
    few = trial_of(operands, subject.arithmetic, _DISTINCT_ROWS)

    def feed(elements: int) -> Feed:
        what = f"an output of {{rows}} x {width}"
        return at_both_ends(few, elements // width + _DISTINCT_ROWS, what, operands)

    return far_feeds(subject, feed)


def _far_input(subject: Subject) -> Iterator[Feed]:
    """The layer's own K, and a small N. Only the last rows of x, which lie past 2^31 elements, hold tokens."""
    if subject.device == "simulated" and has_one_scale(subject.arithmetic):
        raise Unsupported("its one scale takes all of x, which a simulated GPU would read for minutes")
    operands = _resized(subject, _LONG[0], subject.operands.layer.in_features)
    few, width = trial_of(operands, subject.arithmetic, _DISTINCT_ROWS), operands.layer.in_features

    def feed(elements: int) -> Feed:
        first = elements // width + 1

        def as_last_rows(x: Tensor) -> Tensor:
            if x.is_cpu:  # numpy's zeros take no memory until they are written
                tall = torch.from_numpy(np.zeros((first + len(x), x[0].nbytes), np.uint8)).view(x.dtype)
            else:  # a simulated GPU runs only the last blocks
                tall = (x.new_empty if subject.device == "simulated" else x.new_zeros)(first + len(x), width)
            tall[first:] = x
            return tall

        what = f"an x of {first + few.rows} x {width}"
        return Feed(
            what, [few], copy_of(operands), present=as_last_rows, judged=lambda y: y[first:], has_many_rows=True
        )

    return far_feeds(subject, feed)
