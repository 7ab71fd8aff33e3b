"""Which kernel of the base each kernel of HEAD is set against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantbench.kernels.registry import Declaration


@dataclass(frozen=True)
class Pairing:
    base: Sequence[Declaration]
    head: Sequence[Declaration]

    def gone(self, targets: Iterable[str]) -> list[str]:
        """The base's kernels that nothing is set against, whatever the selection."""
        return [
            f"{kernel.key} ({request})"
            for target in targets
            for kernel in self.base
            for request in (kernel.formats if target in kernel.targets else ())
            if kernel not in [self.rival(each, target, request) for each in _takers(self.head, kernel, target, request)]
        ]

    def rival(self, kernel: Declaration, target: str, request: str) -> Declaration | None:
        """The one of the same name; or the only one that is left over on each side, as after a rename."""
        base, head = ({k.key: k for k in _takers(side, kernel, target, request)} for side in (self.base, self.head))
        if kernel.key in base:
            return base[kernel.key]
        only_base, only_head = base.keys() - head.keys(), head.keys() - base.keys()
        return base[only_base.pop()] if len(only_base) == len(only_head) == 1 else None


def _takers(kernels: Sequence[Declaration], like: Declaration, target: str, request: str) -> list[Declaration]:
    return [kernel for kernel in kernels if kernel.op == like.op and kernel.takes(target, request)]
