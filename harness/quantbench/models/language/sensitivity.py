"""Ranking layers by the damage that quantizing each does, and sparing the worst until a budget holds."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from quantbench.models.language.layers import Group, watching
from quantbench.models.language.metrics import Batch
from quantbench.models.language.study import Study
from quantbench.progress import announce, tracked

_STEPS = 31
HOPELESS = 3  # budgets; past this, the rest of the batches are not worth running

Build = Callable[[Collection[str]], nn.Module]  # the quantized model, with these layers spared


def rank_and_spare(
    study: Study, groups: Sequence[Group], quantized: Mapping[str, nn.Module], build: Build, budget: float
) -> tuple[dict[str, float], set[str]]:
    """Each layer's damage, and those to spare: by damage for each weight, since sparing costs in proportion to size."""
    damage, sizes = estimate_damage(study, quantized), study.linear_weights()
    ranked = sorted(groups, key=lambda group: -sum(damage[name] for name in group) / sum(sizes[name] for name in group))
    return damage, layers_to_spare(study, ranked, build, budget)


def estimate_damage(study: Study, quantized: Mapping[str, nn.Module]) -> dict[str, float]:
    """For each layer, the KL divergence (or squared relative error) if it alone were quantized.

    One forward and one backward pass serve all layers. Rounding errors are close to independent, so to second
    order the damage is the sum over a layer's outputs of (error * gradient) squared.
    """
    damage = dict.fromkeys(quantized, 0.0)
    anchor = torch.zeros((), requires_grad=True)  # puts outputs in a graph, which frozen weights would not
    generator = torch.Generator().manual_seed(0)

    def weigh(name: str, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            error = quantized[name](x.detach()).float() - y

        def add(gradient: Tensor) -> None:
            damage[name] += float((gradient * error).square().sum()) / len(study.selection)

        y = y + anchor
        if y.requires_grad:
            y.register_hook(add)
        return y

    with watching(study.model, quantized, weigh), torch.enable_grad():
        for batch in tracked(study.selection, "ranking layers"):
            probe = study.metric.probe(study.metric.run(study.model, batch), generator)
            if probe.requires_grad:
                probe.backward(inputs=[anchor])
    return damage


@torch.no_grad()
def layers_to_spare(study: Study, ranked: Sequence[Group], build: Build, budget: float) -> set[str]:
    """The fewest of the worst, found by measuring `build(spared)`.

    The last group is never spared: a model with nothing quantized would meet any budget, and prove nothing.
    """
    metric = study.metric

    def summarize(model: nn.Module, batch: Batch) -> Tensor:
        return metric.summary(metric.run(model, batch), batch)

    def worst(count: int) -> set[str]:
        return {name for group in ranked[:count] for name in group}

    @cache
    def fits(count: int) -> bool:
        model, found = build(worst(count)), []
        for batch in study.selection:
            found.append(summarize(model, batch))
            loss = metric.cautious_loss(torch.cat(expected[: len(found)]), torch.cat(found))
            if loss > HOPELESS * budget:
                break
        announce(f"sparing {len(worst(count))} of {sum(map(len, ranked))} layers: {metric.name} up to {loss:+.1%}")
        return loss <= budget

    expected = [summarize(study.model, batch) for batch in study.selection]
    # Finer steps would cost more passes, and their effect is smaller than the noise of the measurement.
    counts = sorted({(len(ranked) - 1) * step // _STEPS for step in range(_STEPS + 1)})
    return worst(0 if fits(0) else counts[bisect_left(counts[:-1], True, key=fits)])
