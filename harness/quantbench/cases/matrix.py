"""Listing the cases: target x model x TP x site x format x kernel x M. Allocates no tensor."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from quantbench.cases.model import Model, Site
from quantbench.errors import InputError
from quantbench.formats.schemes import FORMATS, parse_request
from quantbench.kernels.registry import Kernel

DEFAULT_BATCHES = (1, 8, 16, 64)
SMALL_LAYER_WEIGHTS = 2**22  # on a rank; up to here the slow kernels run without being asked for


@dataclass(frozen=True)
class Selection:
    """What the user asked for. An empty field means its default."""

    models: Sequence[Model]
    kernels: Sequence[Kernel]
    targets: Sequence[str]
    batches: Sequence[int] = DEFAULT_BATCHES
    worlds: Sequence[int] = ()
    formats: Sequence[str] = ()
    shapes: Sequence[str] = ()
    named_kernels: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Problem:
    """One rank's layer in one format: what all kernels and batch sizes of a case have in common."""

    model: Model
    world: int
    site: Site
    request: str  # the format as asked for, such as "int4" or "fp8:block"

    @property
    def format(self) -> str:
        return self.request.partition(":")[0]

    @property
    def shard_shape(self) -> tuple[int, int]:
        """(K, N)"""
        return self.site.shape.shard_shape(self.site.projections, self.world)

    def refusal(self) -> str | None:
        """Why the format cannot take this layer or this split."""
        try:
            self.model.require_split(self.site, self.site.scheme(self.request), self.world)
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class Case:
    target: str
    problem: Problem
    kernel: Kernel
    batch: int

    @property
    def id(self) -> str:
        problem = self.problem
        where = f"{self.target}-{problem.model.name}-tp{problem.world}-{problem.site.name}"
        return f"{where}-M{self.batch}-{problem.request}-{self.kernel.name}"

    @property
    def rows(self) -> int:
        """The rows of x: M, or for an expert its estimated share of M."""
        routing = self.problem.site.shape.routing
        return routing.rows_per_expert(self.batch) if routing else self.batch

    @property
    def calls_per_step(self) -> float:
        site = self.problem.site
        return len(site.layers) * (site.shape.routing.active_experts(self.batch) if site.shape.routing else 1)


def list_cases(selection: Selection) -> list[Case]:
    problems = list_problems(selection)
    return [
        Case(target, problem, kernel, batch)
        for target, problem in product(selection.targets, problems)
        for kernel in _kernels_for(target, problem, selection)
        for batch in selection.batches
    ]


def list_problems(selection: Selection) -> list[Problem]:
    known = dict.fromkeys(site.shape.name for m in selection.models for site in m.sites if not site.is_absent)
    if unknown := [name for name in selection.shapes if name not in known]:
        raise InputError(f"there is no shape class {unknown[0]!r} here: choose from {', '.join(known)}")
    _require_paro_twins_to_agree(selection.models)
    problems = [problem for model in selection.models for problem in _problems_of(model, selection)]
    if not problems:
        stored = dict.fromkeys(site.stored.format for m in selection.models for site in m.sites if site.stored)
        raise InputError(
            f"no selected layer is stored as {', '.join(selection.formats)}: a quantized checkpoint is measured "
            f"as stored, so drop --format or choose from {', '.join(stored)}"
        )
    return problems


def default_world(model: Model) -> int:
    """2 if the model can be split in every format that fits it. Options play no part, so case ids stay put."""
    for site, request in product(model.sites, FORMATS):
        with suppress(InputError):
            if site.obstacle(site.scheme(request), 2):
                return 1
    return 2


def _require_paro_twins_to_agree(models: Sequence[Model]) -> None:
    """An int4 and an MXFP4 ParoQuant checkpoint, given together, are set against each other layer by layer."""
    by_format = {site.stored.format: model for model in models for site in model.sites if site.stored}
    if len(models) != 2 or not {"paro_int4", "paro_mxfp4"} <= by_format.keys():
        return
    first, second = (
        {site.shape.name: site.shape.shard_shape(site.shape.spellings[0], 1) for site in model.sites}
        for model in models
    )
    for name in first | second:
        if first.get(name) != second.get(name):
            raise InputError(
                f"the two ParoQuant checkpoints disagree in (K, N) of {name}: {first.get(name)} in {models[0].name} "
                f"and {second.get(name)} in {models[1].name}: give two checkpoints of one model, or run them apart"
            )


def _problems_of(model: Model, selection: Selection) -> Iterator[Problem]:
    for world, site in product(selection.worlds or [default_world(model)], model.sites):
        if site.is_absent or (selection.shapes and site.shape.name not in selection.shapes):
            continue
        requests = selection.formats or FORMATS
        if stored := site.stored:
            is_selected = any(_matches(request, stored.label) for request in requests)
            requests = [site.tag or stored.format] if is_selected else []
        for request in requests:
            problem = Problem(model, world, site, request)
            # A default format that does not fit is skipped with its reason. What was asked for by name is refused.
            if (selection.formats or model.obstacle(world)) and (refusal := problem.refusal()):
                raise InputError(refusal)
            yield problem


def _matches(request: str, label: str) -> bool:
    name, _ = parse_request(request)
    return name == label.partition(":")[0] and set(request.split(":")) <= set(label.split(":"))


def _kernels_for(target: str, problem: Problem, selection: Selection) -> list[Kernel]:
    able = [kernel for kernel in selection.kernels if kernel.takes(target, problem.format)]
    k, n = problem.shard_shape
    if k * n <= SMALL_LAYER_WEIGHTS:
        return able
    chosen = [kernel for kernel in able if not kernel.is_slow or kernel.name in selection.named_kernels]
    return chosen if chosen or not (selection.formats or problem.site.stored) else able
