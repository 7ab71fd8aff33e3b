"""Holding each row to the budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import nn

from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.checkpoints.model import Model
from quantbench.errors import InputError, Unsupported
from quantbench.formats.activations import quantizer_named
from quantbench.models.choose.accuracy import Scorer
from quantbench.models.choose.candidates import Entry, RowMaker
from quantbench.models.choose.kv_cache import KvRounding, stored_scales, with_cache
from quantbench.models.choose.mixed_precision import Ingredient, find_blends
from quantbench.models.choose.prequantized import checkpoint_network, gguf_network, with_stored_layers
from quantbench.models.choose.recipes import Recipe, model_of, seconds_of
from quantbench.models.choose.result import Capacity, Row
from quantbench.models.choose.simulation import find_places, rounded_layers
from quantbench.models.language.experts import with_separate_experts
from quantbench.models.language.layers import with_layers
from quantbench.models.language.study import Study


class Judging:
    def __init__(
        self,
        study: Study,
        model: Model,
        ways: Mapping[Entry, list[Recipe]],
        maker: RowMaker,
        budget: float,
        cache: KvRounding | None,
    ) -> None:
        """With no `cache`, keys and values stay in float."""
        self._cache = cache
        self.notes: list[str] = []
        self._study, self._ways, self._maker, self._budget = study, ways, maker, budget
        self.scorer = Scorer(study)
        self._float = next(own[0] for entry, own in ways.items() if entry.source == "float")
        self._network = with_separate_experts(study.model)
        self._places = find_places(self._network, model, self._float)
        self._ingredients: list[Ingredient] = []

    def rows(self) -> list[Row]:
        # Files first: one that proves damaged should do so before the long part.
        entries = sorted(self._ways, key=lambda entry: entry.stored is None)
        return [row for entry in entries for row in self._rows_of(entry)]

    def mixed_row(self, capacity_of: Callable[[int], Capacity]) -> Row | None:
        """After `rows`. The first blend that is within the budget on the held-out text, or else the last."""
        row, study = None, replace(self._study, model=self._network)
        for blend in find_blends(study, self._served(self._network), self._places, self._ingredients, self._budget):
            fast = blend.fast
            more = sum(slot.bytes_a_layer - fast.recipe[key].bytes_a_layer for key, slot in blend.recipe.items())
            name = "+".join(each.row.name.split()[0] for each in (fast, blend.safe))
            capacity = capacity_of(fast.row.capacity.weights_bytes + round(more))
            row = self._maker.row(name, "mixed", capacity, blend.recipe)
            row.spared_layers = blend.spared
            if self._holds(row, blend.network):
                break
        return row

    def _rows_of(self, entry: Entry) -> list[Row]:
        """The first way. If that is over the budget, also the next that is within it and faster than float."""
        first, *others = self._ways[entry]
        rows = [(self._maker.row(entry.name, entry.source, entry.capacity, first), first)]
        try:
            _require_quantizers(rows[0][0])
            holds = self._holds(rows[0][0], self._build(entry, first))
        except Unsupported as error:
            self.notes.append(f"{entry.name} has no perplexity, and is not recommended: {error}.")
            return [rows[0][0]]
        if not holds:
            for recipe in others:
                if (seconds_of(recipe) or 0) > (seconds_of(self._float) or math.inf):
                    break
                row = self._maker.row(entry.name, entry.source, entry.capacity, recipe)
                row.name += f" ({' '.join(row.activations) or 'float x'})"
                network = self._build(entry, recipe)
                if not self.scorer.is_hopeless(network, self._budget) and self._holds(row, network):
                    rows.append((row, recipe))
                    break
        if entry.stored is None:
            self._ingredients += [Ingredient(*each) for each in rows]
        return [row for row, _ in rows]

    def _build(self, entry: Entry, recipe: Recipe) -> nn.Module:
        is_checkpoint = entry.stored and not entry.stored.is_gguf
        checkpoint = model_of(recipe).checkpoint if is_checkpoint else None
        return self._served(self._with_weights(entry, recipe), checkpoint)

    def _served(self, network: nn.Module, checkpoint: Checkpoint | None = None) -> nn.Module:
        if self._cache is None:
            return network
        return with_cache(network, replace(self._cache, scales=stored_scales(checkpoint) if checkpoint else {}))

    def _with_weights(self, entry: Entry, recipe: Recipe) -> nn.Module:
        if entry.source == "float":
            return self._study.model
        if entry.stored is None:
            return with_layers(self._network, rounded_layers(self._network, self._places, recipe))
        if not entry.stored.is_gguf:
            return checkpoint_network(self._study.model, self._places, recipe)
        decoded = gguf_network(self._study.model, entry.stored.source)
        quantizes_x = any(slot.activations for slot in recipe.values())
        return with_stored_layers(decoded, self._places, recipe) if quantizes_x else decoded

    def _holds(self, row: Row, network: nn.Module) -> bool:
        row.cost = self.scorer.cost(network, row.name)
        row.within_budget = row.cost is not None and row.cost.rise.value <= self._budget
        return row.within_budget


def _require_quantizers(row: Row) -> None:
    for name in row.activations:
        try:
            quantizer_named(name)
        except InputError:
            raise Unsupported(f"it declares x as {name}, which our reference cannot simulate") from None
