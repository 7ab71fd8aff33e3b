"""Where ParoQuant's MXFP4 path gains on its int4 path: fusing the prologue, and then merging the products."""

from collections.abc import Iterator
from operator import itemgetter

from quantbench.report.results import Result, grouped, missing_sites, step_seconds
from quantbench.report.text import figure, table, wrapped

# A kernel's name after its back end's prefix -> its column
_COLUMNS = {
    "paro_int4": "paro_int4",
    "paro_mxfp4_two_pass": "two-pass",
    "paro_mxfp4_fused": "fused",
    "paro_mxfp4_single": "single",
}
_HEADERS = [*_COLUMNS.values(), "single/paro_int4"]


def attribution_tables(results: list[Result]) -> list[str]:
    lines = []
    relevant = [result for result in results if _role(result) in _COLUMNS]
    for (target, world, back_end), group in grouped(relevant, lambda r: (r["target"], r["tp"], _back_end(r))).items():
        for arms in _comparable(group):
            models = " and ".join(grouped(arms, itemgetter("model")))
            lines += ["", *wrapped(f"ParoQuant attribution: {models}, {back_end} kernels on {target}, TP={world}")]
            lines += ["us per call", *_calls(arms), "ms per decode step", *_steps(arms)]
    return lines


def _back_end(result: Result) -> str:
    return result["kernel"].partition("_")[0]


def _role(result: Result) -> str:
    return result["kernel"].partition("_")[2]


def _comparable(group: list[Result]) -> Iterator[list[Result]]:
    """Each set of int4 results with each set of MXFP4 results: of the same model, or else of the same sizes."""
    sets = grouped(group, itemgetter("format", "model", "variant"))
    int4, mxfp4 = (
        {key[1:]: own for key, own in sets.items() if key[0] == name} for name in ("paro_int4", "paro_mxfp4")
    )
    for (model, _), left in int4.items():
        same_model = [right for (other, _), right in mxfp4.items() if other == model]
        for right in same_model or mxfp4.values():
            sizes = grouped(left + right, itemgetter("shape", "K", "N"))
            if len(sizes) == len({shape for shape, _, _ in sizes}):
                yield left + right


def _cells(values: dict[str, float], scale: float) -> list[str]:
    ends = values.get("paro_mxfp4_single"), values.get("paro_int4")
    ratio = f"{ends[0] / ends[1]:.2f}" if ends[0] and ends[1] else "-"
    return [*(figure(values[role] * scale) if role in values else "-" for role in _COLUMNS), ratio]


def _calls(arms: list[Result]) -> list[str]:
    rows = [
        [*map(str, key), *_cells({_role(result): result["seconds"] for result in own}, 1e6)]
        for key, own in grouped(arms, itemgetter("shape", "K", "N", "M")).items()
    ]
    return table(["<shape", "K", "N", "M", *_HEADERS], rows)


def _steps(arms: list[Result]) -> list[str]:
    rows = []
    for batch, own in grouped(arms, itemgetter("M")).items():
        by_role = grouped(own, _role)
        # Sums over different layers have no ratio, so only the layers that every column has are counted.
        shared = set.intersection(*({result["shape"] for result in each} for each in by_role.values()))
        counted = {role: [r for r in each if r["shape"] in shared] for role, each in by_role.items() if shared}
        is_whole = shared and not any(map(missing_sites, counted.values()))
        steps = {role: step_seconds(each) for role, each in counted.items()}
        rows.append([str(batch), *_cells(steps, 1e3), "" if is_whole else "incomplete"])
    return table(["M", *_HEADERS, "<"], rows)
