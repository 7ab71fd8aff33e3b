"""One case, and the one way to name it to a worker."""

from dataclasses import dataclass, replace
from functools import cache

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import Declaration
from quantbench.operations import operation_named
from quantbench.operations.operation import Operation, Problem

_open_model = cache(open_model)


@dataclass(frozen=True)
class Case:
    target: str
    problem: Problem
    kernel: Declaration
    batch: int

    def __post_init__(self) -> None:
        if self.operation.is_sized_by_batch:
            object.__setattr__(self, "problem", replace(self.problem, batch=self.batch))

    @property
    def operation(self) -> Operation:
        return self.problem.operation

    @property
    def stem(self) -> str:
        """What its id shares with those of other kernels."""
        problem = self.problem
        site = "-".join([problem.site.name, *problem.option_words])
        return f"{self.target}-{problem.model.name}-tp{problem.world}-{site}-M{self.batch}-{problem.request}"

    @property
    def id(self) -> str:
        return f"{self.stem}-{self.kernel.key}"

    @property
    def name(self) -> str:
        """In pytest, and in a saved run."""
        return f"test_{self.operation.name}[{self.id}]"

    @property
    def rows(self) -> int:
        return self.operation.rows(self.problem, self.batch)

    @property
    def calls_per_step(self) -> float:
        return self.operation.calls_per_step(self.problem, self.batch)

    @property
    def address(self) -> "CaseAddress":
        problem, kernel = self.problem, self.kernel
        where = problem.model.source, problem.world, self.operation.sites(problem.model).index(problem.site)
        options = dict(problem.options)
        return CaseAddress(self.target, kernel.key, kernel.is_built_in, *where, problem.request, self.batch, options)


@dataclass(frozen=True)
class CaseAddress:
    """A case as plain data."""

    target: str
    kernel: str  # its key
    is_built_in: bool
    model: str  # for `open_model`
    world: int
    site: int  # among the operation's
    request: str
    batch: int
    options: dict[str, int]

    def resolve(self, kernel: Declaration) -> Case:
        """`kernel` is the one of that key."""
        operation, model = operation_named(kernel.op), _open_model(self.model)
        site = operation.sites(model)[self.site]
        problem = Problem(operation, model, self.world, site, self.request, tuple(self.options.items()))
        return Case(self.target, problem, kernel, self.batch)
