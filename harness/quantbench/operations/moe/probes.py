"""An MoE kernel on extreme weights, at prefill, on long sums, as routings change, and on a stack past 2^31 elements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantbench.formats.linear import Linear, Part
from quantbench.formats.ranges import FLOAT16_SPAN, USUAL_SPAN, Span, in_ranges, ranges_together, shared_ranges
from quantbench.formats.schemes import rounded_up
from quantbench.operations.common_probes import (
    HAZARDS,
    OTHER_SIZES,
    TALL_GRID,
    TO_REFUSE_AN_M,
    at_both_ends,
    at_prefill,
    far_feeds,
    far_rows,
    tall_grid,
    trial_of,
    with_pilot,
)
from quantbench.operations.inputs import Draw
from quantbench.operations.linear.probes import (
    HEAD_TERMS,
    LONG_SUM,
    LONG_SUM_ADVICE,
    LONG_SUM_INPUT,
    TAIL_TERM,
    about_one,
    drawn_like,
    encoded_like,
    holds_float16,
    may_sum_in_bfloat16,
)
from quantbench.operations.linear.settling import settle
from quantbench.operations.moe.layer import Expert, MoeLayer
from quantbench.operations.moe.loading import Originals
from quantbench.operations.moe.operands import MoeOperands
from quantbench.operations.moe.routing import Router
from quantbench.operations.moe.splitting import Split
from quantbench.operations.probe import (
    FAR,
    Feed,
    Probe,
    Subject,
    copy_of,
    each_alone,
    range_feed,
)
from quantbench.operations.trial import Arithmetic, Trial

_FEW_EXPERTS = 16
_NARROW = 256  # H and I: what nearly every kernel takes
_WIDE_SPAN = Span(2.0**-24, 2.0**20)  # the reference carries variances in float32
_ROWS = 19  # no other check has it, so a plan that is kept for each M is made here
_GATE_GAIN = 20  # with the usual weights, a gate is then about 0.3 at any H
_SUBNORMAL_STEPS = 4
_FAR_EXPERTS, _FAR_WIDTH = 256, 1280
_SHARE_BELOW_FAR = 8 / 9  # of the pairs. Many must lie past 2^31, since a sort need not keep their order


def moe_probes(top_k: int, widest_row: int, is_small: bool) -> list[Probe]:
    """`widest_row` is the longer output of an expert's two products."""
    pairs = "pairs of a token and an expert with over 2^31 elements"
    return [
        OTHER_SIZES,
        Probe("routings that change", _changing_routings),
        Probe("extreme codes and scales", _extreme_weights),
        Probe("a prefill size", _prefill),
        Probe(LONG_SUM_INPUT, _long_sums),
        Probe("a stack of experts of over 2^31 elements", _far_experts, "far", fills_memory=True),
        *HAZARDS,
        *([] if is_small else [Probe(TALL_GRID, _tall_grid, "hazard")]),
        *far_rows(pairs, _far_pairs, int(widest_row * _SHARE_BELOW_FAR), top_k),
    ]


def _layer_of(subject: Subject, originals: Sequence[Expert], count: int, top_k: int) -> MoeOperands:
    split = Split(count, originals[0].down.in_features, originals[0].down.parts[0].scheme, 1, False)
    experts = Originals(originals.__getitem__, len(originals))
    return MoeOperands(experts, Router(top_k, split), subject.operands.activation).cast(subject.arithmetic.dtype)


def _expert_of(like: Expert, parts: Sequence[Part]) -> Expert:
    """Gate and up share a rotation, as in ParoQuant's checkpoints."""
    *first, down = parts
    expert = Expert(Linear(tuple(replace(part, rotation=first[0].rotation) for part in first)), Linear((down,)))
    if like.down_bias is None:
        return expert
    sizes = expert.gate_up.out_features, expert.down.out_features
    return replace(expert, gate_up_bias=torch.zeros(sizes[0]), down_bias=torch.zeros(sizes[1]))


def _resized(subject: Subject, hidden: int, width: int) -> Expert:
    like = subject.operands.originals.load(0)
    hidden, width = (rounded_up(length, like.down.parts[0].scheme.column_alignment) for length in (hidden, width))
    first = [drawn_like(part, width, hidden, seed) for seed, part in enumerate(like.gate_up.parts, 1)]
    return _expert_of(like, [*first, drawn_like(like.down.parts[0], hidden, width)])


def _usual(operands: MoeOperands, arithmetic: Arithmetic, rows: int = 3) -> Feed:
    down = operands.originals.load(0).down
    what = f"M={rows} and {operands.router.local_experts} experts of H={down.out_features} and I={down.in_features}"
    return Feed(what, [trial_of(operands, arithmetic, rows)], copy_of(operands), advice=TO_REFUSE_AN_M)


def _trial(operands: MoeOperands, arithmetic: Arithmetic, x: Tensor, ids: Tensor, weights: Tensor) -> Trial:
    gate_up, generator = operands.originals.load(0).gate_up, torch.Generator().manual_seed(0)
    x = settle(x.to(arithmetic.dtype), gate_up, arithmetic.activations, generator)
    return operands.trials([(x, ids.int(), weights)], arithmetic)[0]


def _extreme_weights(subject: Subject) -> Iterator[Feed]:
    """Experts of the real size. A few will do, unless the kernel takes only the real number."""
    first, router = subject.operands.originals.load(0), subject.operands.router
    weights = [part.weight for part in first.parts]
    names = subject.taken(shared_ranges(weights))
    few, real = (max(count, router.top_k) for count in (min(router.local_experts, _FEW_EXPERTS), router.local_experts))

    def feed(count: int, together: Sequence[str]) -> Feed:
        feed_of = partial(_in_ranges, subject, first, count)
        return replace(feed_of(together), parts=each_alone(together, feed_of))

    def control() -> Feed:
        return _usual(_layer_of(subject, [first], few, router.top_k), subject.arithmetic)

    for group in ranges_together(names, weights[-1:]) if names else ():
        for together in (group[start : start + few] for start in range(0, len(group), few)):
            yield replace(feed(few, together), control=control, fallback=partial(feed, real, together))


def _in_ranges(subject: Subject, like: Expert, count: int, names: Sequence[str]) -> Feed:
    """Each expert's gate and up are in one range, since their rows are summed. Down's rows take all in turn."""
    arithmetic, top_k = subject.arithmetic, subject.operands.router.top_k

    def extreme(part: Part, own: Sequence[str], span: Span, seed: int) -> Part:
        return replace(part, weight=in_ranges(part.weight, own, span, seed).repeated(part.weight.shape[0]))

    span = FLOAT16_SPAN if holds_float16(arithmetic) else _WIDE_SPAN
    down, originals = Linear((extreme(like.down.parts[0], names, span, 0),)), []
    for name in names:
        parts = (extreme(part, [name], USUAL_SPAN, seed) for seed, part in enumerate(like.gate_up.parts))
        originals.append(replace(like, gate_up=Linear(tuple(parts)), down=down))
    operands = _layer_of(subject, originals, count, top_k)
    x = operands.draw(Draw(_ROWS, "plain"), Arithmetic(arithmetic.dtype))[0]
    x *= _GATE_GAIN / x.shape[1] ** 0.5
    ids = (torch.arange(_ROWS)[:, None] + torch.arange(top_k)) % count
    one_expert_each = torch.zeros(_ROWS, top_k).index_fill_(1, torch.tensor(0), 1.0)  # or a large one hides the rest
    trial = _trial(operands, arithmetic, x, ids, one_expert_each)
    # In float16, the smallest weights of all three products together give sums that are subnormal at every step.
    trial = replace(trial, magnitude=trial.magnitude.clamp(min=_SUBNORMAL_STEPS * torch.finfo(arithmetic.dtype).tiny))
    return range_feed(names, [trial, trial.repeated(1)], copy_of(operands), "experts")


def _prefill(subject: Subject) -> Iterator[Feed]:
    real, arithmetic = subject.operands, subject.arithmetic
    top_k = min(real.router.top_k, 2)
    narrow = _layer_of(subject, [_resized(subject, _NARROW, _NARROW)], _FEW_EXPERTS, top_k)
    return at_prefill(subject, partial(_usual, real, arithmetic), partial(_usual, narrow, arithmetic))


def _long_sums(subject: Subject) -> Iterator[Feed]:
    """Along H, x has the large terms. Along I, the gate's first rows do."""
    if not may_sum_in_bfloat16(arithmetic := subject.arithmetic):
        return
    like = subject.operands.originals.load(0)
    top_k, is_squared = min(subject.operands.router.top_k, 2), "2" in subject.operands.activation
    for hidden, width in ((LONG_SUM, _NARROW), (_NARROW, LONG_SUM)):
        x, first = about_one(1, hidden), [4 * about_one(width, hidden) for _ in like.gate_up.parts]
        if hidden == LONG_SUM:
            x[:, HEAD_TERMS:] *= TAIL_TERM
        else:
            first[0][HEAD_TERMS:] *= TAIL_TERM**0.5 if is_squared else 2 * TAIL_TERM  # a gating halves a small gate
        matrices = [*first, about_one(hidden, width) / 16]
        expert = _expert_of(like, list(map(encoded_like, like.parts, matrices)))
        operands = _layer_of(subject, [expert], 2, top_k)
        trial = _trial(operands, arithmetic, x / x.sum(), torch.arange(top_k)[None], torch.ones(1, top_k))
        # No term cancels here, so the roundings of a right kernel can all add up.
        trial = replace(trial, magnitude=trial.magnitude.maximum(trial.expected.abs()))
        control = partial(_usual, _layer_of(subject, [_resized(subject, _NARROW, _NARROW)], 2, top_k), arithmetic)
        what = f"{LONG_SUM_INPUT}, with H={hidden} and I={width}"
        yield Feed(what, [trial, trial.repeated(_ROWS)], copy_of(operands), control=control, advice=LONG_SUM_ADVICE)


def _changing_routings(subject: Subject) -> Iterator[Feed]:
    """A plan that is made at first sight can be too small in its experts, or in the tokens that one of them has."""
    operands, arithmetic = subject.operands, subject.arithmetic
    x, even, weights = operands.draw(Draw(_ROWS, "outliers"), arithmetic)
    narrow, other_weights = operands.router.ids(Draw(_ROWS, "padded")), operands.router.weights(Draw(_ROWS, "padded"))
    inputs = [(x, narrow, weights), (x, even, weights), (x, even, other_weights)]
    on_a_few, on_many, reweighted = operands.trials(inputs, arithmetic)
    yield Feed("a routing that spreads out, in the same tensors", [on_a_few, on_many, reweighted], in_place=True)
    in_reverse = [trial.repeated(_ROWS - 1) for trial in (on_many, on_a_few)]
    yield Feed("a routing that narrows to a few experts, in the same tensors", in_reverse, in_place=True)


def _tall_grid(subject: Subject) -> Iterator[Feed]:
    """A row is a token with one of its experts."""
    if subject.device != "cpu":
        top_k = subject.operands.router.top_k
        narrow = _layer_of(subject, [_resized(subject, _NARROW, _NARROW)], max(_FEW_EXPERTS, top_k), top_k)
        yield tall_grid(narrow, subject.arithmetic, top_k)


def _far_experts(subject: Subject) -> Iterator[Feed]:
    """All experts but the last are one object, so only the kernel's own stack takes memory."""
    like, arithmetic = subject.operands.originals.load(0), subject.arithmetic
    elements_a_column = len(like.gate_up.parts) * _FAR_WIDTH * min(like.down.parts[0].scheme.code_bits, 8) // 8
    hidden = rounded_up(FAR // ((_FAR_EXPERTS - 1) * elements_a_column) + 1, _NARROW)
    top_k = min(subject.operands.router.top_k, 2)
    two = _layer_of(subject, [_resized(subject, hidden, _FAR_WIDTH)], 2, top_k)
    x, _, weights = two.draw(Draw(1, "plain"), arithmetic)
    trial = _trial(two, arithmetic, x, torch.tensor([[1, 0][:top_k]]), weights)

    def feed(elements: int) -> Feed:
        count = _FAR_EXPERTS * elements // FAR

        def make(device: torch.device) -> MoeLayer:
            layer = two.copy(device, 0)
            return replace(layer, experts=(*[layer.experts[0]] * (count - 1), layer.experts[1]), global_experts=count)

        x, ids, weights = trial.inputs
        on_the_last = replace(trial, inputs=(x, ids * (count - 1), weights))
        what = f"the last of {count} experts with H={hidden} and I={_FAR_WIDTH}, past 2^31 elements of their stack"
        return Feed(what, [on_the_last], make, has_small_calls=True)

    yield with_pilot(feed)


def _far_pairs(subject: Subject) -> Iterator[Feed]:
    """Scratch with a row for each pair of a token and an expert passes 2^31 elements long before the output does.

    Every expert gets every token, and one more than whole tiles. So the last blocks of a padded grid have work.
    """
    if subject.device == "cpu":  # it would take minutes
        return iter(())
    expert, top_k = subject.operands.originals.load(0), subject.operands.router.top_k
    operands = _layer_of(subject, [expert], top_k, top_k)
    width = max(expert.gate_up.out_features, expert.down.out_features)
    one = trial_of(operands, subject.arithmetic, 1)

    def feed(elements: int) -> Feed:
        tokens = rounded_up(int(elements / (top_k * width * _SHARE_BELOW_FAR)), _NARROW) + 1
        return at_both_ends(one, tokens, f"M={{rows}}, with scratch of M x {top_k} x {width}", operands)

    return far_feeds(subject, feed)
