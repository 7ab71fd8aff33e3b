"""`plan --target`: which of a plan's rows the engine starts on that card."""

from dataclasses import replace

from quantbench.checkpoints.gguf.header import is_gguf
from quantbench.errors import InputError
from quantbench.formats.schemes import DENSE, choose_scheme
from quantbench.models.capacity.footprint import STORED, Footprint
from quantbench.models.capacity.plan import Plan, PlanRow
from quantbench.models.capacity.sources import open_source
from quantbench.models.capacity.starting import (
    FLOAT_NAMES,
    GGUF,
    ServedLayer,
    StartUp,
    TargetEngine,
    engine_for,
    start_notes,
)

_TYPICAL_WIDTH = 4096


def with_starts(plan: Plan, model: Footprint, source: str | None, keeps_all: bool) -> Plan:
    """A row that is not known to start is left out, unless the user named it or it is the model as stored."""
    assert plan.target
    config = open_source(source).config if source and not is_gguf(source) else None
    rows, notes = [], []
    for row in plan.rows:
        engine = engine_for(plan.engine, row.kv, row.weights == "q8_0")
        server = TargetEngine(engine, plan.target, plan.tp, row.kv, config)
        rows.append(replace(row, start=_start(row, server, model, source)))
        notes += server.notes
    notes += start_notes((row.name, row.start) for row in rows)
    kept = [row for row in rows if keeps_all or row.weights == STORED or not (row.start and row.start.obstacle)]
    return replace(plan, rows=kept or rows, notes=[*dict.fromkeys(notes), *plan.notes])


def _start(row: PlanRow, server: TargetEngine, model: Footprint, source: str | None) -> StartUp:
    if row.weights == STORED and source:
        return server.start_as_stored(source)
    if row.weights == "q8_0":
        return server.start([], GGUF)
    layers = []
    for shape in [matrices.shape for matrices in model.held.linear] if model.held else [None]:
        try:
            width = shape.in_features if shape else _TYPICAL_WIDTH
            scheme = DENSE if row.weights in FLOAT_NAMES else choose_scheme(row.weights, width)
        except InputError:  # it stays in 16 bits, as the plan sizes it
            scheme = DENSE
        usual, *_ = server.activations_for(scheme, bool(shape and shape.routing))
        layers.append(ServedLayer(scheme, usual, shape))
    return server.start(layers)
