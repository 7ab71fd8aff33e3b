"""Which kernel of the base each kernel of HEAD is set against."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from quantbench.formats.linear import Linear
from quantbench.formats.schemes import FORMATS
from quantbench.kernels.registry import Call, Kernel, slow


@dataclass(frozen=True)
class Pairing:
    """The kernels are stand-ins, good for listing cases: the real ones live in each side's process."""

    base: Sequence[Kernel]
    head: Sequence[Kernel]

    @classmethod
    def of(cls, base: Mapping[str, Any], head: Mapping[str, Any]) -> "Pairing":
        return cls(*([_stand_in(name, *fields) for name, fields in side.items()] for side in (base, head)))

    def gone(self, targets: Iterable[str]) -> list[str]:
        """The base's kernels that nothing is set against, whatever the selection."""
        return [
            f"{name} ({format_name})"
            for target, format_name in product(targets, FORMATS)
            for name in _takers(self.base, target, format_name)
            if name not in {self.rival(each, target, format_name) for each in _takers(self.head, target, format_name)}
        ]

    def rival(self, name: str, target: str, format_name: str) -> str | None:
        """The one of the same name; or the only one that is left over on each side, as after a rename."""
        base, head = (_takers(side, target, format_name) for side in (self.base, self.head))
        if name in base:
            return name
        only_base, only_head = [each for each in base if each not in head], [each for each in head if each not in base]
        return only_base[0] if len(only_base) == len(only_head) == 1 else None


def _takers(kernels: Sequence[Kernel], target: str, format_name: str) -> list[str]:
    return [kernel.name for kernel in kernels if kernel.takes(target, format_name)]


def _stand_in(name: str, formats: list[str], targets: list[str], is_slow: bool) -> Kernel:
    def function(layer: Linear) -> Call:
        raise AssertionError("only a side's own process prepares its kernels")

    function.__name__ = name
    return Kernel(slow(function) if is_slow else function, tuple(formats), tuple(targets))
