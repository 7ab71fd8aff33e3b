"""Small layers that are awkward on purpose, for the simulated GPU."""

import math
from dataclasses import replace
from itertools import product

from quantbench.checkpoints.model import inline_source
from quantbench.formats.schemes import Scheme, nearest_request, rounded_up
from quantbench.operations.operation import SmallProblem, Tiling
from quantbench.operations.options import OptionValues

_EDGE_ROWS = 3
_MOST_ROWS = 64
_LONG_HIDDEN = 8192  # by here, a float16 accumulator errs by several times the limit
_USUAL_MULTIPLE = 256  # of H and I: what nearly every kernel takes
_FIELDS: dict[str, dict[str, str]] = {
    "silu": {},
    "gelu_tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": {"model_type": "gpt_oss"},
    "relu2": {"model_type": "nemotron_h", "hybrid_override_pattern": "E"},
    "gated_relu2": {"hidden_act": "relu2"},
}


def small_model(experts: int, top_k: int, hidden: int, width: int, activation: str = "silu") -> str:
    """For `open_model`."""
    return inline_source(
        **{"model_type": "mixtral", "hidden_act": "silu"} | _FIELDS[activation],
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=8,
        head_dim=32,
    )


def small_problem(m: int, experts: int, top_k: int, hidden: int, width: int, activation: str = "silu") -> SmallProblem:
    label = f"M{m}-E{experts}-top{top_k}-H{hidden}-I{width}-{activation}"
    return SmallProblem(label, small_model(experts, top_k, hidden, width, activation), m)


def tiled_problems(
    scheme: Scheme, activation: str, rows: int, tiling: Tiling, options: OptionValues
) -> list[list[SmallProblem]]:
    """Two tiles and an edge along H and I, for the case's M and for as many rows on one expert. Then a long H."""
    # H and I are each the columns of one product and the depth of the other.
    block = math.lcm(scheme.row_alignment, scheme.column_alignment, 8)
    tile = max(tiling.columns, tiling.depth, block)
    edges = (rounded_up(2 * tile + edge, block) for edge in (8, 32, 64))
    lengths = list(dict.fromkeys([*edges, rounded_up(2 * tile, block), rounded_up(2 * tile, _USUAL_MULTIPLE)]))
    sizes = sorted(product(lengths, lengths), key=lambda size: sum(map(lengths.index, size)))
    long_sizes = [(_LONG_HIDDEN, rounded_up(width, block)) for width in (32, tile, _USUAL_MULTIPLE)]
    request, world = nearest_request(scheme), 2 if options else 1  # so that expert parallelism gives ids of -1

    def problems(m: int, experts: int, top_k: int, sizes: list[tuple[int, int]]) -> list[SmallProblem]:
        found = (small_problem(m, experts * world, top_k, *size, activation) for size in dict.fromkeys(sizes))
        return [replace(small, request=request, options=options, world=world) for small in found]

    return [
        problems(min(rows, _MOST_ROWS), 3, 2, sizes),
        problems(2 * tiling.rows + _EDGE_ROWS, 1, world, sizes),
        [replace(small, is_for_any_batch=True) for small in problems(min(rows, tiling.rows), 1, world, long_sizes)],
    ]
