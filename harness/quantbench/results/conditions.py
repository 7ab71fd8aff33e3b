"""The one definition of "the same conditions"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from quantbench.phrases import allowances

_TIMING = ("device", "timer", "cache", "threads")
_WORK = ("op", "rows", "scheme", "workload")
_ARITHMETIC = ("dtype", "activations", "accumulate", "zero_points")
_PLAIN = _TIMING + _WORK + _ARITHMETIC

LINEAR_DIMENSIONS = ("K", "N")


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
    zero_points: str | None = None
    op_options: Mapping[str, int] = field(default_factory=dict)  # the operation's own, such as its context
    overlaps: bool = False  # a call starts before the one ahead of it has ended
    unknown_conditions: tuple[str, ...] = ()  # the names of those that were not kept. They agree with any value

    def as_stored(self) -> dict[str, Any]:
        stated = {name: value for name, value in self._values.items() if value is not None}
        if not self.overlaps:
            del stated["overlaps"]
        if self.dimensions:
            stated["dimensions"] = dict(self.dimensions)
        if self.op_options:
            stated["op_options"] = dict(self.op_options)
        return stated

    @cached_property
    def key(self) -> str:
        """Equal for the same conditions. A string, since a user's own test may store any JSON under these names."""
        return repr(self._values)

    @property
    def timing(self) -> str:
        """Times that differ in this are never added up, and share no table."""
        return repr([*(getattr(self, name) for name in _TIMING), self.overlaps])

    @property
    def overlap_mark(self) -> str:
        """To follow what a table, a chart or a sentence is of."""
        return ", overlapped" if self.overlaps else ""

    @property
    def op_label(self) -> str:
        """The operation with its options. Times that differ in this share no table."""
        return f"{self.op} ({self.options_label})" if self.op_options else str(self.op)

    @property
    def options_label(self) -> str:
        named = self.op_options.items()
        return ", ".join(name.replace("_", " ") + (f" {value}" if value > 1 else "") for name, value in named)

    @property
    def allowances(self) -> str:
        return allowances(self.activations, self.accumulate, self.zero_points, self.overlaps)

    def differences(self, here: "Conditions", places: tuple[str, str] = ("there", "here")) -> str:
        """Empty for the same conditions."""
        if self.key == here.key:
            return ""
        old, new = self._values, here._values
        return ", ".join(
            f"{name} {old.get(name)} {places[0]} and {new.get(name)} {places[1]}"
            for name in old | new
            if old.get(name) != new.get(name) and name not in self.unknown_conditions + here.unknown_conditions
        )

    @property
    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in (*_PLAIN, "overlaps")}
        return values | dict(sorted({**self.dimensions, **self.op_options}.items()))


def conditions_in(info: Mapping[str, Any], is_free: bool) -> dict[str, Any]:
    """The fields of `Conditions` that an extra_info states. A test of free form has no operation's, and no kernel's."""
    stated = {name: info[name] for name in _PLAIN if name in info}
    if not isinstance(dimensions := info.get("dimensions"), dict):
        dimensions = {name: info[name] for name in LINEAR_DIMENSIONS if name in info}
    if not is_free:
        stated |= {name: info[name] for name in ("op_options", "overlaps", "unknown_conditions") if name in info}
    return stated | {"dimensions": dimensions}
