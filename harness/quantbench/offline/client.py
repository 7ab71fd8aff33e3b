"""Asking the worker processes to compile and to interpret."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import import_module
from pathlib import Path

from quantbench.cases.case import Case
from quantbench.errors import InputError
from quantbench.offline.figures import Figures
from quantbench.schema import read_as
from quantbench.workers.library import library_settings
from quantbench.workers.process import Child, Message, seconds_for


@cache
def triton_version() -> str:
    # From the module, since the distribution has other names in ROCm builds of torch.
    try:
        return import_module("triton").__version__
    except ImportError:
        raise InputError("Triton is not installed, so nothing can be compiled or interpreted: install it") from None


class OfflineWorkers:
    def __init__(self, kernel_files: Sequence[Path], case_timeout: float) -> None:
        self._timeout = case_timeout
        self._compiler, self._interpreter = (
            Child(
                f"the process that {doing}",
                f"{__package__}.worker",
                library_settings(kernel_files),
                {"TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": ""},
            )
            for doing, interpret in (("compiled it", "0"), ("interpreted it", "1"))
        )

    def compile(self, case: Case) -> list[Figures]:
        """Each distinct launch of one call, compiled for the case's target."""
        return read_as(list[Figures], self._run(self._compiler, case)["launches"])

    def interpret(self, case: Case) -> float:
        """The relative L2 error, after the same checks as a timed case."""
        return self._run(self._interpreter, case)["rel_error"]

    def close(self) -> None:
        self._compiler.close()
        self._interpreter.close()

    def _run(self, child: Child, case: Case) -> Message:
        triton_version()
        child.forget_output()
        for step in ("load", "set_up", "run"):
            reply = child.ask(seconds_for(step, self._timeout), do=step, case=asdict(case.address))
        return reply
