"""Where ParoQuant's MXFP4 path gains on its int4 path: fusing the prologue, and then merging the products."""

from collections.abc import Iterator, Sequence

from quantbench.phrases import figure
from quantbench.report.sheet import Sheet
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped
from quantbench.results.steps import Step, by_batch

_ROLES = ("paro_int4", "two-pass", "fused", "single")
_HEADERS = [*_ROLES, "single/paro_int4"]


def attribution_sheets(records: Sequence[Record], with_calls: bool = True) -> list[Sheet]:
    sheets = []
    relevant = (record for record in levelled(records) if record.result.paro_role)
    groups = grouped(relevant, lambda record: (record.result.target, record.result.tp, record.result.backend))
    for (target, world, backend), group in groups.items():
        for paired in _comparable(group):
            models = " and ".join(dict.fromkeys(record.result.model for record in paired))
            title = f"ParoQuant attribution: {models}, {backend} kernels on {target}, TP={world}"
            headers = ["<shape", *paired[0].conditions.dimensions, "M", *_HEADERS]
            if with_calls:
                lead = "us per call" + (", levelled" if paired[0].drift is not None else "")
                sheets.append(Sheet(title, headers, _calls(paired), lead=[lead]))
            if paired[0].result.model_sites:
                for phase, own in grouped(paired, lambda record: record.result.phase).items():
                    heading = f"ms per {phase} step" if with_calls else f"{title}: ms per {phase} step"
                    sheets.append(Sheet(heading, ["M", *_HEADERS, "<"], _steps(own)))
    return sheets


def _role(record: Record) -> str | None:
    return record.result.paro_role


def _size(record: Record) -> tuple[object, ...]:
    return record.result.shape, *record.conditions.dimensions.values()


def _comparable(group: list[Record]) -> Iterator[list[Record]]:
    """Each set of int4 results with each set of MXFP4 results: of the same model, or else of the same sizes."""
    sets = grouped(group, lambda record: (record.result.format, record.result.model, record.result.variant))
    int4, mxfp4 = (
        {key[1:]: own for key, own in sets.items() if key[0] == name} for name in ("paro_int4", "paro_mxfp4")
    )
    for (model, _), left in int4.items():
        same_model = [right for (other, _), right in mxfp4.items() if other == model]
        for right in same_model or mxfp4.values():
            sizes = grouped(left + right, _size)
            if len(sizes) == len({shape for shape, *_ in sizes}):
                yield left + right


def _cells(seconds: dict[str | None, float], scale: float) -> list[str]:
    ratio = f"{seconds['single'] / seconds['paro_int4']:.2f}" if {"single", "paro_int4"} <= seconds.keys() else "-"
    return [*(figure(seconds[role] * scale) if role in seconds else "-" for role in _ROLES), ratio]


def _calls(records: list[Record]) -> list[list[object]]:
    return [
        [*key, *_cells({record.result.paro_role: record.seconds for record in own}, 1e6)]
        for key, own in grouped(records, lambda record: (*_size(record), record.result.M)).items()
    ]


def _steps(records: list[Record]) -> list[list[object]]:
    rows: list[list[object]] = []
    for batch, own in sorted(by_batch(records).items()):
        by_role = grouped(own, _role)
        # Sums over different layers have no ratio, so only the layers that every column has are counted.
        shared = set.intersection(*({record.result.shape for record in of_role} for of_role in by_role.values()))
        counted = [record for record in own if record.result.shape in shared]
        steps = {role: Step(of_role) for role, of_role in grouped(counted, _role).items()}
        is_whole = shared and not any(step.lacking for step in steps.values())
        seconds = {role: step.seconds for role, step in steps.items()}
        rows.append([batch, *_cells(seconds, 1e3), "" if is_whole else "incomplete"])
    return rows
