"""One decode step of attention over a paged cache: q [M, heads, head dim], page_table, lengths -> as q"""

from collections.abc import Sequence

from quantbench.checkpoints.model import Model, inline_source
from quantbench.errors import InputError
from quantbench.formats.splits import require_split
from quantbench.operations import register
from quantbench.operations.attention.cache import CACHE_FORMATS, PAGE_SIZE, SCALE_BLOCK
from quantbench.operations.attention.contents import Contents
from quantbench.operations.attention.operands import AttentionOperands
from quantbench.operations.attention.probes import ATTENTION_PROBES
from quantbench.operations.attention.requests import Requests
from quantbench.operations.attention.sites import AttentionSite, attention_sites, uncovered_layers
from quantbench.operations.operation import Operation, Problem, SmallProblem, Tiling
from quantbench.operations.options import Option
from quantbench.operations.probe import Probe

CONTEXT = Option(
    "context", "ctx", "with --op=attention, tokens in each request's KV cache (default: 4096)", most=2**20, default=4096
)

_LEAST_HEAD_DIM = 8
_RAGGED_HEAD_DIM = 96  # as in Phi-3
_LEAST_TILE = 64  # tokens
_MOST_TILED_REQUESTS = 2


def _small_model(heads: int, kv_heads: int, head_dim: int, window: int | None = None) -> str:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    layers = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    # Not 1 / sqrt(head dim), so that a kernel must read it.
    return inline_source(**sizes, **layers, sliding_window=window, query_pre_attn_scalar=1.5 * head_dim)


def _small_problem(m: int, context: int, heads: int, kv_heads: int, head_dim: int, window: int | None) -> SmallProblem:
    label = f"M{m}-ctx{context}-H{heads}-KV{kv_heads}-D{head_dim}" + (f"-W{window}" if window else "")
    return SmallProblem(label, _small_model(heads, kv_heads, head_dim, window), m, options=((CONTEXT.name, context),))


class AttentionOperation(Operation):
    name = "attention"
    formats = CACHE_FORMATS
    options = (CONTEXT,)
    is_sized_by_batch = True
    probe_model = _small_model(8, 2, 128, window=256)
    small_problems = (
        _small_problem(1, 150, 4, 1, 128, None),  # what every kernel should take
        _small_problem(5, 90, 6, 2, 64, 40),  # a group of 3; a window that starts mid-page; requests of 1 and 2 tokens
    )

    def sites(self, model: Model) -> list[AttentionSite]:
        return attention_sites(model.config) if model.config else []

    def dimensions(self, problem: Problem) -> dict[str, int]:
        geometry = problem.site.geometry
        heads, kv_heads = geometry.heads_of(0, problem.world)
        context = problem.option(CONTEXT)
        attended = min(context, geometry.window or context)
        return {"heads": len(heads), "kv": len(kv_heads), "dim": geometry.head_dim, "tokens": attended}

    def load(self, problem: Problem) -> AttentionOperands:
        geometry = problem.site.geometry
        requests = Requests(problem.option(CONTEXT), problem.batch or 1, geometry.window)
        return AttentionOperands(Contents(geometry, requests), problem.format, 0, problem.world)

    def requests(self, site: AttentionSite, asked: Sequence[str]) -> Sequence[str]:
        """A variant such as fp8:block is the weights'. The cache has one scale for keys and one for values."""
        if asked and site.geometry is None:  # so that the other operations of a step still run
            return []
        return list(dict.fromkeys(request.partition(":")[0] for request in super().requests(site, asked)))

    def step_requests(self, site: AttentionSite) -> Sequence[str]:
        return ["dense"]

    def require_problem(self, problem: Problem) -> None:
        name, geometry = problem.model.name, problem.site.geometry
        if geometry is None:
            raise InputError(f"{name} has MLA, which --op=attention does not cover: it times only GQA and MHA")
        require_split(name, problem.world, geometry.obstacle)
        if (width := geometry.head_dim) < _LEAST_HEAD_DIM:
            raise InputError(f"a head of {width} is too narrow to be checked: use at least {_LEAST_HEAD_DIM}")
        if problem.format == "nvfp4" and width % SCALE_BLOCK:
            raise InputError(f"nvfp4 needs a head dim that is a multiple of {SCALE_BLOCK}, not {width}: use fp8")

    def tiled_problems(self, problems: Sequence[Problem], rows: int, tiling: Tiling) -> list[list[SmallProblem]]:
        """Each real site's heads, on a context of several tiles and an edge. Then heads with an edge."""
        tile, m = max(tiling.columns, _LEAST_TILE), min(rows, _MOST_TILED_REQUESTS)
        found: dict[SmallProblem, None] = {}
        for problem in problems:
            sizes = self.dimensions(problem)
            kv_heads, window = min(sizes["kv"], 2), 4 * tile + 5 if problem.site.geometry.window else None
            heads = sizes["heads"] // sizes["kv"] * kv_heads
            found[_small_problem(m, 4 * tile + 2 * PAGE_SIZE + 7, heads, kv_heads, sizes["dim"], window)] = None
        found[_small_problem(1, 40, 2, 1, _RAGGED_HEAD_DIM, None)] = None
        return [[small] for small in found]

    def probes(self, problem: Problem) -> Sequence[Probe]:
        return ATTENTION_PROBES

    def layers_by_site(self, model: Model) -> dict[str, int]:
        return super().layers_by_site(model) | (uncovered_layers(model.config) if model.config else {})


register(AttentionOperation())
