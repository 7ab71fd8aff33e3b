"""`params=`: one kernel for each combination of its settings."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice, product
from typing import Any

import torch

from quantbench.errors import InputError

MOST_COMBINATIONS = 256


def combinations(params: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    if not isinstance(params, Mapping):
        raise InputError('params must map names to lists, such as {"block_n": [64, 128]}')
    lists = {name: _values(name, values) for name, values in params.items()}
    if math.prod(map(len, lists.values())) > MOST_COMBINATIONS:
        raise InputError(f"params has over {MOST_COMBINATIONS} combinations, which is the limit: list fewer values")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def as_stored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _stored(name, value) for name, value in arguments.items()}


def require_parameters(function: Callable[..., object], names: Iterable[str]) -> None:
    try:
        inspect.signature(function).bind_partial(*([None] if names else []), **dict.fromkeys(names))
    except TypeError:
        raise InputError(
            f"{function.__name__} must take its layer and then {', '.join(names)}, which params names"
        ) from None


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    listed = list(islice(values, MOST_COMBINATIONS + 1)) if is_list else []
    if not listed or not str(name).isidentifier():
        raise InputError(
            f'params cannot give {values!r} for {name!r}: write a name and a list, as "block_n": [64, 128]'
        )
    if len({str(_stored(name, value)) for value in listed}) < len(listed):
        raise InputError(f"params has two values of {name} that read alike in a case's id: keep one")
    return listed


def _stored(name: str, value: Any) -> Any:
    """The same from run to run, and in characters that -k takes."""
    if value is None or isinstance(value, bool | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return "x".join(str(_stored(name, element)) for element in value)
    if isinstance(value, str | torch.dtype):
        return re.sub(r"[^\w.+]+", "_", str(value).removeprefix("torch."), flags=re.ASCII)
    raise InputError(f"params cannot have a {type(value).__name__} for {name}: use numbers, text, dtypes or tuples")
