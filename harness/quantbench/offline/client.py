"""Asking the worker processes to compile and to interpret."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from quantbench.cases.matrix import Case
from quantbench.errors import InputError
from quantbench.offline.figures import Figures
from quantbench.offline.shapes import SmallShape
from quantbench.processes import Child, Message

TIMEOUT_SECONDS = 300


@cache
def triton_version() -> str:
    # From the module, since the distribution has other names in ROCm builds of torch.
    try:
        return import_module("triton").__version__
    except ImportError:
        raise InputError("Triton is not installed, so nothing can be compiled or interpreted: install it") from None


class Offline:
    def __init__(self, kernel_files: Sequence[Path]) -> None:
        self._compiler, self._interpreter = (
            Child(
                f"the process that {doing}",
                f"{__package__}.worker",
                list(map(str, kernel_files)),
                {"TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": ""},
            )
            for doing, interpret in (("compiled it", "0"), ("interpreted it", "1"))
        )

    def compile(self, case: Case) -> list[Figures]:
        """Each distinct launch of one call, compiled for the case's target."""
        problem = case.problem
        reply = _ask(
            self._compiler,
            kernel=case.kernel.name,
            target=case.target,
            model=problem.model.source,
            site=problem.model.sites.index(problem.site),
            format=problem.request,
            world=problem.world,
            rows=case.rows,
        )
        return [Figures(*launch) for launch in reply["launches"]]

    def interpret(self, kernel: str, target: str, request: str, shape: SmallShape) -> float:
        """The relative L2 error, after the same checks as a timed case."""
        return _ask(self._interpreter, kernel=kernel, target=target, format=request, **asdict(shape))["rel_error"]

    def close(self) -> None:
        self._compiler.close()
        self._interpreter.close()


def _ask(child: Child, **request: Any) -> Message:
    triton_version()
    child.send(**request)
    return child.receive(TIMEOUT_SECONDS)
