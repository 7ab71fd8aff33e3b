"""Kernel error: how far an output is from its trial's float64 reference."""

import math

from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.operations.trial import WORST_OVER_RMS, Trial


def check_output(trial: Trial, output: object, when: str = "on one input") -> float:
    """The relative L2 error. Raises KernelFault, with where the error sits, if it is past a limit."""
    wanted = f"{trial.dtype} {list(trial.expected.shape)}"
    found = f"{output.dtype} {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    if not isinstance(output, Tensor) or found != wanted:
        raise KernelFault(f"wrong result {when}: the kernel returned {found}, not {wanted}")
    actual, expected, magnitude = (
        each.flatten(1) for each in (output.detach().cpu().double(), trial.expected, trial.magnitude)
    )
    if not (is_finite := actual.isfinite()).all():
        raise KernelFault(f"wrong result {when}: NaN or infinity in {_locate(~is_finite)}")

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
    raise KernelFault(
        f"wrong result {when}: error {rms:.2g} (limit {rms_limit:.2g}), worst element {worst:.2g} "
        f"(limit {limits.worst:.2g}), relative L2 {relative:.2g}\n"
        f"it sits in {_locate(is_wrong)}\n"
        f"worst at [{row}, {column}]: got {actual[row, column]:.6g}, expected {expected[row, column]:.6g}"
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


def _locate(is_wrong: Tensor) -> str:
    return f"{_spans('rows', is_wrong.any(1))} and {_spans('columns', is_wrong.any(0))}"


def _spans(noun: str, is_wrong: Tensor) -> str:
    indices = is_wrong.nonzero().flatten().tolist()
    if len(indices) == len(is_wrong):
        return f"all {noun} (0-{indices[-1]})"
    members = set(indices)
    runs = list(
        zip((i for i in indices if i - 1 not in members), (i for i in indices if i + 1 not in members), strict=True)
    )
    listed = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
    where = listed if len(runs) <= 6 else f"scattered over {indices[0]}-{indices[-1]}"
    return f"{noun} {where} ({len(indices)} of {len(is_wrong)})"
