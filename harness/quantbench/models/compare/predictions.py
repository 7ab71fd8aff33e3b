"""Setting what `choose` predicted for a row beside what was measured on a server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from quantbench.errors import InputError
from quantbench.models.choose.result import Choice, Row
from quantbench.models.compare.arm import SERVING, Arm
from quantbench.models.compare.inputs import ReportFiles
from quantbench.models.compare.labels import find_label, is_float_label, labelled_values
from quantbench.models.compare.scores import Score, predicted_score
from quantbench.models.perplexity.result import ServedPerplexity


@dataclass(frozen=True)
class Prediction:
    label: str
    choice: Choice
    row: Row
    measured: ServedPerplexity | None
    measured_float: ServedPerplexity | None  # of the arm that serves the choice's float row
    tpot_ms: float | None  # with as many clients as the choice's step has tokens

    @property
    def score(self) -> Score | None:
        return predicted_score(self.choice, self.row)

    @property
    def has_other_inputs(self) -> bool:
        """The text, the windows or the tokenizer differ."""
        return bool(self.measured and self.row.cost and self.measured.inputs_sha256 != self.choice.inputs_sha256)

    @property
    def gap(self) -> float | None:
        """Of the measured perplexity from the predicted one, as a fraction."""
        if self.has_other_inputs or not (self.measured and self.row.cost):
            return None
        return self.measured.perplexity / self.row.cost.perplexity - 1

    @property
    def measured_rise(self) -> float | None:
        own, base = self.measured, self.measured_float
        if not (own and base) or own is base or own.inputs_sha256 != base.inputs_sha256:
            return None
        return own.perplexity / base.perplexity - 1


def tie_predictions(inputs: ReportFiles, given: Sequence[str], notes: list[str]) -> dict[str, Prediction]:
    """By label."""
    if given and not inputs.choices:
        raise InputError("--choice-row needs a choice: add the file that `quantbench choose --save` wrote")
    served = {arm.label: arm for arm in inputs.arms if arm.kind == SERVING} if inputs.choices else {}
    explicit, tied = labelled_values("--choice-row", given, served, notes), {}
    for label, arm in served.items():
        measured = inputs.perplexities.get(label)
        # A choice of the same text comes first.
        choices = sorted(inputs.choices, key=lambda one: not measured or one.inputs_sha256 != measured.inputs_sha256)
        found = ((choice, _row_named(choice, explicit.get(label), arm)) for choice in choices)
        if pair := next(((choice, row) for choice, row in found if row), None):
            tied[label] = pair
        elif label in explicit:
            names = dict.fromkeys(row.name for choice in choices for row in choice.rows)
            raise InputError(f"the choice has no row {explicit[label]!r}: choose from {', '.join(names)}")
        else:
            notes.append(f"{label} names no row of the choice: tie it to one with --choice-row LABEL=ROW")

    predictions = {}
    for label, (choice, row) in tied.items():
        floats = (other for other, (one, own) in tied.items() if one is choice and own.source == "float")
        base = next(filter(None, map(inputs.perplexities.get, floats)), None)
        alike = (arm for arm in inputs.arms if arm.label == label and arm.load == (0, choice.batch))
        tpot = next((arm.times["tpot_mean_ms"] for arm in alike if not arm.is_plain), None)
        predictions[label] = Prediction(label, choice, row, inputs.perplexities.get(label), base, tpot)
    return predictions


def _row_named(choice: Choice, wanted: str | None, arm: Arm) -> Row | None:
    rows = {row.name: row for row in choice.rows}
    name = find_label(wanted or arm.label, rows)
    if wanted:
        return rows[name] if name else None
    # A server names its model after the folder or the file, and so does the row of a checkpoint or a GGUF file.
    model, export = PurePath(arm.model).name, choice.export
    # "int8" on the export of "int8+bf16" means that export. "fp8" means an earlier one into the same folder.
    if export and model == PurePath(export.folder).name and name in (None, *re.split("[ +]", export.row)):
        return rows.get(export.row)
    if name:
        return rows[name]
    alike = [row for row in choice.rows if row.source in ("checkpoint", "gguf") and row.name == model]
    if not alike and is_float_label(arm.label):
        alike = [row for row in choice.rows if row.source == "float"]
    elif not alike and (bits := re.search(r"w(4|8)a(4|8|16)", arm.label.lower())):
        alike = [row for row in choice.rows if _has_bits(row, bits[1], bits[2] != "16")]
        alike = [row for row in alike if _format_of(row) in arm.label.lower()] or alike
    return alike[0] if len(alike) == 1 else None


def _format_of(row: Row) -> str:
    return re.split(r"[ :]", row.name)[0]


def _has_bits(row: Row, weight_bits: str, has_quantized_x: bool) -> bool:
    is_alike = _format_of(row).endswith(weight_bits) and bool(row.activations) == has_quantized_x
    return row.source == "rounded" and is_alike
