"""How registers and spills differ between the two sides. It needs no GPU."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels.targets import CPU
from quantbench.progress import tracked
from quantbench.results.run import CompilerChange
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.stored_figures import compiler_changes


def compare_compiled(
    sides: Sequence[Side], pairing: Pairing, cases: Sequence[Case], timeout: float
) -> list[CompilerChange]:
    """A case that does not compile on both sides is left out: timing it, or the suite, says why."""
    compilable = [case for case in cases if case.target != CPU and case.kernel.backend.compiler]
    base, head = (Simulator(side, timeout) for side in sides)
    found = []
    with closing(base), closing(head):
        for case in tracked(compilable, "compiling both sides"):
            if rival := pairing.rival_of(case):
                with suppress(KernelFault, Unsupported, InputError):
                    before, after = base.compile(replace(case, kernel=rival)), head.compile(case)
                    found.append((case.target, case.kernel, before.figures, after.figures))
    return compiler_changes(found)
