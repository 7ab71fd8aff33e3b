"""The mixed row: most layers in a fast format that is over the budget, and the sensitive ones in a safe one."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from quantbench.models.choose.recipes import LinearMethod, Recipe, SiteInLayer
from quantbench.models.choose.result import Row
from quantbench.models.choose.variants import Variants
from quantbench.models.language.metrics import Perplexity
from quantbench.models.language.sensitivity import HOPELESS
from quantbench.progress import announce

_RANKING_BATCHES = 2  # the order of the layers settles long before the size of their damage does
_SHARES_OF_BUDGET = (1, 0.6, 0.3)
_STEPS = 31  # finer ones would cost more passes, and their effect is smaller than the noise of the measurement

Unit = tuple[SiteInLayer, ...]  # what an engine needs in one format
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


class _Forecast(NamedTuple):
    price: float  # of two recipes' mix
    ranked: list[Unit]  # the order in which to spare layers: by the damage saved for each unit of price


def find_mixes(variants: Variants, rows: Sequence[MeasuredRecipe], budget: float) -> Iterator[Mix]:
    """The fastest, or with no times the smallest, and then more careful ones, should the held-out text refuse it.

    Measuring a mix takes several passes. So each layer's estimated damage chooses the two formats, and only that
    pair is searched by measuring.
    """
    measured = [way for way in rows if way.row.cost]
    timed = [way for way in measured if way.row.step_seconds]
    price: Price = (lambda method: method.seconds_a_layer) if timed else (lambda method: method.bytes_a_layer)
    front = _undominated(timed or measured, price)
    safe = [way for way in front if way.row.within_budget]
    to_beat = min((way.total(price) for way in safe), default=0)
    if not (fast := [way for way in front if not way.row.within_budget and way.total(price) < to_beat]):
        return

    keys = {name: position.key_in(rows[0].recipe) for name, position in variants.network.positions.items()}
    damage = _damage(variants, [*fast, *safe], keys)
    forecasts = {pair: _forecast(*pair, damage, price, math.log1p(budget)) for pair in product(fast, safe)}
    first, second = min(forecasts, key=lambda pair: forecasts[pair].price)
    ranked = forecasts[first, second].ranked
    announce(f"blending {first.row.name} with {second.row.name}")

    def sparing(count: int) -> Mix:
        spared = {key for unit in ranked[:count] for key in unit}
        recipe = {key: (second if key in spared else first).recipe[key] for key in first.recipe}
        return Mix(first, second, recipe, [name for name, key in keys.items() if key in spared])

    batches, tried = variants.study.selection, 0
    expected = variants.passes.losses(variants.network.float_variant, batches)
    ends = torch.tensor([len(batch) for batch in batches]).cumsum(0).tolist()

    @cache
    def rises(count: int) -> list[float]:
        """Cautious ones, on the first batch, on the first two, and so on."""
        mix = sparing(count)
        name = f"{len(mix.spared)} of {len(keys)} layers spared"
        found = variants.passes.losses(variants.rounded(name, mix.recipe), batches)
        by_length = [Perplexity().cautious_loss(expected[:end], found[:end]) for end in ends]
        announce(f"with {name}, perplexity rises by up to {by_length[-1]:+.1%}")
        return by_length

    # The last unit is never spared: a model with nothing in the fast format would meet any budget, and prove nothing.
    counts = sorted({(len(ranked) - 1) * step // _STEPS for step in range(_STEPS + 1)})
    for allowed in (share * budget for share in _SHARES_OF_BUDGET):

        def fits(count: int, allowed: float = allowed) -> bool:
            return rises(count)[-1] <= allowed and max(rises(count)) <= HOPELESS * allowed

        # With none spared it is the fast format itself, which is known to be over the budget.
        if (count := 0 if fits(0) else counts[bisect_left(counts[:-1], True, key=fits)]) > tried:
            yield sparing(tried := count)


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
    variants: Variants, ways: Sequence[MeasuredRecipe], keys: Mapping[str, SiteInLayer]
) -> dict[MeasuredRecipe, dict[SiteInLayer, float]]:
    damage: dict[MeasuredRecipe, dict[SiteInLayer, float]] = {way: defaultdict(float) for way in ways}
    built = {way: replace(variants.rounded(way.row.name, way.recipe), cache=None) for way in ways}
    quantized = {way: variant for way, variant in built.items() if variant.linear}
    by_layer = variants.passes.damage(list(quantized.values()), variants.study.selection[:_RANKING_BATCHES])
    for way, own in zip(quantized, by_layer, strict=True):
        for name, key in keys.items():
            damage[way][key] += own[name]
    return damage


def _units(recipe: Recipe) -> list[Unit]:
    """A site is what an engine merges, such as q, k and v. The two sites of routed experts share one kernel."""
    units: dict[object, list[SiteInLayer]] = defaultdict(list)
    for key, method in recipe.items():
        units[key[1] if method.site.shape.routing else key].append(key)
    return list(map(tuple, units.values()))


def _forecast(
    fast: MeasuredRecipe,
    safe: MeasuredRecipe,
    damage: Mapping[MeasuredRecipe, dict[SiteInLayer, float]],
    price: Price,
    allowed: float,
) -> _Forecast:
    saved = {unit: sum(damage[fast][key] - damage[safe][key] for key in unit) for unit in _units(fast.recipe)}
    extra = {unit: sum(price(safe.recipe[key]) - price(fast.recipe[key]) for key in unit) for unit in saved}
    ranked = sorted(saved, key=lambda unit: -saved[unit] / extra[unit] if extra[unit] > 0 else -math.inf)
    total, left = fast.total(price), sum(damage[fast].values())
    for unit in ranked:
        if left <= allowed:
            break
        total, left = total + extra[unit], left - saved[unit]
    return _Forecast(total, ranked)
