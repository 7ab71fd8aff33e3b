"""The numbers that users set: their defaults, and which are refused."""

import math
from numbers import Real

from . import InputError

DEFAULT_THRESHOLD = 0.40
DEFAULT_MAX_ERROR = 0.05


def require_positive(name: str, value: object, below: float = math.inf) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < below):
        raise InputError(f"{name} cannot be {value}: use a number above 0{' and below 1' if below == 1 else ''}")


def checked_limits(max_error: float | None, **counts: int | None) -> dict[str, float]:
    require_positive("--max-error", max_error)
    if any(count is not None and not count >= 0 for count in counts.values()):
        raise InputError("a limit on argmax changes or crossings cannot be negative: use 0 or more")
    return {name: limit for name, limit in {"error": max_error, **counts}.items() if limit is not None}
