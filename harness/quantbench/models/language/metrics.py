"""How a quantized model's outputs are judged against the float model's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from scipy import stats
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantbench.errors import InputError

Batch = Any
_ROWS = 16  # of logits at a time, which keeps the steps in cache
_LEAST_BLOCKS = 8
_NOT_FINITE = "the float model's output holds NaN or infinity: check its weights and inputs"


@dataclass(frozen=True)
class Accuracy:
    of_float: dict[str, float]
    of_quantized: dict[str, float]
    samples: int
    loss: float  # what the budget limits, as a fraction
    loss_error: float | None = None  # its standard error


@dataclass(frozen=True)
class Mean:
    """Of a figure that each token has."""

    value: float
    standard_error: float
    low: float  # these two bound Student's 95% interval
    high: float

    @classmethod
    def over_windows(cls, figures: Tensor) -> "Mean":
        """[windows, tokens]. Tokens of one window go wrong together, so the windows are what is independent."""
        count = min(max(len(figures), _LEAST_BLOCKS), figures.numel())  # a few windows are cut into more blocks
        means = torch.stack([block.mean() for block in figures.flatten().tensor_split(count)])
        error = float(means.std()) / math.sqrt(count)
        value, margin = float(figures.mean()), float(stats.t.ppf(0.975, count - 1)) * error
        return cls(value, error, value - margin, value + margin)


class Metric(Protocol):
    name: str

    def run(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def probe(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """A random scalar. The square of its change, averaged, is the damage that a change of the output does."""

    def summary(self, output: Tensor, batch: Batch) -> Tensor:
        """What `cautious_loss` needs of an output. Those of several batches are joined along the first axis."""

    def cautious_loss(self, expected: Tensor, found: Tensor) -> float:
        """A loss that other inputs of the same kind are unlikely to exceed."""

    def accuracy(self, outputs: Iterable[tuple[Batch, Tensor, Tensor]]) -> Accuracy:
        """From each batch with the float model's output and the quantized model's."""


class Perplexity:
    """A batch is token ids [B, T]. An output is logits [B * (T - 1), V], each row predicting the next token."""

    name = "perplexity"

    def run(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(input_ids=batch[:, :-1], use_cache=False).logits.flatten(0, 1).float()

    def probe(self, output: Tensor, generator: torch.Generator) -> Tensor:
        # With labels drawn from the model itself, squared gradients are the curvature of the KL divergence.
        drawn = torch.rand(len(output), 1, generator=generator).to(output.device)
        labels = torch.searchsorted(output.detach().softmax(1).cumsum(1), drawn).clamp(max=output.shape[1] - 1)
        return nn.functional.cross_entropy(output, labels[:, 0], reduction="sum") / math.sqrt(2 * len(output))

    def summary(self, output: Tensor, batch: Tensor) -> Tensor:
        losses = nn.functional.cross_entropy(output, batch[:, 1:].flatten(), reduction="none")
        return losses.double().view(len(batch), -1)

    def cautious_loss(self, expected: Tensor, found: Tensor) -> float:
        change = Mean.over_windows(found - expected)
        return _or_infinity(torch.tensor(change.high, dtype=torch.float64).expm1())

    def by_token(self, batch: Tensor, expected: Tensor, found: Tensor) -> Tensor:
        """float64 [4, B, T - 1]: the float model's loss, the other's, their KL divergence, and 1 where they agree"""
        pieces, all_labels = [], batch[:, 1:].flatten()
        for labels, wanted, got in zip(all_labels.split(_ROWS), expected.split(_ROWS), found.split(_ROWS), strict=True):
            p, q = wanted.log_softmax(1), got.log_softmax(1)
            losses = [nn.functional.nll_loss(logprobs, labels, reduction="none").double() for logprobs in (p, q)]
            divergence = torch.where(p.isinf(), 0, p.exp() * (p - q)).sum(1)
            pieces.append(torch.stack([*losses, divergence, wanted.argmax(1) == got.argmax(1)]))
        if not (figures := torch.cat(pieces, dim=1))[0].isfinite().all():
            raise InputError(_NOT_FINITE)
        return figures.view(4, len(batch), -1)

    def accuracy(self, outputs: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Accuracy:
        before, after, divergence, agrees = torch.cat([self.by_token(*output) for output in outputs], dim=1)
        ratio = (after - before).mean().exp()
        return Accuracy(
            {"perplexity": float(before.mean().exp()), "kl": 0.0, "top1_agreement": 1.0},
            {
                "perplexity": _or_infinity(after.mean().exp()),
                "kl": _or_infinity(divergence.mean().clamp(min=0)),
                "top1_agreement": float(agrees.mean()),
            },
            before.numel(),
            _or_infinity(ratio - 1),
            _or_infinity(ratio * Mean.over_windows(after - before).standard_error),
        )


class RelativeError:
    """A batch is a tensor, a sequence of arguments or a mapping of them. An output is all its floats, flat."""

    name = "relative error"

    def __init__(self) -> None:
        self._sizes: dict[int, list[int]] = {}  # of the tensors that make up each batch's output

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        floats = float_leaves(call_on_copy(model, batch)())
        if not floats:
            raise InputError("the model returns no float tensor to compare: wrap it so that it returns its scores")
        self._sizes[id(batch)] = [leaf.numel() for leaf in floats]
        return torch.cat([leaf.flatten().float() for leaf in floats])

    def probe(self, output: Tensor, generator: torch.Generator) -> Tensor:
        direction = torch.randn(len(output), generator=generator).to(output.device)
        return output @ direction / output.detach().norm().clamp(min=torch.finfo(torch.float32).tiny)

    def summary(self, output: Tensor, batch: Batch) -> Tensor:
        """[values, 2]: each with the number of the tensor that it came from"""
        owners = torch.repeat_interleave(torch.tensor(self._sizes[id(batch)], device=output.device))
        return torch.stack([output.double(), owners.double()], dim=1)

    def cautious_loss(self, expected: Tensor, found: Tensor) -> float:
        return 1.1 * _worst_error(expected, found)

    def accuracy(self, outputs: Iterable[tuple[Batch, Tensor, Tensor]]) -> Accuracy:
        pairs = [(self.summary(wanted, batch), self.summary(found, batch)) for batch, wanted, found in outputs]
        expected, found = (torch.cat(side) for side in zip(*pairs, strict=True))
        if not expected.isfinite().all():
            raise InputError(_NOT_FINITE)
        if not expected[:, 0].any():
            raise InputError("the float model's output is all zero, so nothing can be compared: give other inputs")
        loss = _worst_error(expected, found)
        return Accuracy({"relative_error": 0.0}, {"relative_error": loss}, len(pairs), loss)


def call_on_copy(model: nn.Module, batch: Batch) -> Callable[[], Any]:
    batch = tree_map_only(Tensor, Tensor.clone, batch)  # a model may write to its input
    if isinstance(batch, Mapping):
        return partial(model, **batch)
    return partial(model, *(batch if isinstance(batch, Sequence) else [batch]))


def float_leaves(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _worst_error(expected: Tensor, found: Tensor) -> float:
    """Of each returned tensor apart, or a large one would hide the ruin of a small one."""
    values, owners = expected[:, 0], expected[:, 1].long()
    errors, sizes = (torch.bincount(owners, part.square()) for part in (found[:, 0] - values, values))
    return _or_infinity(torch.where(errors == 0, 0, errors / sizes).max().sqrt())


def _or_infinity(value: Tensor) -> float:
    """NaN would compare as within any budget that is tested with `>`."""
    return math.inf if value.isnan() else float(value)
