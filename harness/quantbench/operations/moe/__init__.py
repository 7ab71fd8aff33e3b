"""A layer's routed experts: x [M, H], int32 ids [M, top_k], float32 weights [M, top_k] -> [M, H]"""

import math
from collections.abc import Sequence

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.formats.splits import require_split
from quantbench.operations import register
from quantbench.operations.moe.loading import drawn_experts, stored_experts
from quantbench.operations.moe.operands import MoeOperands
from quantbench.operations.moe.probes import moe_probes
from quantbench.operations.moe.routing import Router
from quantbench.operations.moe.sites import MoeSite, activation_of, moe_sites
from quantbench.operations.moe.small import small_model, small_problem, tiled_problems
from quantbench.operations.moe.splitting import Split
from quantbench.operations.on_weights import WeightOperation
from quantbench.operations.operation import Problem, SmallProblem, Tiling
from quantbench.operations.options import Option
from quantbench.operations.probe import Probe

EXPERT_PARALLEL = Option(
    "expert_parallel", "ep", "for --op=moe, give each rank whole experts (default: a part of each)"
)
_EXAMPLE_MODEL = "qwen3-30b-a3b"
_SMALL_LAYER_WEIGHTS = 2**24  # on a rank
_LARGEST_SUGGESTED_WORLD = 256


class MoeOperation(WeightOperation):
    name = "moe"
    options = (EXPERT_PARALLEL,)
    probe_model = small_model(2, 1, 256, 128)
    small_problems = (
        small_problem(1, 4, 2, 256, 128),  # what every kernel should take
        small_problem(5, 5, 3, 128, 64),  # nothing a power of two, and an expert narrower than a tile
    )

    def sites(self, model: Model) -> list[MoeSite]:
        return [site for site in moe_sites(model) if not site.is_absent]

    def dimensions(self, problem: Problem) -> dict[str, int]:
        site, split = problem.site, _split(problem, problem.world)
        return {"E": len(split.experts(0)), "top": site.routing.top_k, "H": site.hidden, "I": split.width}

    def load(self, problem: Problem) -> MoeOperands:
        model, site = problem.model, problem.site
        split, activation = _split(problem, problem.world), _activation(problem)
        if model.checkpoint:
            originals = stored_experts(model, site, split)
        else:
            originals = drawn_experts(site, split, has_biases=activation == "gpt_oss")
        other_worlds = {
            world: _size(_split(problem, world)) / _size(split)
            for world in range(problem.world + 1, _LARGEST_SUGGESTED_WORLD + 1)
            if not _obstacle(problem, world)
        }
        return MoeOperands(originals, Router(site.routing.top_k, split), activation, other_worlds)

    def require_models(self, models: Sequence[Model], asked: Sequence[str]) -> None:
        if not (sites := [site for model in models for site in self.sites(model)]):
            names = " and ".join(model.name for model in models)
            raise InputError(
                f"there are no routed experts in {names}, so --op=moe has no cases: "
                f"name a mixture of experts, such as --model={_EXAMPLE_MODEL}, or leave moe out with --op"
            )
        if stored := self.unasked_formats(sites, asked):
            raise InputError(
                f"no experts are stored as {', '.join(asked)}: a quantized checkpoint is measured as stored, "
                f"so add {' or '.join(stored)} to --format, or leave moe out with --op"
            )

    def require_problem(self, problem: Problem) -> None:
        _activation(problem)
        require_split(problem.model.name, problem.world, lambda world: _obstacle(problem, world))

    def is_small(self, problem: Problem) -> bool:
        site = problem.site
        sizes = site.gate_up_parts + 1, site.routing.experts, site.hidden, site.width
        return math.prod(sizes) <= _SMALL_LAYER_WEIGHTS * problem.world

    def tiled_problems(self, problems: Sequence[Problem], rows: int, tiling: Tiling) -> list[list[SmallProblem]]:
        first = problems[0]
        return tiled_problems(first.site.scheme(first.request), _activation(first), rows, tiling, first.options)

    def probes(self, problem: Problem) -> Sequence[Probe]:
        sizes = self.dimensions(problem)
        return moe_probes(
            sizes["top"], max(sizes["H"], problem.site.gate_up_parts * sizes["I"]), self.is_small(problem)
        )

    def layers_by_site(self, model: Model) -> dict[str, int]:
        """With those that the checkpoint lacks."""
        return {site.key: len(site.layers) for site in moe_sites(model)}


def _split(problem: Problem, world: int) -> Split:
    return problem.site.split(problem.request, world, bool(problem.option(EXPERT_PARALLEL)))


def _size(split: Split) -> int:
    return len(split.experts(0)) * split.width


def _obstacle(problem: Problem, world: int) -> str | None:
    """Under expert parallelism the other layers may be data-parallel, so they need not divide."""
    split = _split(problem, world)
    return split.obstacle or (None if split.by_expert else problem.model.obstacle(world))


def _activation(problem: Problem) -> str:
    assert problem.model.config
    return activation_of(problem.model.config)


register(MoeOperation())
