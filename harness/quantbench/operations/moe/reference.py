"""The right answer of a layer's experts, and the error that is allowed in it. docs/how-it-works/accuracy.md derives it.

Each value is carried with the variance of the error that a right kernel may have in it by then.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantbench.formats.activations import FLOAT32_DOUBT, SummingQuantizer, quantizer_named
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear, Part, block_offsets
from quantbench.operations.linear.reference import OFFSET_ROUNDINGS, limits_for
from quantbench.operations.moe.layer import GATINGS, Expert, has_gate
from quantbench.operations.moe.loading import Originals
from quantbench.operations.trial import Arithmetic, Inputs, Limits, Trial, rounding_error

_GATING_ROUNDINGS = 3  # of the sigmoid and of two products. A square alone has one
_WEIGHTING_ROUNDINGS = 2  # of the routing weight and of its product
_GATE_SLOPE = 2  # the most by which a gating magnifies a relative error of a gate that is not far below zero
_SLOPE_REACH = 3  # in allowed errors: how far a gating's slope is followed, since gpt-oss's has corners
_DOUBT = 1.5  # in allowed errors, which are over twice the usual ones: how near a rounding boundary is too near
_QUANTIZER_DOUBT = FLOAT32_DOUBT / 3  # on each of a value and its scale, so that a settled x stays clear
_FLIP_MARGIN = 1.25  # a code that flips is off by its whole step, and not in the mean
_SURPLUS_MARGIN = 2  # offsets have one sign, so an error in a block's sum does not average out over the outputs
_LARGEST_FLOAT16_INPUT = 250.0  # gate times up squares it
_LARGEST_CUBED_INPUTS = (40.0, 250.0)  # in float16, and otherwise: a float16 scale must still hold the cube / 127


@dataclass(frozen=True)
class _Values:
    exact: Tensor  # float64 [rows, columns]
    variance: Tensor  # float32, the same shape
    surplus: "_Values | None" = None  # of Q8_1's block sums: [rows, columns / 32]

    def __getitem__(self, rows: Tensor) -> "_Values":
        return _Values(self.exact[rows], self.variance[rows], self.surplus and self.surplus[rows])


def within_range(x: Tensor, activation: str, arithmetic: Arithmetic) -> Tensor:
    """Clamped, where what down takes or its block sums must fit in float16."""
    has_sums = arithmetic.activations and isinstance(quantizer_named(arithmetic.activations), SummingQuantizer)
    is_narrow = arithmetic.dtype == torch.float16 or arithmetic.accumulate == "float16" or has_sums
    if activation == "gated_relu2":
        largest = _LARGEST_CUBED_INPUTS[0 if is_narrow else 1]
    else:
        largest = _LARGEST_FLOAT16_INPUT if is_narrow else math.inf
    return x.clamp(-largest, largest)


def make_trials(originals: Originals, activation: str, inputs: Sequence[Inputs], arithmetic: Arithmetic) -> list[Trial]:
    """Decodes each original once, for all inputs and all the experts that are made from it."""
    x, ids, weights = (torch.cat(tensors) for tensors in zip(*inputs, strict=True))
    reference = _Reference(originals.load(0), x, activation, arithmetic)
    for number in range(originals.count):
        tokens, slots = ((ids >= 0) & (ids % originals.count == number)).nonzero().T
        if len(tokens):
            steps, order = (ids[tokens, slots] // originals.count).sort(stable=True)
            reference.add(originals.load(number), tokens[order], steps, weights[tokens, slots][order])
    return reference.trials(inputs)


class _Reference:
    def __init__(self, first: Expert, x: Tensor, activation: str, arithmetic: Arithmetic) -> None:
        self._gating, self._arithmetic = GATINGS[activation], arithmetic
        self._has_gate = has_gate(activation)
        self._gating_error = rounding_error(arithmetic.dtype, _GATING_ROUNDINGS if self._has_gate else 1)
        self._gate_up_limits, self._down_limits = (_limits(layer, arithmetic) for layer in (first.gate_up, first.down))
        self._x = _Values(x.double(), torch.zeros(x.shape))
        self._first_gate = first.gate_up.parts[0]
        self._usual_operand = self._operand(self._first_gate, self._x)
        self._sum = _Values(torch.zeros_like(self._x.exact), torch.zeros(x.shape))
        self._squares = torch.zeros(x.shape)  # of the terms of that sum
        self._power, self._gain_variance = torch.zeros(2, len(x), dtype=torch.float64)

    def add(self, original: Expert, tokens: Tensor, steps: Tensor, weights: Tensor) -> None:
        """Each of [pairs]: a token, by how much the original's rows are moved for it (in order), and its weight."""
        parts = original.gate_up.parts
        biases = [None] * len(parts) if original.gate_up_bias is None else original.gate_up_bias.chunk(len(parts))
        gate_up = [
            _moved(self._product(part, self._tokens_for(part, tokens), bias, self._gate_up_limits), part, steps)
            for part, bias in zip(parts, biases, strict=True)
        ]
        down = original.down.parts[0]
        operand = self._operand(down, self._gated(gate_up))
        output = _moved(self._product(down, operand, original.down_bias, self._down_limits), down, steps)

        terms, squared_weights = output.exact * weights[:, None], weights.square()
        self._sum.exact.index_add_(0, tokens, terms)
        self._sum.variance.index_add_(0, tokens, output.variance * squared_weights[:, None])
        self._squares.index_add_(0, tokens, terms.float().square_())
        # An error in a few large channels moves the whole output along itself, as a common factor would.
        power = operand.exact.square() * squared_weights[:, None]
        self._power.index_add_(0, tokens, power.sum(1))
        self._gain_variance.index_add_(0, tokens, (power * operand.variance).sum(1) * squared_weights)

    def trials(self, inputs: Sequence[Inputs]) -> list[Trial]:
        dtype, top_k = self._arithmetic.dtype, inputs[0][1].shape[1]
        weighting, summing = rounding_error(dtype, _WEIGHTING_ROUNDINGS), rounding_error(dtype, top_k)
        expected, first, second = self._sum.exact, self._gate_up_limits, self._down_limits
        partial_sums = (self._squares + expected.float().square()) / 2
        variance = self._sum.variance + weighting**2 * self._squares + summing**2 * partial_sums
        # What that comes to for an element of the usual size. The sizes are scaled to it.
        rms = math.hypot(first.rms, first.rms, self._gating_error, second.rms, weighting, summing)
        magnitude = variance.sqrt_().double().div_(rms).clamp_(min=torch.finfo(dtype).tiny)
        bias = math.hypot(_GATE_SLOPE * first.bias, first.bias if self._has_gate else 0, second.bias, weighting)
        gains = 2 * (self._gain_variance.sqrt() / self._power).nan_to_num(0)

        trials, start = [], 0
        for own in inputs:
            rows = slice(start, start := start + len(own[0]))
            limits = Limits(rms, bias + float(gains[rows].max()))
            trials.append(Trial(own, dtype, expected[rows], magnitude[rows], limits))
        return trials

    def _tokens_for(self, part: Part, tokens: Tensor) -> _Values:
        if _take_the_same_operand(part, self._first_gate):
            return self._usual_operand[tokens]
        return self._operand(part, self._x[tokens])

    def _operand(self, part: Part, values: _Values) -> _Values:
        """What the part's weight is multiplied with: the values, rotated and then quantized as declared."""
        exact, variance = values.exact, values.variance
        if rotation := part.rotation:
            exact = rotation.apply(exact)
            variance = _group_means(variance * rotation.channel_scales.float().square(), rotation.group_size)
        if self._arithmetic.activations is None:
            return _Values(exact, variance)
        size = exact.abs()
        if rotation:
            size += _group_means(exact.square(), rotation.group_size).sqrt()
        # An intermediate value cannot be kept off the rounding boundaries, as x is. Near one, either code is right.
        quantizer = quantizer_named(self._arithmetic.activations)
        doubt = _DOUBT * variance.sqrt() + _QUANTIZER_DOUBT * size
        leeway, surplus = quantizer.leeway(exact, doubt, part.weight), None
        if isinstance(quantizer, SummingQuantizer) and (usual := quantizer.surplus(exact, part.weight)) is not None:
            reach = _SURPLUS_MARGIN * quantizer.surplus_leeway(exact, doubt, leeway, part.weight)
            surplus = _Values(usual, reach.float().square_())
        return _Values(quantizer.values(exact, part.weight), (_FLIP_MARGIN * leeway).float().square_(), surplus)

    def _product(self, part: Part, operand: _Values, bias: Tensor | None, limits: Limits) -> _Values:
        """It allows what a linear layer's limit does, and passes on the operand's own errors."""
        squares = operand.exact.float().square_()
        if part.rotation:  # a rotated value errs by the size of its neighbours, even where it is small itself
            squares = torch.maximum(squares, _group_means(squares, part.rotation.group_size))
        of_terms = torch.add(operand.variance, squares, alpha=limits.rms**2 / 2)
        products, variances = [], []
        for chunk, weight, product in part.products(operand.exact, operand.surplus.exact if operand.surplus else None):
            products.append(product)
            variances.append(of_terms @ chunk.term_sizes(weight).square().T)
            if operand.surplus:
                variances[-1] += operand.surplus.variance @ block_offsets(chunk).square().T
            if self._arithmetic.zero_points == "premultiplied" and isinstance(chunk, Int4Weight):
                offsets = chunk.offsets() * rounding_error(self._arithmetic.dtype, OFFSET_ROUNDINGS)
                variances[-1] += squares @ offsets.square().T
        exact, variance = torch.cat(products, dim=1), torch.cat(variances, dim=1)
        sizes = exact.float().square_()
        if bias is not None:
            exact += bias
            sizes += bias.square()
        return _Values(exact, variance.add_(sizes, alpha=limits.rms**2 / 2))

    def _gated(self, gate_up: Sequence[_Values]) -> _Values:
        """Of gate and up, or of up alone."""
        arguments = [values.exact for values in gate_up]
        exact = self._gating(*arguments)
        error = exact.abs().clamp(min=torch.finfo(self._arithmetic.dtype).tiny) * self._gating_error
        for index, values in enumerate(gate_up):
            reach, before, after = _SLOPE_REACH * values.variance.sqrt(), arguments[:index], arguments[index + 1 :]
            moved = (self._gating(*before, values.exact + sign * reach, *after) for sign in (-1, 1))
            error = torch.hypot(error, torch.maximum(*((output - exact).abs() for output in moved)) / _SLOPE_REACH)
        return _Values(exact, error.float().square_())


def _limits(layer: Linear, arithmetic: Arithmetic) -> Limits:
    """A rotation ahead of a quantizer is in float32, or its codes would not be the declared ones."""
    return limits_for(Linear((Part(layer.parts[0].weight),)) if arithmetic.activations else layer, arithmetic)


def _moved(values: _Values, part: Part, steps: Tensor) -> _Values:
    """The outputs of the experts whose rows are the part's, moved by so many steps."""
    amounts, counts = (tensor.tolist() for tensor in steps.unique_consecutive(return_counts=True))

    def move(tensor: Tensor) -> Tensor:
        pieces = zip(tensor.split(counts), amounts, strict=True)
        return torch.cat([part.weight.roll_rows(piece, amount, 1) for piece, amount in pieces])

    return _Values(move(values.exact), move(values.variance)) if any(amounts) else values


def _group_means(values: Tensor, size: int) -> Tensor:
    return values.unflatten(1, (-1, size)).mean(-1).repeat_interleave(size, dim=1)


def _take_the_same_operand(first: Part, second: Part) -> bool:
    """Of two parts in one format."""
    scales = {None if part.weight.input_scale is None else float(part.weight.input_scale) for part in (first, second)}
    return len(scales) == 1 and not (first.rotation and second.rotation and not first.rotation.equals(second.rotation))
