"""The right answer of attention, the size that errors are measured against, and the limits.

docs/how-it-works/accuracy.md derives them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantbench.operations.trial import (
    TERMS_A_STEP,
    Arithmetic,
    Inputs,
    Trial,
    derive_limits,
    fast_fp8_error,
    rounding_error,
)

_ROUNDINGS = 5  # of a value, its scale, a probability, a split's partial result and the output
_SCORE_ROUNDINGS = 3  # of q times the scales, of a key and of its scale
_WHOLE_SCORE_ROUNDINGS = 2  # of a score before and after its scale, if it is kept in q's type


class Answer(NamedTuple):
    """Each is float64 [..., head dim]."""

    expected: Tensor
    term_energy: Tensor  # the sum of (p * v)^2
    score_variance: Tensor  # of the output, from the roundings within each score
    scale_slope: Tensor  # the output's change with a relative change of all scores


def attend(q: Tensor, keys: Tensor, values: Tensor, arithmetic: Arithmetic, scale_block: int) -> Answer:
    """Of one KV head: q [queries, D], times the softmax scale already, and keys and values [tokens, D], in float64."""
    scores = q @ keys.T
    weights = scores.softmax(1)
    expected = weights @ values

    # The rest only sizes the limits, so float32 will do.
    scores, weights, q, keys, values, mean = (tensor.float() for tensor in (scores, weights, q, keys, values, expected))
    squared_values, squared_weights = values.square(), weights.square()
    spread = squared_weights * _score_variance(q, keys, scores, arithmetic, scale_block)
    # An error e in one score moves the output by p * e * (v - output).
    variance = spread @ squared_values - 2 * mean * (spread @ values) + mean.square() * spread.sum(1, keepdim=True)
    slope = (weights * (scores - (weights * scores).sum(1, keepdim=True))) @ values
    energy = squared_weights @ squared_values
    return Answer(expected, energy.double(), variance.clamp_(min=0).double(), slope.double())


def _score_variance(q: Tensor, keys: Tensor, scores: Tensor, arithmetic: Arithmetic, scale_block: int) -> Tensor:
    """[queries, tokens]"""
    dtype, head_dim = arithmetic.dtype, q.shape[1]
    # A channel that is the same in every key errs alike in every score, which the softmax cancels.
    is_constant = keys.amax(0) == keys.amin(0)
    terms = (q * ~is_constant).square() @ keys.square().T
    varying = scores - (q * is_constant) @ keys[0, :, None]
    variance = rounding_error(dtype, _SCORE_ROUNDINGS) ** 2 * terms
    if scale_block > 1:  # a block's terms share the rounding of their scale
        variance += rounding_error(dtype, 1) ** 2 * scale_block / head_dim * varying.square()
    of_the_sum = {
        "float32": 0.0,
        "split": rounding_error(dtype, _WHOLE_SCORE_ROUNDINGS),
        "float16": rounding_error(torch.float16, _WHOLE_SCORE_ROUNDINGS + head_dim / TERMS_A_STEP),
        "fp8_fast": fast_fp8_error(head_dim),
    }[arithmetic.accumulate]
    return variance + (of_the_sum**2 + rounding_error(torch.float32, head_dim) ** 2) * (scores.square() + terms)


def make_trial(inputs: Inputs, answer: Answer, arithmetic: Arithmetic, tokens: int) -> Trial:
    """`answer` is [M, heads, head dim], and `tokens` the most that a row attends to."""
    rows, heads, head_dim = answer.expected.shape
    limits = derive_limits(arithmetic, _ROUNDINGS, max(tokens, head_dim))
    # A score's error is shared by all channels of its head, so it averages out only over heads.
    scatter = 1 + 2 / math.sqrt(rows * heads)
    scale_error = answer.scale_slope * rounding_error(arithmetic.dtype, 2)
    of_scores = (answer.score_variance * scatter**2 + scale_error.square()) / limits.rms**2
    magnitude = ((answer.expected.square() + answer.term_energy) / 2 + of_scores).sqrt()
    magnitude.clamp_(min=torch.finfo(arithmetic.dtype).tiny)
    bias = limits.bias + float(scale_error.norm() / answer.expected.norm().clamp(min=1e-30))
    return Trial(inputs, arithmetic.dtype, answer.expected, magnitude, replace(limits, bias=bias))
