"""Kernel error: how far an output is from its trial's float64 reference."""

import math

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.operations.trial import WORST_OVER_RMS, Trial

_BLOCK_ROWS = 128


def check_output(trial: Trial, output: object, when: str = "on one input") -> float:
    """The relative L2 error. Raises KernelFault, with where the error sits, if it is past a limit."""
    wanted = f"{trial.dtype} {[trial.rows, *trial.expected.shape[1:]]}"
    found = f"{output.dtype} {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    if not isinstance(output, Tensor) or found != wanted:
        raise KernelFault(f"wrong result {when}: the kernel returned {found}, not {wanted}")
    if not trial.rows:
        return 0.0
    output = output.detach() if output.is_cuda else output.detach().cpu()  # other devices may have no float64
    trial = trial.on(output.device)
    return (_check_rows if trial.expected_rows is None else _check_blocks)(trial, output, when)


def _check_blocks(trial: Trial, output: Tensor, when: str) -> float:
    """Each block of rows is held to the limits alone, so that many right ones cannot hide a wrong one."""
    errors, first_fault = [], None
    is_wrong = torch.zeros(len(output), dtype=torch.bool)
    for first, block in zip(range(0, len(output), _BLOCK_ROWS), trial.blocks(_BLOCK_ROWS), strict=True):
        rows = slice(first, first + _BLOCK_ROWS)
        try:
            errors.append(_check_rows(block, output[rows], when, first))
        except KernelFault as fault:
            first_fault, is_wrong[rows] = first_fault or str(fault), True
    if first_fault:
        raise KernelFault(
            f"{first_fault}\nthat is the first wrong block of {_BLOCK_ROWS} rows. "
            f"The wrong blocks cover {_spans('rows', is_wrong)}"
        )
    return max(errors)


def _check_rows(trial: Trial, output: Tensor, when: str, first_row: int = 0) -> float:
    actual, expected, magnitude = (tensor.flatten(1) for tensor in (output.double(), trial.expected, trial.magnitude))
    if not (is_finite := actual.isfinite()).all():
        raise KernelFault(f"wrong result {when}: NaN or infinity in {_locate(~is_finite, first_row)}")

    difference, limits = actual - expected, trial.limits
    signed = difference / magnitude
    error = signed.abs()
    rms, worst = float(error.square().mean().sqrt()), float(error.max())
    # The mean over a few elements scatters more; for a single one, the two limits meet.
    rms_limit = limits.rms * (1 + (WORST_OVER_RMS - 1) / math.sqrt(error.numel()))
    size = float(expected.norm())
    relative = float(difference.norm()) / size if size else 0.0
    gain, gain_limit = _gain(expected / magnitude, signed, trial)
    if rms <= rms_limit and worst <= limits.worst and abs(gain - 1) <= gain_limit:
        return relative

    row, column = divmod(int(error.argmax()), error.shape[1])
    is_gain = (rms <= rms_limit and worst <= limits.worst) or (actual - gain * expected).norm() < difference.norm() / 3
    is_wrong = error >= min(worst, limits.worst if worst > limits.worst else rms_limit)
    overall = f"relative L2 {relative:.2g}" if size else "where the answer is all zeros"
    raise KernelFault(
        f"wrong result {when}: error {rms:.2g} (limit {rms_limit:.2g}), worst element {worst:.2g} "
        f"(limit {limits.worst:.2g}), {overall}\n"
        f"it sits in {_locate(is_wrong, first_row)}\n"
        f"worst at [{first_row + row}, {column}]: got {actual[row, column]:.6g}, expected {expected[row, column]:.6g}"
        + (f"\nthe output is {_factor(gain)} times the reference" if is_gain else "")
    )


def _gain(signal: Tensor, error: Tensor, trial: Trial) -> tuple[float, float]:
    """The factor by which the output follows the reference, and how far from 1 roundings could put it."""
    power = float(signal.square().sum())
    if not power:
        return 1.0, 0.0
    # Roundings average out over columns. They need not over rows, which share their weights.
    doubt = trial.limits.bias + trial.limits.worst * math.sqrt(len(signal) / power)
    return 1 + float((signal * error).sum()) / power, doubt


def _factor(gain: float) -> str:
    """With enough digits to show how it differs from 1."""
    return f"{gain:.4g}" if abs(gain - 1) > 0.005 else f"1 {'+' if gain > 1 else '-'} {abs(gain - 1):.2g}"


def _locate(is_wrong: Tensor, first_row: int) -> str:
    return f"{_spans('rows', is_wrong.any(1), first_row)} and {_spans('columns', is_wrong.any(0))}"


def _spans(noun: str, is_wrong: Tensor, start: int = 0) -> str:
    indices = (is_wrong.nonzero().flatten() + start).tolist()
    if len(indices) == len(is_wrong):
        return f"all {noun} ({start}-{indices[-1]})"
    members = set(indices)
    runs = list(
        zip((i for i in indices if i - 1 not in members), (i for i in indices if i + 1 not in members), strict=True)
    )
    listed = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
    where = listed if len(runs) <= 6 else f"scattered over {indices[0]}-{indices[-1]}"
    return f"{noun} {where} ({len(indices)} of {len(is_wrong)})"
