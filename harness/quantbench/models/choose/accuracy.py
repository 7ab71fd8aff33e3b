"""What a variant of the model costs in perplexity and KL divergence, with intervals."""

import math

import torch
from torch import Tensor, nn

from quantbench.models.choose.result import Cost, Estimate
from quantbench.models.language.metrics import Mean, Perplexity
from quantbench.models.language.study import Study
from quantbench.progress import tracked

_KEPT_LOGITS_BYTES = 2**30  # the float model's, which every row is set against. Any more are computed again
_LARGEST_LOG = 700  # past which exp() is no float
_HOPELESS = 3  # budgets


class Scorer:
    def __init__(self, study: Study) -> None:
        self._study, self._metric = study, Perplexity()
        self._kept: dict[int, Tensor] = {}
        self.tokens = sum(batch[:, 1:].numel() for batch in study.evaluation)

    def cost(self, network: nn.Module, name: str) -> Cost | None:
        """None if its output is not finite."""
        numbers = tracked(range(len(self._study.evaluation)), f"measuring {name}")
        before, after, divergence, agrees = torch.cat([self._by_token(network, number) for number in numbers], dim=1)
        change, kl = _estimate(after - before), _estimate(divergence)
        if not (max(change.high, float(after.mean())) < _LARGEST_LOG and math.isfinite(kl.high)):
            return None
        return Cost(
            float(after.mean().exp()),
            Estimate(*map(math.expm1, (change.value, change.low, change.high))),
            Estimate(*(max(each, 0.0) for each in (kl.value, kl.low, kl.high))),
            float(agrees.mean()),
        )

    def is_hopeless(self, network: nn.Module, budget: float) -> bool:
        """By the KL divergence of the first batch alone, which is close to the log of the rise in perplexity."""
        return not float(self._by_token(network, 0)[2].mean()) <= math.log1p(_HOPELESS * budget)

    @torch.no_grad()
    def _by_token(self, network: nn.Module, number: int) -> Tensor:
        batch, model = self._study.evaluation[number], self._study.model
        if (expected := self._kept.get(number)) is None:
            expected = self._metric.run(model, batch)
            if (len(self._kept) + 1) * expected.nbytes <= _KEPT_LOGITS_BYTES:
                self._kept[number] = expected
        found = expected if network is model else self._metric.run(network, batch)
        return self._metric.by_token(batch, expected, found).cpu()


def _estimate(figures: Tensor) -> Estimate:
    mean = Mean.over_windows(figures)
    return Estimate(mean.value, mean.value - mean.margin, mean.value + mean.margin)
