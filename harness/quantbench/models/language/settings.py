"""Defaults and checked options. Nothing here imports torch, so that a wrong option is refused at once."""

import math
from importlib.util import find_spec

from quantbench.errors import InputError

BUDGET = 0.05
EVALUATION_TOKENS = 4096
INT8_SAMPLES = 32
NVFP4_SAMPLES = 256
SAMPLE_TOKENS = {"cpu": 64, "cuda": 512}
BACKENDS = ("auto", "fbgemm", "torchao")
FALLBACKS = ("fp8", "float")
DEVICES = ("auto", "cpu", "cuda")

_LIMITS = {"tokens": (64, 2**20), "samples": (1, 2**14), "sample_tokens": (2, 2**13)}


def parse_budget(budget: str | float) -> float:
    """A fraction, from 0.05 or "5%"."""
    text = str(budget).strip()
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    # A bare 5 surely means 5%. Read as 500%, it would pass anything.
    if not 0 < value < (math.inf if text.endswith("%") else 1):
        raise InputError(f"the budget cannot be {text!r}: give a percentage above zero, such as 5%, or a fraction")
    return value


def require_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        least, most = _LIMITS[name]
        if size is not None and not (isinstance(size, int) and least <= size <= most):
            raise InputError(f"{name.replace('_', '-')} cannot be {size}: use a whole number from {least} to {most}")


def require_extra(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{package} is not installed: run `pip install '.[{extra}]'` in quantbench's folder")
