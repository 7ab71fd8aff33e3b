"""The mixed row: most layers in a fast format that is over the budget, and the sensitive ones in a safe one."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from torch import nn

from quantbench.models.choose.recipes import Recipe, Slot
from quantbench.models.choose.result import Row
from quantbench.models.choose.simulation import Place, rounded_layers, slot_at
from quantbench.models.language.layers import with_layers
from quantbench.models.language.sensitivity import estimate_damage, layers_to_spare
from quantbench.models.language.study import Study
from quantbench.progress import announce

_RANKING_BATCHES = 2  # the order of the layers settles long before the size of their damage does
_SHARES_OF_BUDGET = (1, 0.6, 0.3)

Key = tuple[str, int]  # of a recipe
Price = Callable[[Slot], float]


@dataclass(frozen=True, eq=False)
class Ingredient:
    row: Row
    recipe: Recipe


@dataclass(frozen=True)
class Blend:
    fast: Ingredient
    safe: Ingredient
    recipe: Recipe
    spared: list[str]  # the layers in the safe format
    network: nn.Module


def find_blends(
    study: Study, served: nn.Module, places: dict[str, Place], rows: Sequence[Ingredient], budget: float
) -> Iterator[Blend]:
    """The fastest, or with no times the smallest, and then more careful ones, should the held-out text refuse it.

    Measuring a blend takes several passes. So each layer's estimated damage chooses the two formats, and only that
    pair is searched by measuring. `served` is the study's model with the KV cache that every row has.
    """
    measured = [each for each in rows if each.row.cost]
    timed = [each for each in measured if each.row.step_seconds]
    price: Price = (lambda slot: slot.seconds_a_layer) if timed else (lambda slot: slot.bytes_a_layer)
    front = _undominated(timed or measured, price)
    safe = [each for each in front if each.row.within_budget]
    to_beat = min((_total(each.recipe, price) for each in safe), default=0)
    if not (fast := [each for each in front if not each.row.within_budget and _total(each.recipe, price) < to_beat]):
        return

    groups: dict[Key, list[str]] = defaultdict(list)  # an engine merges these, so they share a format
    for name, place in places.items():
        groups[slot_at(place, rows[0].recipe).site.key, place.layer].append(name)
    brief = replace(study, selection=study.selection[:_RANKING_BATCHES])
    damage = {each: _damage(brief, places, each, groups) for each in (*fast, *safe)}
    forecasts = {pair: _forecast(*pair, damage, price, math.log1p(budget)) for pair in product(fast, safe)}
    (first, second), (_, ranked) = min(forecasts.items(), key=lambda each: each[1][0])

    announce(f"blending {first.row.name} with {second.row.name}")
    fast_layers, safe_layers = (rounded_layers(study.model, places, each.recipe) for each in (first, second))

    def build(spared: Collection[str]) -> nn.Module:
        layers = {name: (safe_layers if name in spared else fast_layers).get(name) for name in places}
        return with_layers(served, {name: layer for name, layer in layers.items() if layer})

    tried: set[str] = set()
    for share in _SHARES_OF_BUDGET:
        spared = layers_to_spare(study, [tuple(groups[key]) for key in ranked], build, share * budget)
        # With none spared it is the fast format itself, which is known to be over the budget.
        if spared > tried:
            tried = spared
            recipe = {key: (second if groups[key][0] in spared else first).recipe[key] for key in first.recipe}
            yield Blend(first, second, recipe, [name for name in places if name in spared], build(spared))


def _total(recipe: Recipe, price: Price) -> float:
    return sum(map(price, recipe.values()))


def _undominated(rows: Sequence[Ingredient], price: Price) -> list[Ingredient]:
    """Each is more accurate than all that are cheaper, or the cheapest that is within the budget."""
    front: list[Ingredient] = []
    least = math.inf
    for each in sorted(rows, key=lambda each: _total(each.recipe, price)):
        assert each.row.cost
        is_first_within = each.row.within_budget and not any(other.row.within_budget for other in front)
        if each.row.cost.kl.value < least or is_first_within:
            front.append(each)
            least = min(least, each.row.cost.kl.value)
    return front


def _damage(
    study: Study, places: dict[str, Place], ingredient: Ingredient, groups: Mapping[Key, list[str]]
) -> dict[Key, float]:
    layers = rounded_layers(study.model, places, ingredient.recipe)
    by_layer = estimate_damage(study, layers) if layers else {}
    return {key: sum(by_layer.get(name, 0) for name in names) for key, names in groups.items()}


def _forecast(
    fast: Ingredient, safe: Ingredient, damage: Mapping[Ingredient, dict[Key, float]], price: Price, allowed: float
) -> tuple[float, list[Key]]:
    """The price of their blend, and the order in which to spare layers: by the damage saved for each unit of price."""
    saved = {key: damage[fast][key] - damage[safe][key] for key in fast.recipe}
    extra = {key: price(safe.recipe[key]) - price(slot) for key, slot in fast.recipe.items()}
    ranked = sorted(saved, key=lambda key: -saved[key] / extra[key] if extra[key] > 0 else -math.inf)
    total, left = _total(fast.recipe, price), sum(damage[fast].values())
    for key in ranked:
        if left <= allowed:
            break
        total, left = total + extra[key], left - saved[key]
    return total, ranked
