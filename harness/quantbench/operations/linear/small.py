"""Small layers that are awkward on purpose, for the simulated GPU."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from quantbench.checkpoints.model import bare_source
from quantbench.formats.schemes import Scheme, nearest_request, rounded_up
from quantbench.operations.operation import SmallProblem, Tiling

_EDGE_ROWS = 3
_MOST_ROWS = 2048  # more would only be more of the same tiles, and take minutes
_USUAL_MULTIPLE = 256  # of K and N: what nearly every kernel takes
_LEAST_LONG_K = 8192  # by here, a float16 accumulator errs by several times the limit


def small_problem(m: int, k: int, *part_rows: int) -> SmallProblem:
    n = "+".join(map(str, part_rows))
    return SmallProblem(f"M{m}-K{k}-N{n}", bare_source(f"{k}x{n}"), m)


def tiled_problems(scheme: Scheme, rows: int, tiling: Tiling, longest_k: int) -> list[list[SmallProblem]]:
    """Two tiles and an edge along each of M, N and K, and then one tile of a long K."""
    rows = min(rows, _MOST_ROWS)
    # A block of scales is a tile too.
    n_tile = max(tiling.columns, scheme.row_alignment)
    k_tile = max(tiling.depth, scheme.block[1], scheme.rotation_group)
    k_step = scheme.column_alignment if scheme.code_bits < 8 else 1  # the 8-bit formats allow a ragged last block
    ns = _lengths(n_tile, edges=(9, 16, 32))
    ks = _lengths(k_tile, edges=tuple(rounded_up(edge, k_step) for edge in (8, 32)))
    sizes = sorted(product(ks, ns), key=lambda size: ks.index(size[0]) + ns.index(size[1]))
    whole_rows = max(2 * tiling.rows, rows)
    long_k = rounded_up(max(longest_k, _LEAST_LONG_K), _USUAL_MULTIPLE)
    request = nearest_request(scheme)  # or another K would get another group size

    def problems(sizes: Iterable[tuple[int, int, int]], is_for_any_batch: bool = False) -> list[SmallProblem]:
        return [replace(small_problem(*size), request=request, is_for_any_batch=is_for_any_batch) for size in sizes]

    narrow = dict.fromkeys((n_tile, rounded_up(n_tile, _USUAL_MULTIPLE)))
    return [
        problems((rows, *size) for size in sizes),
        problems((m, *size) for m in (whole_rows + _EDGE_ROWS, whole_rows) for size in sizes),
        problems(((m, long_k, n) for m in (min(rows, tiling.rows), rows) for n in narrow), is_for_any_batch=True),
    ]


def _lengths(tile: int, edges: tuple[int, ...]) -> list[int]:
    """The most awkward first."""
    lengths = [*(2 * tile + edge for edge in edges), 2 * tile, rounded_up(2 * tile, _USUAL_MULTIPLE)]
    return list(dict.fromkeys(lengths))
