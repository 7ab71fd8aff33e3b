"""y = x @ W.T: [M, K] -> [M, N]"""

import math
from collections.abc import Hashable, Sequence

from quantbench.checkpoints.architectures.shapes import HEAD
from quantbench.checkpoints.model import Model, Site, bare_source
from quantbench.errors import InputError
from quantbench.formats.splits import require_split
from quantbench.operations import register
from quantbench.operations.linear.head import head_rows, head_site, load_head
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.linear.probes import linear_probes
from quantbench.operations.linear.small import small_problem, tiled_problems
from quantbench.operations.on_weights import WeightOperation
from quantbench.operations.operation import Problem, SmallProblem, Tiling
from quantbench.operations.probe import Probe

_SMALL_LAYER_WEIGHTS = 2**22  # on a rank


class LinearOperation(WeightOperation):
    name = "linear"
    probe_model = bare_source("512x512")
    small_problems = (
        small_problem(1, 256, 128),  # what every kernel should take
        small_problem(5, 192, 72, 24, 9),  # merged parts, none a whole tile; groups of 64
        small_problem(17, 1152, 40),  # long enough to split K, and not evenly
        small_problem(33, 128, 136),
    )

    def sites(self, model: Model) -> list[Site]:
        return [site for site in (*model.sites, head_site(model)) if site and not site.is_absent]

    def is_opt_in(self, site: Site) -> bool:
        return site.name == HEAD

    def step_requests(self, site: Site) -> Sequence[str]:
        return [site.stored.format if site.stored else "dense"] if site.name == HEAD else []

    def dimensions(self, problem: Problem) -> dict[str, int]:
        site = problem.site
        if site.name == HEAD:
            return {"K": site.shape.in_features, "N": head_rows(site, problem.world)}
        if site.shape.padded_width:
            site = site.padded(site.scheme(problem.request), problem.world)
        k, n = site.shape.shard_shape(site.projections, problem.world)
        return {"K": k, "N": n}

    def load(self, problem: Problem) -> LinearOperands:
        if problem.site.name == HEAD:
            return load_head(problem.model, problem.site, problem.request, problem.world)
        return LinearOperands(*problem.model.load(problem.site, problem.request, 0, problem.world))

    def require_models(self, models: Sequence[Model], asked: Sequence[str]) -> None:
        _require_paro_twins_to_agree(models)
        sites = [site for model in models for site in self.sites(model) if site.name != HEAD]
        if stored := self.unasked_formats(sites, asked):
            raise InputError(
                f"no selected layer is stored as {', '.join(asked)}: a quantized checkpoint is measured "
                f"as stored, so drop --format or choose from {', '.join(stored)}"
            )

    def require_problem(self, problem: Problem) -> None:
        scheme = problem.site.scheme(problem.request)
        if problem.site.name == HEAD:  # it is padded, and so splits wherever the layers do
            require_split(problem.model.name, problem.world, problem.model.obstacle)
        else:
            problem.model.require_split(problem.site, scheme, problem.world)

    def rows(self, problem: Problem, batch: int) -> int:
        """For an expert, its estimated share of M."""
        routing = problem.site.shape.routing
        return routing.rows_per_expert(batch) if routing else batch

    def calls_per_step(self, problem: Problem, batch: int) -> float:
        routing = problem.site.shape.routing
        return len(problem.site.layers) * (routing.active_experts(batch) if routing else 1)

    def is_estimate(self, problem: Problem) -> bool:
        return problem.site.shape.routing is not None

    def is_small(self, problem: Problem) -> bool:
        return math.prod(self.dimensions(problem).values()) <= _SMALL_LAYER_WEIGHTS

    def tiled_problems(self, problems: Sequence[Problem], rows: int, tiling: Tiling) -> list[list[SmallProblem]]:
        longest = max(self.dimensions(problem)["K"] for problem in problems)
        return tiled_problems(problems[0].site.scheme(problems[0].request), rows, tiling, longest)

    def probes(self, problem: Problem) -> Sequence[Probe]:
        sizes = self.dimensions(problem)
        return linear_probes(sizes["K"], sizes["N"], not problem.model.is_bare)

    def probe_scope(self, problem: Problem) -> Hashable:
        return problem.settings

    def layers_by_site(self, model: Model) -> dict[str, int]:
        """With those that the checkpoint lacks."""
        return {} if model.is_bare else {site.key: len(site.layers) for site in model.sites}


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


register(LinearOperation())
