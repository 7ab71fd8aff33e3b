"""The mixed row: most layers in a fast format that is over the budget, and the sensitive ones in a safe one."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from torch import nn

from quantbench.models.choose.recipes import LinearMethod, Recipe, SiteInLayer
from quantbench.models.choose.result import Row
from quantbench.models.choose.simulation import LayerPosition, rounded_layers
from quantbench.models.language.layers import with_layers
from quantbench.models.language.sensitivity import estimate_damage, layers_to_spare
from quantbench.models.language.study import Study
from quantbench.progress import announce

_RANKING_BATCHES = 2  # the order of the layers settles long before the size of their damage does
_SHARES_OF_BUDGET = (1, 0.6, 0.3)

Price = Callable[[LinearMethod], float]


@dataclass(frozen=True, eq=False)
class MeasuredRecipe:
    row: Row
    recipe: Recipe

    def total(self, price: Price) -> float:
        return sum(map(price, self.recipe.values()))


@dataclass(frozen=True)
class Mix:
    fast: MeasuredRecipe
    safe: MeasuredRecipe
    recipe: Recipe
    spared: list[str]  # the layers in the safe format
    network: nn.Module


class _Forecast(NamedTuple):
    price: float  # of two recipes' mix
    ranked: list[SiteInLayer]  # the order in which to spare layers: by the damage saved for each unit of price


def find_mixes(
    study: Study, served: nn.Module, positions: dict[str, LayerPosition], rows: Sequence[MeasuredRecipe], budget: float
) -> Iterator[Mix]:
    """The fastest, or with no times the smallest, and then more careful ones, should the held-out text refuse it.

    Measuring a mix takes several passes. So each layer's estimated damage chooses the two formats, and only that
    pair is searched by measuring. `served` is the study's model with the KV cache that every row has.
    """
    measured = [way for way in rows if way.row.cost]
    timed = [way for way in measured if way.row.step_seconds]
    price: Price = (lambda method: method.seconds_a_layer) if timed else (lambda method: method.bytes_a_layer)
    front = _undominated(timed or measured, price)
    safe = [way for way in front if way.row.within_budget]
    to_beat = min((way.total(price) for way in safe), default=0)
    if not (fast := [way for way in front if not way.row.within_budget and way.total(price) < to_beat]):
        return

    groups: dict[SiteInLayer, list[str]] = defaultdict(list)  # an engine merges these, so they share a format
    for name, position in positions.items():
        groups[position.key_in(rows[0].recipe)].append(name)
    brief = replace(study, selection=study.selection[:_RANKING_BATCHES])
    damage = {way: _damage(brief, positions, way, groups) for way in (*fast, *safe)}
    forecasts = {pair: _forecast(*pair, damage, price, math.log1p(budget)) for pair in product(fast, safe)}
    first, second = min(forecasts, key=lambda pair: forecasts[pair].price)
    ranked = [tuple(groups[key]) for key in forecasts[first, second].ranked]

    announce(f"blending {first.row.name} with {second.row.name}")
    fast_layers, safe_layers = (rounded_layers(study.model, positions, way.recipe) for way in (first, second))

    def build(spared: Collection[str]) -> nn.Module:
        layers = {name: (safe_layers if name in spared else fast_layers).get(name) for name in positions}
        return with_layers(served, {name: layer for name, layer in layers.items() if layer})

    tried: set[str] = set()
    for share in _SHARES_OF_BUDGET:
        spared = layers_to_spare(study, ranked, build, share * budget)
        # With none spared it is the fast format itself, which is known to be over the budget.
        if spared > tried:
            tried = spared
            recipe = {key: (second if groups[key][0] in spared else first).recipe[key] for key in first.recipe}
            yield Mix(first, second, recipe, [name for name in positions if name in spared], build(spared))


def _undominated(rows: Sequence[MeasuredRecipe], price: Price) -> list[MeasuredRecipe]:
    """Each is more accurate than all that are cheaper, or the cheapest that is within the budget."""
    front: list[MeasuredRecipe] = []
    least = math.inf
    for way in sorted(rows, key=lambda way: way.total(price)):
        assert way.row.cost
        is_first_within = way.row.within_budget and not any(other.row.within_budget for other in front)
        if way.row.cost.kl.value < least or is_first_within:
            front.append(way)
            least = min(least, way.row.cost.kl.value)
    return front


def _damage(
    study: Study, positions: dict[str, LayerPosition], way: MeasuredRecipe, groups: Mapping[SiteInLayer, list[str]]
) -> dict[SiteInLayer, float]:
    layers = rounded_layers(study.model, positions, way.recipe)
    by_layer = estimate_damage(study, layers) if layers else {}
    return {key: sum(by_layer.get(name, 0) for name in names) for key, names in groups.items()}


def _forecast(
    fast: MeasuredRecipe,
    safe: MeasuredRecipe,
    damage: Mapping[MeasuredRecipe, dict[SiteInLayer, float]],
    price: Price,
    allowed: float,
) -> _Forecast:
    saved = {key: damage[fast][key] - damage[safe][key] for key in fast.recipe}
    extra = {key: price(safe.recipe[key]) - price(method) for key, method in fast.recipe.items()}
    ranked = sorted(saved, key=lambda key: -saved[key] / extra[key] if extra[key] > 0 else -math.inf)
    total, left = fast.total(price), sum(damage[fast].values())
    for key in ranked:
        if left <= allowed:
            break
        total, left = total + extra[key], left - saved[key]
    return _Forecast(total, ranked)
