"""Which kernel of the base each kernel of HEAD is set against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from quantbench.kernels.registry import Declaration
from quantbench.runner.cases.case import Case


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
            if kernel
            not in [self.rival(taker, target, request) for taker in _takers(self.head, kernel, target, request)]
        ]

    def dropped(self) -> list[Declaration]:
        """The base's kernels that HEAD lacks under that name, or has with fewer formats or targets."""
        return [
            kernel
            for kernel in self.base
            if not all(self._is_kept(kernel, *wanted) for wanted in product(kernel.targets, kernel.formats))
        ]

    def of_either_side(self) -> list[Declaration]:
        """The base's, and HEAD's new ones: options that fit either side fit these."""
        keys = {kernel.key for kernel in self.base}
        return [*self.base, *(kernel for kernel in self.head if kernel.key not in keys)]

    def gone_cases(self, of_either_side: Iterable[Case], of_head: Iterable[Case]) -> list[Case]:
        """The base's selected cases that HEAD cannot run, and that none of HEAD's is set against."""
        paired = {(case.stem, self.rival_of(case)) for case in of_head}
        return [
            case
            for case in dict.fromkeys(of_either_side)
            if case.kernel in self.base and (case.stem, case.kernel) not in paired
            if not self._is_kept(case.kernel, case.target, case.problem.settings)
        ]

    def _is_kept(self, kernel: Declaration, target: str, request: str) -> bool:
        return any(taker.key == kernel.key for taker in _takers(self.head, kernel, target, request))

    def rival_of(self, case: Case) -> Declaration | None:
        return self.rival(case.kernel, case.target, case.problem.settings)

    def rival(self, kernel: Declaration, target: str, request: str) -> Declaration | None:
        """The one of the same name; or the only one that is left over on each side, as after a rename."""
        base, head = ({k.key: k for k in _takers(side, kernel, target, request)} for side in (self.base, self.head))
        if kernel.key in base:
            return base[kernel.key]
        only_base, only_head = base.keys() - head.keys(), head.keys() - base.keys()
        return base[only_base.pop()] if len(only_base) == len(only_head) == 1 else None


def _takers(kernels: Sequence[Declaration], like: Declaration, target: str, request: str) -> list[Declaration]:
    return [kernel for kernel in kernels if kernel.op == like.op and kernel.takes(target, request)]
