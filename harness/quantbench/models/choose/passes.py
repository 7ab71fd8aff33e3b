"""All that is measured by running the model over text. Each pass is saved as soon as it ends."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantbench.models.choose.kv_cache import KvObserver, KvRounding
from quantbench.models.choose.layerwise import LayerwiseModel
from quantbench.models.choose.saved_work import SavedWork, Tensors, tensor_digest
from quantbench.models.choose.simulation import ModelVariant
from quantbench.models.language.metrics import Perplexity

PASS_TOKENS = 4096  # that go through a layer together. More would save reading, and take more memory

Batches = Sequence[Tensor]  # each is ids [B, T]


class Passes:
    def __init__(self, network: LayerwiseModel, saved: SavedWork) -> None:
        self._network, self._saved, self._float = network, saved, network.float_variant

    @torch.no_grad()
    def against_float(self, variant: ModelVariant, batches: Batches, only_first: bool = False) -> Tensor:
        """float64 [4, windows, T - 1], as `Perplexity.by_token` gives them. `only_first` takes one batch."""

        def compare(whole: Batches, doing: str) -> Tensors:
            own = whole[:1] if only_first else whole
            windows = torch.cat(list(own)).to(self._network.device)
            found = None if variant is self._float else self._hidden(variant, own, doing)
            expected = self._float_hidden(whole)[: windows[:, 1:].numel()]
            head = own_head = self._network.head(self._float)
            if variant.source != self._float.source:
                own_head = self._network.head(variant)
            figures = []
            for rows, ids in head.pieces(windows):
                logits = head(expected[rows])
                figures.append(Perplexity().by_token(ids, logits, logits if found is None else own_head(found[rows])))
            return {"figures": torch.cat(figures, dim=2).view(4, len(windows), -1)}

        results = self._each_pass(("compared", only_first), [variant], batches, f"measuring {variant.name}", compare)
        return next(results)["figures"] if only_first else torch.cat([own["figures"] for own in results], dim=1)

    @torch.no_grad()
    def losses(self, variant: ModelVariant, batches: Batches) -> Tensor:
        """float64 [windows, T - 1]"""

        def score(own: Batches, doing: str) -> Tensors:
            windows, hidden = torch.cat(list(own)).to(self._network.device), self._hidden(variant, own, doing)
            head = self._network.head(variant)
            losses = [Perplexity().summary(head(hidden[rows]), ids) for rows, ids in head.pieces(windows)]
            return {"losses": torch.cat(losses, dim=1).view(len(windows), -1)}

        results = self._each_pass("losses", [variant], batches, f"trying {variant.name}", score)
        return torch.cat([result["losses"] for result in results])

    @torch.no_grad()
    def largest_values(self, batches: Batches, cache: KvRounding | None) -> dict[str, float]:
        """In the float model: of each linear layer's x, by its name, and with a cache of "k.3", "v.3" and so on."""

        def observe(own: Batches, doing: str) -> Tensors:
            largest: Tensors = {}
            observer = KvObserver(cache.format, cache.model_type) if cache else None

            def note(name: str, x: Tensor, *_: object) -> None:
                largest[name] = x.abs().max()

            self._network.hidden_states(replace(self._float, cache=observer), torch.cat(list(own)), doing, note)
            cached = observer.largest.items() if observer else ()
            return largest | {f"{side}.{layer}": torch.tensor(value) for (layer, side), value in cached}

        found: dict[str, float] = defaultdict(float)
        for result in self._each_pass("largest", [replace(self._float, cache=cache)], batches, "calibrating", observe):
            found |= {name: max(found[name], float(value)) for name, value in result.items()}
        return dict(found)

    def damage(self, variants: Sequence[ModelVariant], batches: Batches) -> list[dict[str, float]]:
        """For each variant and linear layer, the KL divergence if that layer alone were quantized.

        Rounding errors are close to independent, so to second order it is the sum over the layer's outputs of
        (error * gradient) squared. The gradients are the float model's, so one backward pass serves all variants.
        """
        names, total = list(self._network.positions), torch.zeros((), dtype=torch.float64)
        for number, batch in enumerate(batches):
            drawn = sum(earlier[:, 1:].numel() for earlier in batches[:number])

            def weigh(own: Batches, doing: str, drawn: int = drawn) -> Tensors:
                return {"damage": self._damage_on(variants, own[0], drawn, doing)}

            (result,) = self._each_pass(("damage", drawn), variants, [batch], "ranking layers", weigh)
            total = total + result["damage"] / len(batches)
        return [dict(zip(names, own, strict=True)) for own in total.tolist()]

    @torch.enable_grad()
    def _damage_on(self, variants: Sequence[ModelVariant], batch: Tensor, drawn: int, doing: str) -> Tensor:
        """float64 [variants, linear layers]. Earlier batches have `drawn` so many labels."""
        network, damage = self._network, {name: [0.0] * len(variants) for name in self._network.positions}
        anchor = torch.zeros((), requires_grad=True)  # puts outputs in a graph, which frozen weights would not

        def weigh(name: str, bias: Tensor | None, x: Tensor, y: Tensor, gradient: Tensor) -> None:
            for number, variant in enumerate(variants):
                error = variant.module(network.positions[name], bias, network.device)(x) - y
                damage[name][number] += float((gradient * error).square().sum())

        def tap(name: str, x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
            return _Tap.apply(y, x, anchor, partial(weigh, name, bias))

        hidden = network.hidden_states(self._float, batch, doing, tap)
        hidden.backward(self._probe_gradient(hidden.detach(), batch, drawn))
        return torch.tensor(list(damage.values()), dtype=torch.float64).T

    def _probe_gradient(self, hidden: Tensor, batch: Tensor, drawn: int) -> Tensor:
        """[tokens, H]. It is apart from the layers' backward pass, so that the head is gone by then."""
        head, generator, gradients = self._network.head(self._float), torch.Generator().manual_seed(0), list[Tensor]()
        torch.rand(drawn, generator=generator)
        for rows, _ in head.pieces(batch):
            piece = hidden[rows].requires_grad_()
            probe = Perplexity().probe(head(piece), generator) * math.sqrt(len(piece) / len(hidden))
            gradients += torch.autograd.grad(probe, piece)
        return torch.cat(gradients)

    def _each_pass(
        self,
        kind: object,
        variants: Sequence[ModelVariant],
        batches: Batches,
        doing: str,
        compute: Callable[[Batches, str], Tensors],
    ) -> Iterator[Tensors]:
        size = max(PASS_TOKENS // batches[0].numel(), 1)
        passes = [batches[start : start + size] for start in range(0, len(batches), size)]
        for number, own in enumerate(passes, 1):
            step = doing if len(passes) == 1 else f"{doing}, pass {number} of {len(passes)}"
            yield self._saved.kept(self._inputs(kind, variants, own), partial(compute, own, step))

    def _inputs(self, kind: object, variants: Sequence[ModelVariant], batches: Batches) -> object:
        models = [(self._saved.digest_of(variant.source), variant.settings) for variant in (self._float, *variants)]
        return kind, models, tensor_digest(enumerate(batches))

    def _hidden(self, variant: ModelVariant, batches: Batches, doing: str) -> Tensor:
        together = batches if variant.mixes_tokens else [torch.cat(list(batches))]
        return torch.cat([self._network.hidden_states(variant, windows, doing) for windows in together])

    def _float_hidden(self, batches: Batches) -> Tensor:
        def run() -> Tensors:
            return {"hidden": self._hidden(self._float, batches, f"running {self._float.name}")}

        saved = self._saved.kept(self._inputs("hidden", [], batches), run, is_large=True)
        return saved["hidden"].to(self._network.device)


class _Tap(torch.autograd.Function):
    """Passes a linear layer's y on, and in the backward pass calls `weigh(x, y, the gradient of y)`."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, anchor: Tensor, weigh: Callable[..., None]) -> Tensor:
        context.save_for_backward(x, y)
        context.weigh = weigh
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.weigh(*context.saved_tensors, gradient)
        return gradient, None, None, None
