"""A model's attention layers, and the heads that each rank holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.gqa import head_sizes_by_layer
from quantbench.checkpoints.architectures.layers import CHUNKED, FULL, SLIDING, STATE, layer_kinds, window_of
from quantbench.formats.splits import Section, rank_rows


@dataclass(frozen=True)
class Geometry:
    """Of a whole layer, before it is split."""

    heads: int
    kv_heads: int
    head_dim: int
    softmax_scale: float
    window: int | None = None

    def obstacle(self, world: int) -> str | None:
        if all(section.can_split(world) for section in self._sections):
            return None
        return f"{self.heads} heads on {self.kv_heads} KV heads do not divide"

    def heads_of(self, rank: int, world: int) -> tuple[range, range]:
        """Its query heads and its KV heads. With more ranks than KV heads, several ranks hold the same one."""
        queries, keys = (rank_rows([section], rank, world)[0] for section in self._sections)
        return queries, keys

    @property
    def _sections(self) -> tuple[Section, Section]:
        return Section(self.heads, self.heads), Section(self.kv_heads, self.kv_heads, replicate=True)


@dataclass(frozen=True)
class AttentionSite:
    name: str
    geometry: Geometry | None  # None for MLA
    layers: Sequence[int] = field(compare=False)

    @property
    def key(self) -> str:
        return self.name

    @property
    def shape_class(self) -> str:
        return self.name


def attention_sites(config: Config) -> list[AttentionSite]:
    attending = {layer: kind for layer, kind in enumerate(layer_kinds(config)) if kind in (FULL, SLIDING)}
    if _is_latent(config):
        return [AttentionSite("attn_mla", None, list(attending) or config.layers)]
    sizes, alike = head_sizes_by_layer(config), defaultdict(list)
    for layer, kind in attending.items():
        heads, kv_heads, head_dim = sizes[layer]
        geometry = Geometry(heads, kv_heads, head_dim, _softmax_scale(config, head_dim), window_of(config, kind))
        alike[geometry].append(layer)
    sites, seen = [], Counter[str]()
    for geometry in sorted(alike, key=lambda geometry: geometry.window is not None):
        name = "attn_sliding" if geometry.window else "attn_full"
        seen[name] += 1
        sites.append(AttentionSite(name if seen[name] == 1 else f"{name}{seen[name]}", geometry, alike[geometry]))
    return sites


def uncovered_layers(config: Config) -> dict[str, int]:
    """Those that mix tokens in another way, and have no site."""
    names = {STATE: "Mamba-2" if config.blocks else "GDN", CHUNKED: "chunked attention"}
    return Counter(f"{names[kind]} (not covered)" for kind in layer_kinds(config) if kind in names)


def _is_latent(config: Config) -> bool:
    return bool(config.size("kv_lora_rank", default=0)) or config.model_type == "deepseek_v4"


def _softmax_scale(config: Config, head_dim: int) -> float:
    if config.model_type in ("gemma4", "gemma4_unified"):  # it normalizes q and k instead
        return 1.0
    for name, power in (("query_pre_attn_scalar", -0.5), ("attention_multiplier", 1)):
        if (value := config.fields.get(name)) is not None:
            if type(value) not in (int, float) or not 1e-4 <= value <= 1e4:
                raise config.error(f"{name} is {value!r}: set it to a number from 0.0001 to 10000")
            return float(value) ** power
    return head_dim**-0.5
