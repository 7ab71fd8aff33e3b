"""From parsed JSON to a dataclass, checked against its annotations."""

import math
import sys
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

Value = TypeVar("Value")
Reader = Callable[[Any, str], Any]  # (the value, its field's name) -> the typed value

_NOUNS = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}


class WrongField(ValueError):
    """Names the field. The caller names the file."""


def read_as(kind: type[Value], content: Any, name: str = "it") -> Value:
    """Fields that the dataclass does not have are passed over."""
    return _reader(kind)(content, name)  # type: ignore[arg-type]


def wrong_field(name: str, value: object, wanted: str) -> WrongField:
    return WrongField(f"{name} is {repr(value)[:40]}, not {wanted}")


@cache
def _reader(kind: Any) -> Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return _dataclass_reader(kind)
    if origin in (UnionType, Union):
        (present,) = (_reader(each) for each in arguments if each is not NoneType)
        return lambda value, name: None if value is None else present(value, name)
    if origin in (list, tuple):
        return lambda value, name: origin(_reader(arguments[0])(each, name) for each in _reader(list)(value, name))
    if origin is dict:
        as_dict, item = _reader(dict), _reader(arguments[1])
        return lambda value, name: {key: item(each, name) for key, each in as_dict(value, name).items()}
    if origin is Literal:
        return _checking(arguments.__contains__, f"one of {', '.join(arguments)}")
    if kind is float:  # a NaN would compare as never slower
        return _checking(_is_finite, "a finite number")
    if kind is Any:
        return lambda value, name: value
    return _checking(lambda value: type(value) is kind or (kind is list and type(value) is tuple), _NOUNS[kind])


def _is_finite(value: object) -> bool:
    if type(value) is int:
        return abs(value) <= sys.float_info.max
    return isinstance(value, float) and math.isfinite(value)


def _checking(holds: Callable[[Any], bool], wanted: str) -> Reader:
    def read(value: Any, name: str) -> Any:
        if not holds(value):
            raise wrong_field(name, value, wanted)
        return value

    return read


def _dataclass_reader(kind: Any) -> Reader:
    hints, as_dict = get_type_hints(kind), _reader(dict)
    readers = {name: _reader(hint) for name, hint in hints.items()}
    plain = {name: set(get_args(hint)) if get_origin(hint) is UnionType else {hint} for name, hint in hints.items()}
    required = {each.name for each in fields(kind) if each.default is MISSING and each.default_factory is MISSING}

    def read(content: Any, name: str) -> Any:
        if absent := required - as_dict(content, name).keys():
            raise WrongField(f"{min(absent)} is missing")
        values = {name: content[name] for name in readers if name in content}
        for name, value in values.items():
            # Most are plain, and a report reads millions. Only a finite float minus itself is 0.
            if type(value) not in plain[name] or (type(value) is float and value - value != 0):
                values[name] = readers[name](value, name)
        return kind(**values)

    return read
