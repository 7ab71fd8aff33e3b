"""Checking the values of options and arguments, for every command on whole models. Imports no torch."""

import os
from collections.abc import Collection, Iterable

from quantbench.errors import InputError

AnyPath = str | os.PathLike[str]


def require_within(option: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN is within nothing
        raise InputError(f"{option} cannot be {value}: use a number from {lowest:,} to {highest:,}")


def one_of(kind: str, name: str, choices: Collection[str]) -> str:
    """The name in lower case."""
    if name.lower() not in choices:
        raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(choices)}")
    return name.lower()


def one_or_many(given: AnyPath | Iterable[AnyPath]) -> list[str]:
    return [os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]


def listed(option: str, given: list[str]) -> list[str]:
    """The words of an option that is repeated or has commas."""
    words = ",".join(given).lower().replace(",", " ").split()
    if given and not words:
        raise InputError(f"{option} is empty: give it a value, or leave it out")
    return list(dict.fromkeys(words))
