"""Cases with the ragged edges that real shapes lack: each operation's fixed ones, and those of a kernel's tiles."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.checkpoints.model import open_model
from quantbench.errors import KernelFault, NotSimulated, Unsupported
from quantbench.operations.operation import Problem, SmallProblem
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.requests import Simulation
from quantbench.simulator.compiler_figures import Launch


@dataclass(frozen=True)
class SmallCase(Case):
    label: str
    like: tuple[Problem, ...] = ()  # if its sizes are still to be found: the real problems, whose launch gives them

    @classmethod
    def of(cls, case: Case, small: SmallProblem) -> "SmallCase":
        operation, model = case.operation, open_model(small.model)
        request = small.request or operation.synthetic_request(case.problem)
        problem = Problem(operation, model, small.world, operation.sites(model)[0], request, small.options)
        return cls(case.target, problem, case.kernel, small.batch, small.label)

    @property
    def request(self) -> str:
        return self.operation.synthetic_request(self.problem)

    @property
    def stem(self) -> str:
        return f"{self.target}-{self.label}-{self.request}"


def list_small_cases(cases: Sequence[Case]) -> list[SmallCase]:
    """For these real cases."""
    kinds: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        kinds[case.target, case.kernel, case.operation.synthetic_request(case.problem)].append(case)
    found = []
    for own in kinds.values():
        first, problems = own[0], tuple(dict.fromkeys(case.problem for case in own))
        found += [SmallCase.of(first, small) for small in first.operation.small_problems]
        for batch in dict.fromkeys(case.batch for case in own) if first.operation.small_problems else ():
            found.append(SmallCase(first.target, first.problem, first.kernel, batch, f"M{batch}-tiles", problems))
    return found


class SmallChecks:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._passed: dict[object, Simulation] = {}  # several M often come to the same sizes

    def check(self, case: SmallCase, evidence: str | None) -> list[Simulation]:
        if not case.like:
            return [self._simulate(case, evidence)]
        real, launch = self._product_of(case)
        tiling = launch.tiling
        if real.rows > tiling.rows:  # the rows may be the tile's other side
            tiling = replace(tiling, rows=tiling.columns)
        problems = [real.problem, *case.like]
        passed, refusals = [], []
        for choices in case.operation.tiled_problems(problems, real.rows, tiling):
            for small in choices:
                try:
                    passed.append(self._across_tiles(real, small, launch, evidence))
                    break
                except NotSimulated:
                    raise
                except Unsupported as refusal:
                    refusals.append(refusal)
        if not passed:
            raise refusals[-1]
        return passed

    def _product_of(self, case: SmallCase) -> tuple[Case, Launch]:
        """The launch that reads the weights, with its largest tiles, on the first problem that the kernel takes."""
        for problem in case.like:
            real = Case(case.target, problem, case.kernel, case.batch)
            try:
                launches = self._simulator.compile(real).launches
            except Unsupported:
                if problem is case.like[-1]:
                    raise
            else:
                break
        return real, max(launches, key=lambda launch: (launch.largest_tensor, math.prod(vars(launch.tiling).values())))

    def _across_tiles(self, real: Case, small: SmallProblem, launch: Launch, evidence: str | None) -> Simulation:
        case = SmallCase.of(real, small)
        batch = launch.figures if small.is_for_any_batch else small.batch
        key = case.target, case.kernel, case.request, small.model, small.options, batch, str(launch.config)
        if key not in self._passed:
            try:
                self._passed[key] = self._simulate(case, evidence, launch.config)
            except KernelFault as fault:
                raise KernelFault(f"on {case.label}, {fault}") from None
        return self._passed[key]

    def _simulate(self, case: SmallCase, evidence: str | None, config: dict[str, str] | None = None) -> Simulation:
        if not case.kernel.takes(case.target, case.problem.settings):
            raise Unsupported(f"this size gives {case.problem.settings}, which it does not declare")
        return self._simulator.check_small_case(case, evidence, config)
