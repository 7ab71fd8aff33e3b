"""The accuracy asserts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from quantbench.errors import InputError, KernelFault
from quantbench.formats.dense import DenseWeight
from quantbench.formats.linear import Linear, Part
from quantbench.formats.schemes import DENSE
from quantbench.operations.linear.reference import make_trials
from quantbench.operations.trial import Arithmetic, Limits, Trial, derive_limits
from quantbench.runner.checks.accuracy import check_output

USUAL_TERMS = 4096
_ROUNDINGS = 4  # as a linear kernel may
_FLIPS_BY_CHANCE = 2


def assert_accurate(
    actual: object,
    expected: object,
    *,
    dtype: torch.dtype | None = None,
    terms: int = USUAL_TERMS,
    accumulate: str = "float32",
) -> float:
    """Raise AssertionError, with where the error sits, unless rounding explains it. Returns the relative L2 error.

    `actual` and `expected` are tensors, or tuples of them. `expected` is best computed in float64.
    `dtype` is what the work was done in. By default it is the type of `actual`, and bfloat16 for 8-bit codes.
    `terms` is the length of the longest sum, and `accumulate` is as for `kernel`.
    """
    if terms < 1:
        raise InputError(f"terms cannot be {terms}: give the length of the longest sum, or 1")
    if isinstance(expected, Tensor):
        return _check(actual, expected, dtype, terms, accumulate, "against the reference")
    if not isinstance(expected, tuple | list) or not expected or not all(isinstance(part, Tensor) for part in expected):
        raise InputError(f"the reference is {type(expected).__name__}: give a tensor, or a tuple of tensors")
    if not isinstance(actual, tuple | list) or len(actual) != len(expected):
        raise KernelFault(f"wrong result: the reference has {len(expected)} outputs, and the result does not")
    pairs = enumerate(zip(actual, expected, strict=True))
    return max(_check(*pair, dtype, terms, accumulate, f"in output {index}") for index, pair in pairs)


def assert_product_accurate(
    actual: Tensor, x: Tensor, weight: Tensor | Linear, *, accumulate: str = "float32", zero_points: str = "exact"
) -> float:
    """The suite's own check of x @ weight.T, whose limits know the size of every term. Returns the relative L2 error.

    `x` is [M, K]. `weight` is the dequantized [N, K], or a layer from `open_checkpoint` or `tp_shard`.
    """
    if isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point():
        weight = Linear((Part(DenseWeight.encode(weight.detach(), DENSE)),))
    if not isinstance(weight, Linear) or x.ndim != 2 or x.shape[1] != weight.in_features or not x.numel():
        raise InputError(f"x is {list(x.shape)}: give x as [M, K], and a float weight as [N, K] or a layer of that K")
    arithmetic = Arithmetic(x.dtype, None, accumulate, zero_points)
    (trial,) = make_trials(weight.copy(torch.device("cpu")), [x.detach().cpu()], arithmetic)
    return check_output(trial, actual, "against x @ weight.T")


def is_working_type(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _check(
    actual: object, expected: Tensor, dtype: torch.dtype | None, terms: int, accumulate: str, when: str
) -> float:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        found = list(actual.shape) if isinstance(actual, Tensor) else type(actual).__name__
        raise KernelFault(f"wrong result {when}: it is {found}, not {list(expected.shape)}")
    if not expected.numel():
        raise InputError("the reference is empty, so nothing would be checked: give inputs with some elements")
    actual, right = (
        tensor.detach().cpu().reshape(-1, tensor.shape[-1] if tensor.ndim else 1) for tensor in (actual, expected)
    )
    if not actual.dtype.is_floating_point and actual.dtype != torch.int8:  # indices, masks or packed bits
        if count := int((actual != right).sum()):
            raise KernelFault(f"wrong result {when}: {count} of {right.numel()} whole numbers differ")
        return 0.0
    if not right.double().isfinite().all():
        raise InputError("the reference holds a NaN or an infinity: compare only its finite part")

    is_codes = not is_working_type(actual.dtype)
    working = (dtype or torch.bfloat16) if is_codes else coarsest(actual.dtype, dtype or actual.dtype)
    limits = derive_limits(Arithmetic(working, accumulate=accumulate), _ROUNDINGS, terms)
    if is_working_type(right.dtype):  # a narrow reference has errors of its own
        own = derive_limits(Arithmetic(right.dtype), _ROUNDINGS, 0).rms
        limits = Limits(math.hypot(limits.rms, own), math.hypot(limits.bias, own))
    values = _as_codes(right, actual.dtype) if is_codes else right.double()
    # An element that happens to be small errs as its row or its column does.
    around = torch.maximum(values.square().mean(1, keepdim=True), values.square().mean(0, keepdim=True))
    magnitude = ((values.square() + around) / 2).sqrt().clamp(min=torch.finfo(working).tiny)
    trial = Trial((), actual.dtype, values, magnitude, limits)
    return _check_codes(trial, actual, when) if is_codes else check_output(trial, actual, when)


def _as_codes(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        return values.double().round().clamp(-128, 127)
    return values.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).double()


def _check_codes(trial: Trial, codes: Tensor, when: str) -> float:
    """A value near a rounding boundary may fall either way. That moves it by a whole step, but only now and then."""
    actual, limits, step = codes.double(), trial.limits, torch.ones_like(trial.expected)
    if codes.dtype.is_floating_point:
        larger = torch.maximum(actual.abs().nan_to_num(0, 0), trial.expected.abs())
        step = larger.clamp(min=torch.finfo(codes.dtype).tiny).log2().floor().exp2() * torch.finfo(codes.dtype).eps
    difference = actual - trial.expected
    beyond = difference.sign() * (difference.abs() - step).clamp(min=0)
    check_output(replace(trial, dtype=torch.float64), trial.expected + beyond, f"{when}, by more than one step")
    chances = limits.rms * trial.magnitude / step  # that each one flips
    is_telling = chances < 0.5  # the rest may flip anyway
    flips, chance = int((difference != 0)[is_telling].sum()), float(chances[is_telling].sum())
    if flips > (allowed := chance + 3 * math.sqrt(chance) + _FLIPS_BY_CHANCE):
        raise KernelFault(
            f"wrong result {when}: {flips} of {int(is_telling.sum())} codes are one step off, and rounding explains "
            f"{allowed:.0f}: check that it rounds to nearest, and its scale"
        )
    return float(difference.norm() / trial.expected.norm()) if trial.expected.any() else 0.0
