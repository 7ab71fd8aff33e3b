"""What was asked to be compared, and the row that one way of running it gives, before any accuracy."""

from dataclasses import dataclass

from quantbench.models.choose.hardware import is_native
from quantbench.models.choose.model_files import StoredModel
from quantbench.models.choose.recipes import DENSE, Recipe, seconds_of, shares_of
from quantbench.models.choose.result import Capacity, Row, Source
from quantbench.operations.operation import Problem


@dataclass(frozen=True, eq=False)
class Entry:
    """A format, or a file that was quantized elsewhere."""

    name: str
    source: Source
    capacity: Capacity
    problems: list[Problem]  # one for each site; none where the suite cannot read them all
    stored: StoredModel | None = None


@dataclass(frozen=True)
class RowMaker:
    target: str | None
    shared_seconds: float  # what every row's step has besides its own layers

    def row(self, name: str, source: Source, capacity: Capacity, recipe: Recipe) -> Row:
        slots, seconds = recipe.values(), seconds_of(recipe)
        row = Row(name, source, capacity, shares=shares_of(recipe))
        row.activations = list(dict.fromkeys(slot.activations for slot in slots if slot.activations))
        if seconds:
            row.kernels = list(dict.fromkeys(slot.record.result.kernel for slot in slots if slot.record))
            row.step_seconds = seconds + self.shared_seconds
        if slots and self.target:
            quantized = [slot for slot in slots if source == "mixed" or slot.scheme.base != DENSE]
            # No instruction takes quantized weights with the float x that a checkpoint may declare.
            answers = {
                is_native(self.target, slot.scheme) and (source != "checkpoint" or bool(slot.activations))
                for slot in quantized
            }
            row.native = "partly" if len(answers) == 2 else "no" if False in answers else "yes"
        return row
