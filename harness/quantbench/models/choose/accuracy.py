"""What each row costs in perplexity and KL divergence, and whether that is within the budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError, Unsupported
from quantbench.formats.activations import quantizer_named
from quantbench.models.choose.candidates import Candidate, RowMaker
from quantbench.models.choose.kv_cache import KvRounding, Scales, stored_scales, with_cache
from quantbench.models.choose.mixed_precision import MeasuredRecipe, find_mixes
from quantbench.models.choose.prequantized import checkpoint_network, gguf_network, with_stored_layers
from quantbench.models.choose.recipes import Recipe, model_of, seconds_of
from quantbench.models.choose.result import AccuracyCost, Capacity, Interval, Row
from quantbench.models.choose.simulation import find_positions, rounded_layers
from quantbench.models.language.experts import with_separate_experts
from quantbench.models.language.layers import with_layers
from quantbench.models.language.metrics import Mean, Perplexity
from quantbench.models.language.sensitivity import HOPELESS
from quantbench.models.language.study import Study
from quantbench.progress import tracked

_KEPT_LOGITS_BYTES = 2**30  # the float model's, which every row is set against. Any more are computed again
_LARGEST_LOG = 700  # past which exp() is no float


class Evaluator:
    def __init__(
        self,
        study: Study,
        model: Model,
        candidates: Sequence[Candidate],
        maker: RowMaker,
        budget: float,
        cache: KvRounding | None,
    ) -> None:
        """The first candidate is the float model. With no `cache`, keys and values stay in float."""
        self._study, self._candidates, self._maker, self._budget, self._cache = study, candidates, maker, budget, cache
        self.tokens = sum(batch[:, 1:].numel() for batch in study.evaluation)
        self._float_recipe = candidates[0].recipes[0]
        self._float_logits: dict[int, Tensor] = {}  # by the batch's number
        self._network = with_separate_experts(study.model)
        self._positions = find_positions(self._network, model, self._float_recipe)
        self._mixable: list[MeasuredRecipe] = []

    def rows(self, notes: list[str]) -> list[Row]:
        # Files first: one that proves damaged should do so before the long part.
        candidates = sorted(self._candidates, key=lambda candidate: candidate.file is None)
        return [row for candidate in candidates for row in self._rows_of(candidate, notes)]

    def mixed_row(self, capacity_of: Callable[[int], Capacity]) -> Row | None:
        """After `rows`. The first mix that is within the budget on the held-out text, or else the last."""
        row, study = None, replace(self._study, model=self._network)
        for mix in find_mixes(study, self._served(self._network, {}), self._positions, self._mixable, self._budget):
            fast = mix.fast
            more = sum(method.bytes_a_layer - fast.recipe[key].bytes_a_layer for key, method in mix.recipe.items())
            name = "+".join(part.row.name.split()[0] for part in (fast, mix.safe))
            capacity = capacity_of(fast.row.capacity.weights_bytes + round(more))
            row = self._maker.row(Candidate(name, "mixed", capacity, []), mix.recipe)
            row.spared_layers = mix.spared
            if self._holds(row, mix.network):
                break
        return row

    def _rows_of(self, candidate: Candidate, notes: list[str]) -> list[Row]:
        """The first recipe. If that is over the budget, also the next that is within it and faster than float."""
        first, *others = candidate.recipes
        row = self._maker.row(candidate, first)
        try:
            _require_quantizers(row)
            holds = self._holds(row, self._build(candidate, first))
        except Unsupported as error:
            notes.append(f"{candidate.name} has no perplexity, and is not recommended: {error}.")
            return [row]
        measured = [MeasuredRecipe(row, first)]
        for recipe in () if holds else others:
            if (seconds_of(recipe) or 0) > (seconds_of(self._float_recipe) or math.inf):
                break
            row = self._maker.row(candidate, recipe)
            row.name += f" ({' '.join(row.activations) or 'float x'})"
            network = self._build(candidate, recipe)
            if not self._is_hopeless(network) and self._holds(row, network):
                measured.append(MeasuredRecipe(row, recipe))
                break
        if candidate.file is None:
            self._mixable += measured
        return [way.row for way in measured]

    def _build(self, candidate: Candidate, recipe: Recipe) -> nn.Module:
        network, scales = self._study.model, {}
        if candidate.source == "rounded":
            network = with_layers(self._network, rounded_layers(self._network, self._positions, recipe))
        elif candidate.source == "checkpoint":
            network, checkpoint = checkpoint_network(network, self._positions, recipe), model_of(recipe).checkpoint
            scales = stored_scales(checkpoint) if self._cache and checkpoint else {}
        elif candidate.file:
            network = gguf_network(network, candidate.file)
            if any(method.activations for method in recipe.values()):
                network = with_stored_layers(network, self._positions, recipe)
        return self._served(network, scales)

    def _served(self, network: nn.Module, scales: Scales) -> nn.Module:
        return with_cache(network, replace(self._cache, scales=scales)) if self._cache else network

    def _holds(self, row: Row, network: nn.Module) -> bool:
        numbers = tracked(range(len(self._study.evaluation)), f"measuring {row.name}")
        row.cost = _cost(*torch.cat([self._by_token(network, number) for number in numbers], dim=1))
        row.within_budget = row.cost is not None and row.cost.rise.value <= self._budget
        return row.within_budget

    def _is_hopeless(self, network: nn.Module) -> bool:
        """By the KL divergence of the first batch alone, which is close to the log of the rise in perplexity."""
        _, _, divergence, _ = self._by_token(network, 0)
        return not float(divergence.mean()) <= math.log1p(HOPELESS * self._budget)

    @torch.no_grad()
    def _by_token(self, network: nn.Module, number: int) -> Tensor:
        batch, model, metric = self._study.evaluation[number], self._study.model, Perplexity()
        if (expected := self._float_logits.get(number)) is None:
            expected = metric.run(model, batch)
            if (len(self._float_logits) + 1) * expected.nbytes <= _KEPT_LOGITS_BYTES:
                self._float_logits[number] = expected
        found = expected if network is model else metric.run(network, batch)
        return metric.by_token(batch, expected, found).cpu()


def _cost(before: Tensor, after: Tensor, divergence: Tensor, agrees: Tensor) -> AccuracyCost | None:
    """Each is [windows, tokens], as `Perplexity.by_token` gives them. None if the output is not finite."""
    change, kl = Mean.over_windows(after - before), Mean.over_windows(divergence)
    if not (max(change.high, float(after.mean())) < _LARGEST_LOG and math.isfinite(kl.high)):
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
