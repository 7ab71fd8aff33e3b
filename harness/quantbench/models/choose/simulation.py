"""The model as a recipe would run it, on our own reference: its weights decoded, and x quantized as its kernels do."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.model import Model, Site
from quantbench.errors import InputError
from quantbench.formats.activations import quantizer_named
from quantbench.formats.linear import Linear
from quantbench.models.choose.activations import declares_activations
from quantbench.models.choose.kv_cache import KvRounding
from quantbench.models.choose.recipes import DENSE, LinearMethod, Recipe, SiteInLayer, model_of
from quantbench.models.language.layers import linear_from, linear_layers
from quantbench.models.language.simulated import SimulatedLinear

_IN_A_LAYER = re.compile(r"(?P<prefix>.*?layers\.)(?P<layer>\d+)\.(?P<module>.*)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


@dataclass(frozen=True)
class LayerPosition:
    """Where one of transformers' linear layers stands among the suite's sites."""

    shape_class: str
    prefix: str  # such as "model.layers."
    layer: int
    module: str  # within the decoder layer, with expert 0 for any expert
    expert: str

    def site_in(self, model: Model) -> Site:
        sites = [site for site in model.sites if site.shape_class == self.shape_class and self.layer in site.layers]
        return next((site for site in sites if self.module in site.projections), sites[0])

    def key_in(self, recipe: Recipe) -> SiteInLayer:
        return self.site_in(model_of(recipe)).key, self.layer

    def stored_names(self, model: Model) -> list[str]:
        """Several, where transformers merges what the checkpoint keeps apart."""
        site = self.site_in(model)
        modules = [self.module] if self.module in site.projections else list(site.projections)
        own = list(next(spelling for spelling in site.shape.spellings if self.module in spelling))
        if len(own) == len(modules):  # the same projections, under other names
            modules = [modules[own.index(self.module)]]
        return [stored_name(model, self.layer, module, self.expert) for module in modules]


def stored_name(model: Model, layer: int, module: str, expert: str) -> str:
    return f"{model.layer_prefix}{layer}.{_EXPERT.sub(expert, module)}"


def find_positions(network: nn.Module, model: Model, recipe: Recipe) -> dict[str, LayerPosition]:
    """Of the layers that a format quantizes. Refuses if it misses any, since the accuracy would then flatter."""
    classes = {
        (module, layer): site.shape_class
        for site in model.sites
        for spelling in site.shape.spellings
        for module in spelling
        for layer in site.layers
    }
    positions, found = {}, Counter[SiteInLayer]()
    for name, layer in linear_layers(network).items():
        if (match := _IN_A_LAYER.fullmatch(name)) and not OTHER_TOWERS.search(name):
            module, number = _EXPERT.sub("0", match["module"]), int(match["layer"])
            expert = next(iter(_EXPERT.findall(name)), "0")
            if shape_class := classes.get((module, number)):
                positions[name] = LayerPosition(shape_class, match["prefix"], number, module, expert)
                found[positions[name].site_in(model).key, number] += layer.weight.numel()
    for (key, number), method in recipe.items():
        if found[key, number] != method.weights_a_layer:
            raise InputError(
                f"transformers does not build {key} of {model.name} from linear layers that can be replaced, "
                "so its accuracy cannot be measured: add --no-accuracy"
            )
    return positions


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """One way to run the model, as `LayerwiseModel` reads it."""

    name: str
    source: str  # the checkpoint or GGUF file that has its weights
    read: Callable[[Collection[str]], dict[str, Tensor]]  # those that it has of some parameters, by transformers' names
    linear: Callable[[LayerPosition], Linear] | None = None  # None: the linear layers are parameters like any other
    recipe: Recipe = field(default_factory=dict)
    cache: KvRounding | None = None
    is_rounded: bool = False  # from the float model, here
    rounded_with: str = ""  # whatever else decides how

    def module(self, position: LayerPosition, bias: Tensor | None, device: torch.device) -> nn.Module:
        assert self.linear
        layer, method = self.linear(position).copy(device), self.recipe[position.key_in(self.recipe)]
        if self.is_rounded and layer.format == DENSE:
            return linear_from(layer.dequantize(), bias)
        # Experts share a method, and each may declare its own.
        activations = layer.activations if declares_activations(method.problem.model) else method.activations
        return SimulatedLinear(layer, bias, activations, *_call_of(method))

    @property
    def mixes_tokens(self) -> bool:
        """Whether a token's result depends on those beside it, through a scale for the whole of x."""
        quantized = {(method.activations, _call_of(method)[1]) for method in self.recipe.values()}
        return any(name and rows > 1 and not quantizer_named(name).rows_are_independent for name, rows in quantized)

    @property
    def settings(self) -> object:
        """All that decides its output, besides the bytes of `source`."""
        methods = [(key, method.scheme, method.activations, _call_of(method)) for key, method in self.recipe.items()]
        scales = sorted((key, scale.tolist()) for key, scale in self.cache.scales.items()) if self.cache else None
        return methods, self.is_rounded, self.rounded_with, self.cache and self.cache.format, scales


def _call_of(method: LinearMethod) -> tuple[torch.dtype, int]:
    """The type and the rows of x in the method's timed kernel, if it has one."""
    if method.record is None:
        return torch.float32, 1
    return getattr(torch, str(method.record.conditions.dtype)), method.record.conditions.rows or 1
