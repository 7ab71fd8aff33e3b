"""What `choose` predicted, beside what was measured on the server."""

from collections.abc import Callable, Collection

from quantbench.models.compare.predictions import Prediction
from quantbench.phrases import counted, figure
from quantbench.report.sheet import Sheet

_NOTABLE_GAP = 0.01


def prediction_sheet(predictions: Collection[Prediction]) -> Sheet:
    columns: dict[str, Callable[[Prediction], str]] = {
        "<label": lambda one: one.label,
        "<row": lambda one: one.row.name,
        "predicted ppl": lambda one: f"{one.row.cost.perplexity:.5g}" if one.row.cost else "",
        "measured ppl": lambda one: f"{one.measured.perplexity:.5g}" if one.measured else "",
        "gap": lambda one: "other tokens" if one.has_other_inputs else _signed(one.gap),
        "predicted rise": lambda one: _signed(one.row.cost.rise.value) if one.row.cost and not _is_float(one) else "",
        "measured rise": lambda one: _signed(one.measured_rise),
        "step ms": lambda one: figure(one.row.step_seconds * 1e3) if one.row.step_seconds else "",
        "TPOT ms": lambda one: figure(one.tpot_ms) if one.tpot_ms and one.row.step_seconds else "",
    }
    cells = {header: list(map(cell, predictions)) for header, cell in columns.items()}
    kept = {header: column for header, column in cells.items() if any(column)}
    rows = [[cell or "-" for cell in row] for row in zip(*kept.values(), strict=True)]
    notes = dict.fromkeys(note for one in predictions for note in _notes(one))
    return Sheet("Predicted and measured", list(kept), rows, list(notes))


def _is_float(prediction: Prediction) -> bool:
    return prediction.row.source == "float" and not prediction.choice.is_kv_in_costs


def _signed(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:+.2%}"


def _notes(prediction: Prediction) -> list[str]:
    choice, row, measured, label = prediction.choice, prediction.row, prediction.measured, prediction.label
    notes = []
    if not row.cost:
        notes.append(f"the choice has no perplexity for {row.name}")
    elif measured and prediction.has_other_inputs:
        notes.append(
            f"{label} has no gap, since it was scored on another text, other windows or another tokenizer: "
            f"{measured.tokens:,} tokens ({measured.inputs_sha256}) against the choice's {choice.tokens:,} "
            f"({choice.inputs_sha256}). Give `perplexity` the --text and --tokens of `choose`, and serve its model"
        )
    else:
        notes.append(f"predicted for {choice.model} with a {choice.kv} KV cache, on {choice.tokens:,} tokens")
        if not measured:
            notes.append(f"to measure it, run `quantbench perplexity` with the label {label}")
        elif abs(prediction.gap or 0) > _NOTABLE_GAP:
            notes.append(
                f"{label} is over {_NOTABLE_GAP:.0%} from its prediction: check that it serves {row.name} of that "
                "model, with that KV cache, and that its engine quantizes x as the row does"
            )
            if row.activations:
                notes.append("where x is rounded, a short text can be 1% off by chance: give both more --tokens")
            if choice.target == "cpu" and any(name.startswith("int8") for name in row.activations):
                notes.append("on a CPU without VNNI, vLLM's INT8 products saturate, unless the export was made there")
    if row.step_seconds:
        notes.append(
            f"a step is the linear layers alone, in the choice's kernels on {choice.device}. "
            f"TPOT is the server's whole step, with {counted(choice.batch, 'client')}"
        )
    return notes


def prediction_figures(prediction: Prediction | None) -> dict[str, object]:
    """For a row of CSV or JSON."""
    cost = prediction and prediction.row.cost
    return {
        "choice_row": prediction and prediction.row.name,
        "predicted_perplexity": cost and cost.perplexity,
        "predicted_rise": cost and cost.rise.value,
        "predicted_step_seconds": prediction and prediction.row.step_seconds,
        "prediction_has_other_inputs": prediction and prediction.has_other_inputs,
        "perplexity_gap": prediction and prediction.gap,
    }
