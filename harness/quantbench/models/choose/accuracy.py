"""What each row costs in perplexity and KL divergence, and whether that is within the budget."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from quantbench.errors import InputError, Unsupported
from quantbench.formats.activations import quantizer_named
from quantbench.models.choose.candidates import Candidate, RowMaker
from quantbench.models.choose.mixed_precision import MeasuredRecipe, find_mixes
from quantbench.models.choose.recipes import Recipe, seconds_of
from quantbench.models.choose.result import AccuracyCost, Capacity, Interval, Row
from quantbench.models.choose.simulation import ModelVariant
from quantbench.models.choose.variants import Variants
from quantbench.models.language.metrics import Mean
from quantbench.models.language.sensitivity import HOPELESS
from quantbench.models.perplexity.result import LARGEST_LOSS


class Evaluator:
    def __init__(self, variants: Variants, candidates: Sequence[Candidate], maker: RowMaker, budget: float) -> None:
        """The first candidate is the float model."""
        self.variants, self._candidates, self._maker, self._budget = variants, candidates, maker, budget
        self._passes, self._batches = variants.passes, variants.study.evaluation
        self.measured: list[MeasuredRecipe] = []  # the rows that were made from the float model

    def rows(self, notes: list[str]) -> list[Row]:
        # Files first: one that proves damaged should do so before the long part.
        candidates = sorted(self._candidates, key=lambda candidate: candidate.file is None)
        return [row for candidate in candidates for row in self._rows_of(candidate, notes)]

    def mixed_row(self, capacity_of: Callable[[int], Capacity]) -> Row | None:
        """After `rows`. The first mix that is within the budget on the held-out text, or else the last."""
        found, starting = None, [way for way in self.measured if way.row.starts]
        # Where the engine starts no quantized row, the blend is only for information, as they are.
        mixable = starting if len(starting) > 1 else self.measured
        for mix in find_mixes(self.variants, mixable, self._budget):
            fast = mix.fast
            more = sum(method.bytes_a_layer - fast.recipe[key].bytes_a_layer for key, method in mix.recipe.items())
            name = "+".join(part.row.name.split()[0] for part in (fast, mix.safe))
            capacity = capacity_of(fast.row.capacity.weights_bytes + round(more))
            found = MeasuredRecipe(self._maker.row(Candidate(name, "mixed", capacity, []), mix.recipe), mix.recipe)
            found.row.spared_layers = mix.spared
            if self._holds(found.row, self.variants.rounded(name, mix.recipe)):
                break
        self.measured += [found] if found else []
        return found.row if found else None

    def _rows_of(self, candidate: Candidate, notes: list[str]) -> list[Row]:
        """The first recipe. If that is over the budget, also the next that is within it and faster than float.

        So too if the engine does not start the fastest kernel's way of taking x.
        """
        first, *others = candidate.recipes
        row = self._maker.row(candidate, first)
        try:
            _require_quantizers(row)
            holds = self._holds(row, self._variant(candidate, row, first))
        except Unsupported as error:
            notes.append(f"{candidate.name} has no perplexity, and is not recommended: {error}.")
            return [row]
        measured = [MeasuredRecipe(row, first)]
        for recipe in () if holds and (row.starts or not row.step_seconds) else others:
            if (seconds_of(recipe) or 0) > (seconds_of(self._candidates[0].recipes[0]) or math.inf):
                break
            row = self._maker.row(candidate, recipe)
            row.name += f" ({' '.join(row.activations) or 'float x'})"
            variant = self._variant(candidate, row, recipe)
            if (row.starts or not holds) and not self._is_hopeless(variant) and self._holds(row, variant):
                measured.append(MeasuredRecipe(row, recipe))
                break
        if candidate.file is None:
            self.measured += measured
        return [way.row for way in measured]

    def _variant(self, candidate: Candidate, row: Row, recipe: Recipe) -> ModelVariant:
        if candidate.file:
            return self.variants.stored(row.name, candidate.file, recipe)
        return self.variants.rounded(row.name, recipe)

    def _holds(self, row: Row, variant: ModelVariant) -> bool:
        row.cost = _cost(*self._passes.against_float(variant, self._batches))
        row.within_budget = row.cost is not None and row.cost.rise.value <= self._budget
        return row.within_budget

    def _is_hopeless(self, variant: ModelVariant) -> bool:
        """By the KL divergence of the first batch alone, which is close to the log of the rise in perplexity."""
        _, _, divergence, _ = self._passes.against_float(variant, self._batches, only_first=True)
        return not float(divergence.mean()) <= math.log1p(HOPELESS * self._budget)


def _cost(before: Tensor, after: Tensor, divergence: Tensor, agrees: Tensor) -> AccuracyCost | None:
    """Each is [windows, tokens], as `Perplexity.by_token` gives them. None if the output is not finite."""
    change, kl = Mean.over_windows(after - before), Mean.over_windows(divergence)
    if not (max(change.high, float(after.mean())) < LARGEST_LOSS and math.isfinite(kl.high)):
        return None
    return AccuracyCost(
        float(after.mean().exp()),
        Interval(math.expm1(change.value), math.expm1(change.low), math.expm1(change.high)),
        Interval(max(kl.value, 0.0), max(kl.low, 0.0), max(kl.high, 0.0)),
        float(agrees.mean()),
    )


def _require_quantizers(row: Row) -> None:
    for name in row.activations:
        try:
            quantizer_named(name)
        except InputError:
            raise Unsupported(f"it declares x as {name}, which our reference cannot simulate") from None
