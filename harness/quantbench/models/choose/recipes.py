"""The ways to serve a model: a format or a stored checkpoint, with a kernel for each kind of layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.checkpoints.model import Model, Site
from quantbench.errors import InputError
from quantbench.formats.schemes import Scheme
from quantbench.models.capacity.starting import TargetEngine
from quantbench.models.choose.activations import declared_activations, declares_activations, native_activations
from quantbench.models.choose.times import Times
from quantbench.operations import DEFAULT_OPERATION, operation_named
from quantbench.operations.linear.head import head_site
from quantbench.operations.operation import Problem
from quantbench.results.record import Record

DENSE = "dense"


@dataclass(frozen=True)
class LinearMethod:
    """How the layers of one site are run: their format, how x is quantized, and the timed kernel, if any."""

    problem: Problem
    activations: str | None = None
    record: Record | None = None
    has_seven_bits: bool = False  # int8 codes within +-63, for an engine whose sums would saturate

    @property
    def site(self) -> Site:
        return self.problem.site

    @property
    def scheme(self) -> Scheme:
        return self.site.scheme(self.problem.request)

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """(N, K) of each projection of one decoder layer, whole, and of every expert."""
        shape = self.site.shape
        sizes = [(sum(part.rows for part in rows), shape.in_features) for rows in self.site.projections.values()]
        return sizes * (shape.routing.experts if shape.routing else 1)

    @property
    def weights_a_layer(self) -> int:
        return sum(n * k for n, k in self.matrices)

    @property
    def bytes_a_layer(self) -> float:
        """On one card."""
        k, n = self.site.shape.shard_shape(self.site.projections, self.problem.world)
        whole_k, whole_n = self.site.shape.shard_shape(self.site.projections, 1)
        return sum(self.scheme.stored_bits(*matrix) for matrix in self.matrices) / 8 * k * n / (whole_k * whole_n)

    @property
    def seconds_a_layer(self) -> float:
        assert self.record
        return self.record.seconds * self.record.result.calls_per_step / len(self.site.layers)


SiteInLayer = tuple[str, int]  # the site's key, and the decoder layer's number
Recipe = dict[SiteInLayer, LinearMethod]


def recipe_of(methods: Sequence[LinearMethod]) -> Recipe:
    return {(method.site.key, layer): method for method in methods for layer in method.site.layers}


def model_of(recipe: Recipe) -> Model:
    return next(iter(recipe.values())).problem.model


def seconds_of(recipe: Recipe) -> float | None:
    """In the decoder's linear layers, for one step."""
    if not recipe or not all(method.record for method in recipe.values()):
        return None
    return sum(method.seconds_a_layer for method in recipe.values())


def problems_of(model: Model, request: str, world: int) -> list[Problem]:
    """A checkpoint's layers are taken as stored. A layer that the format cannot hold stays in 16 bits, as in a plan."""
    operation = operation_named(DEFAULT_OPERATION)

    def request_for(site: Site) -> str:
        if site.stored:
            return operation.requests(site, ())[0]
        try:
            site.scheme(request)
        except InputError:
            return DENSE
        return request

    return [Problem(operation, model, world, site, request_for(site)) for site in model.sites]


def head_problems(model: Model, world: int) -> list[Problem]:
    """lm_head in 16 bits, as in every row of a plan, if the model has one."""
    site = head_site(model)
    return [Problem(operation_named(DEFAULT_OPERATION), model, world, site, DENSE)] if site else []


def recipes(problems: Sequence[Problem], times: Times, batch: int, is_gguf: bool) -> list[Recipe]:
    """One for each way in which the kernels take x, the fastest first.

    With no times, x is as the native instruction needs it, and then left in float. A GGUF's is only left in float.
    A checkpoint has one way, which it declares.
    """
    found = [[] if problem.refusal() else times.of(problem, batch) for problem in problems]
    if problems and declares_activations(problems[0].model):
        return [_as_declared(problems, found)]
    if found and all(found):
        quantized = [own for own in found if own[0].result.format != DENSE] or found
        names = dict.fromkeys(record.conditions.activations for own in quantized for record in own)
        timed = ([_fastest(problem, own, name) for problem, own in zip(problems, found, strict=True)] for name in names)
        ways = sorted(timed, key=lambda methods: seconds_of(recipe_of(methods)) or 0)
    else:
        plain = list(map(LinearMethod, problems))
        native = [replace(method, activations=native_activations(times.target, method.scheme)) for method in plain]
        ways = [plain] if is_gguf else [native, plain]
    distinct: dict[tuple[str | None, ...], Recipe] = {}
    for methods in ways:
        distinct.setdefault(tuple(method.activations for method in methods), recipe_of(methods))
    return list(distinct.values())


def exportable_recipes(problems: Sequence[Problem], times: Times, batch: int, server: TargetEngine) -> list[Recipe]:
    """One for each way in which the engine takes x. As with a checkpoint, a time is of a kernel that does too."""
    options = [
        server.activations_for(problem.site.scheme(problem.request), bool(problem.site.shape.routing))
        for problem in problems
    ]
    ways = []
    for number in range(max(map(len, options))):
        methods = []
        for problem, own in zip(problems, options, strict=True):
            activations = own[min(number, len(own) - 1)]
            records = [] if problem.refusal() else times.of(problem, batch)
            fitting = (record for record in records if record.conditions.activations == activations)
            fastest = min(fitting, key=lambda record: record.seconds, default=None)
            saturates = server.saturates(problem.site.scheme(problem.request), activations)
            methods.append(LinearMethod(problem, activations, fastest, has_seven_bits=saturates))
        ways.append(recipe_of(methods))
    return sorted(ways, key=lambda recipe: seconds_of(recipe) or math.inf)


def _as_declared(problems: Sequence[Problem], found: Sequence[Sequence[Record]]) -> Recipe:
    recipe = {}
    for problem, records in zip(problems, found, strict=True):
        for layer, declared in declared_activations(problem.model, problem.site).items():
            fitting = (record for record in records if [record.conditions.activations] == declared)
            fastest = min(fitting, key=lambda record: record.seconds, default=None)
            recipe[problem.site.key, layer] = LinearMethod(problem, next(filter(None, declared), None), fastest)
    return recipe


def _fastest(problem: Problem, records: Sequence[Record], activations: str | None) -> LinearMethod:
    """The fastest kernel that takes x in that way. Where none does, the fastest of all."""
    record = min(records, key=lambda record: (record.conditions.activations != activations, record.seconds))
    return LinearMethod(problem, record.conditions.activations, record)
