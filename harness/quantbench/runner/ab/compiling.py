"""How registers and spills differ between the two sides. It needs no GPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels.targets import CPU
from quantbench.progress import tracked
from quantbench.results.run import CompilerChange
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.stored_figures import compiler_changes


def compare_compiled(simulators: Sequence[Simulator], pairing: Pairing, cases: Sequence[Case]) -> list[CompilerChange]:
    """A case that does not compile on both sides is left out: running it, or the suite, says why."""
    compilable = [case for case in cases if case.target != CPU and case.kernel.backend.compiler]
    base, head = simulators
    found = []
    for case in tracked(compilable, "compiling both sides"):
        if rival := pairing.rival_of(case):
            with suppress(KernelFault, Unsupported, InputError):
                before, after = base.compile(replace(case, kernel=rival)), head.compile(case)
                found.append((case.target, case.kernel, before.figures, after.figures))
    return compiler_changes(found)
