"""The one definition of "the same conditions"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

_TIMING = ("device", "timer", "cache", "threads")
_WORK = ("op", "rows", "scheme", "workload")
_ARITHMETIC = ("dtype", "activations", "accumulate")


@dataclass(frozen=True)
class Conditions:
    """Two times of one case can be compared only if all of these agree."""

    device: str | None = None
    timer: str | None = None
    cache: str | None = None
    threads: int | None = None
    op: str | None = None
    dimensions: Mapping[str, int] = field(default_factory=dict)  # of the operands, as the operation names them
    rows: int | None = None  # of the inputs
    scheme: str | None = None
    workload: str | None = None  # of a model, a server or real ranks
    dtype: str | None = None
    activations: str | None = None
    accumulate: str | None = None

    @classmethod
    def from_stored(cls, info: Mapping[str, Any]) -> "Conditions":
        return cls(dimensions=info["dimensions"], **{name: info.get(name) for name in _TIMING + _WORK + _ARITHMETIC})

    def as_stored(self) -> dict[str, Any]:
        stated = {name: value for name, value in self._values.items() if value is not None}
        if self.dimensions:
            stated["dimensions"] = dict(self.dimensions)
        return stated

    @cached_property
    def key(self) -> str:
        """Equal for the same conditions. A string, since a user's own test may store any JSON under these names."""
        return repr(self._values)

    @property
    def timing(self) -> str:
        """Times that differ in this are never added up, and share no table."""
        return repr([getattr(self, name) for name in _TIMING])

    def differences(self, here: "Conditions") -> str:
        """Empty for the same conditions."""
        if self.key == here.key:
            return ""
        old, new = self._values, here._values
        return ", ".join(
            f"{name} {old.get(name)} there and {new.get(name)} here"
            for name in old | new
            if old.get(name) != new.get(name) and name not in _ARITHMETIC
        )

    @property
    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _TIMING + _WORK + _ARITHMETIC}
        return values | dict(sorted(self.dimensions.items()))
