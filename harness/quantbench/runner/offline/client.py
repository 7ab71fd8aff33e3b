"""Asking the worker processes to compile, to interpret and to execute."""

from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

from quantbench.errors import InputError, InterpreterError, Unsupported, first_line
from quantbench.files.schema import read_as
from quantbench.kernels.registry import Declaration
from quantbench.runner.cases.case import Case
from quantbench.runner.worker.library import ask_for_declarations
from quantbench.runner.worker.parent import Child, Message, seconds_for
from quantbench.simulator.figures import Compiled

Role = Literal["compiled", "interpreted", "executed"]


class InterpreterGap(Unsupported):
    """Another size would meet it too."""


class OfflineWorkers:
    """A process for each role, started when it is first needed, and anew for another target."""

    def __init__(self, settings: Message, case_timeout: float, module: str = f"{__package__}.worker") -> None:
        self._settings, self._timeout, self._module = settings, case_timeout, module
        self._children: dict[Role, tuple[str, Child]] = {}  # with its target

    def declarations(self, target: str) -> list[Declaration]:
        """For kernel files that ask about the device as they are imported."""
        return ask_for_declarations(partial(self._ask, self._child(target, "compiled")))

    def compile(self, case: Case) -> Compiled:
        """Each launch of one call, compiled for the case's target."""
        return read_as(Compiled, self._run(case, "compiled"))

    def interpret(self, case: Case, **options: Any) -> float:
        """The relative L2 error, after the checks."""
        try:
            return self._run(case, "interpreted", **options)["rel_error"]
        except InterpreterError as error:
            gap = f"it compiles, but Triton's interpreter cannot run it ({first_line(error)})"
        self.compile(case)  # which says what is wrong, if the kernel is at fault
        if not case.target.startswith("sm"):
            raise InterpreterGap(gap)
        try:
            return self.execute(case, **options)
        except Unsupported as refusal:
            raise InterpreterGap(f"{gap}, and {refusal}") from None

    def execute(self, case: Case, **options: Any) -> float:
        """As `interpret`, but with Triton's launches compiled, and their PTX run."""
        return self._run(case, "executed", **options)["rel_error"]

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1][1].close()

    def _run(self, case: Case, role: Role, **options: Any) -> Message:
        child = self._child(case.target, role)
        child.forget_output()
        self._ask(child, "load", kernel=case.kernel.key)
        self._ask(child, "set_up", case=asdict(case.address))
        return self._ask(child, "run", **options)

    def _ask(self, child: Child, step: str, **arguments: Any) -> Message:
        return child.ask(seconds_for(step, self._timeout), do=step, **arguments)

    def _child(self, target: str, role: Role) -> Child:
        if not find_spec("triton"):
            raise InputError("Triton is not installed, so nothing can be compiled or interpreted: install it")
        if role in self._children and self._children[role][0] != target:
            self._children.pop(role)[1].close()
        if role not in self._children:
            name = f"the process that {role} it"
            variables = {"TRITON_INTERPRET": str(int(role == "interpreted")), "CUDA_VISIBLE_DEVICES": ""}
            self._children[role] = (
                target,
                Child(name, self._module, self._settings | {"target": target, "role": role}, variables),
            )
        return self._children[role][1]
