"""The routings that kernels are checked and timed on. All are seeded, and no token has an expert twice."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantbench.checkpoints.architectures.shapes import Routing
from quantbench.operations.inputs import Draw
from quantbench.operations.moe.splitting import Split

LEAST_ROUTINGS = 3
_CANDIDATES = 32
_FEW_ROWS = 3
_SEEDS_OF_IDS, _SEEDS_OF_WEIGHTS = 1000, 2000  # apart from those of x


@dataclass(frozen=True)
class Router:
    """For rank 0, whose experts come first."""

    top_k: int
    split: Split

    @property
    def local_experts(self) -> int:
        return len(self.split.experts(0))

    def ids(self, draw: Draw) -> Tensor:
        """int32 [M, top_k]"""
        ids = self._routing(draw)
        # Tokens, and whole calls, whose experts are all on other ranks. A kernel must still write their zeros.
        if self.split.global_experts - self.local_experts >= self.top_k:
            if draw.kind == "massive" and draw.rows > 1:
                ids[0] = -1
            elif draw.number and draw.rows <= _FEW_ROWS:
                ids[: _FEW_ROWS - 1] = -1
        return ids

    def weights(self, draw: Draw) -> Tensor:
        """float32 [M, top_k]. None is too small to matter, and they do not sum to 1, as DeepSeek's do not."""
        generator = replace(draw, number=draw.number + _SEEDS_OF_WEIGHTS).generator()
        return (0.5 + 1.5 * torch.rand(draw.rows, self.top_k, generator=generator)) / self.top_k

    def variations(self, ids: Tensor) -> list[Tensor]:
        """The same loads on other experts. With `ids`, they go round the layer, so each finds its experts cold."""
        generator, experts = torch.Generator().manual_seed(len(ids)), self.local_experts
        hit = ids[ids >= 0].unique().long()
        rest = torch.randperm(experts, generator=generator)
        circle = torch.cat([hit, rest[~torch.isin(rest, hit)]]).int()
        variations = []
        for turn in range(1, max(LEAST_ROUTINGS, experts // len(hit))):
            # Rolled too, or a routing that hits every expert would stay as it is.
            window = circle.roll(-turn * len(hit))[: len(hit)].roll(turn)
            renamed = torch.full((experts + 1,), -1, dtype=torch.int32).index_copy(0, hit, window)
            variations.append(renamed[ids])
        return variations

    def _routing(self, draw: Draw) -> Tensor:
        """Each kind of x comes with a kind of routing."""
        generator, experts = replace(draw, number=draw.number + _SEEDS_OF_IDS).generator(), self.split.global_experts
        first, last = 0, self.local_experts - 1  # loops go wrong at their ends
        if draw.kind == "outliers":  # the one that is timed
            return self._even(draw.rows, generator)
        if draw.kind == "padded":  # every token on the same experts
            popularity = torch.ones(experts).index_fill(0, torch.tensor(last), 1e9)
            return self._choose(popularity, 1, generator).repeat(draw.rows, 1)
        popularity = 1 / (1.0 + torch.randperm(experts, generator=generator))
        if draw.kind == "massive":  # most experts get no token, the first and the last among them
            popularity = torch.where(popularity > 3 / experts, 1.0, 1e-9)
            popularity[[first, last]] = 1e-18
        else:  # skewed by Zipf's law. If tokens have a slot to spare, one expert gets them all, at ragged sizes too
            popularity[first], popularity[last] = 1.0, 1e9 if self.top_k > 1 else 1.0
        return self._choose(popularity, draw.rows, generator)

    def _even(self, rows: int, generator: torch.Generator) -> Tensor:
        """Of several, the one that is nearest to the mean in the experts it hits, and then in the tokens they get."""
        experts = self.split.global_experts
        share = self.local_experts / experts
        mean_hit, mean_pairs = Routing(experts, self.top_k).active_experts(rows) * share, rows * self.top_k * share

        def distance(ids: Tensor) -> tuple[float, float]:
            hit, pairs = load_of(ids)
            return abs(hit - mean_hit), abs(pairs - mean_pairs)

        return min((self._choose(torch.ones(experts), rows, generator) for _ in range(_CANDIDATES)), key=distance)

    def _choose(self, popularity: Tensor, rows: int, generator: torch.Generator) -> Tensor:
        chosen = torch.multinomial(popularity.expand(rows, -1), self.top_k, generator=generator)
        slots = torch.rand(chosen.shape, generator=generator).argsort(1)
        ids = self.split.local_ids(chosen.gather(1, slots), 0).int()
        if (ids < 0).all():  # it would check and time nothing
            ids[0, -1] = self.local_experts // 2
        return ids


def load_of(ids: Tensor) -> tuple[int, int]:
    """The experts that are hit, and the pairs of a token and an expert."""
    own = ids[ids >= 0]
    return len(own.unique()), len(own)
