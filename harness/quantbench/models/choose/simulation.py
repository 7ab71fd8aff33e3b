"""The model as a recipe would run it, on our own reference: its weights decoded, and x quantized as its kernels do."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.model import Model, Site
from quantbench.errors import InputError
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.models.choose.recipes import DENSE, LinearMethod, Recipe, SiteInLayer, model_of
from quantbench.models.language.layers import linear_layers
from quantbench.models.language.simulated import SimulatedLinear

_IN_A_LAYER = re.compile(r"(?P<prefix>.*?layers\.)(?P<layer>\d+)\.(?P<module>.*)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


def simulated(layer: Linear, bias: Tensor | None, activations: str | None, method: LinearMethod) -> SimulatedLinear:
    """In the type and with the rows of the method's timed kernel, if it has one."""
    if method.record is None:
        return SimulatedLinear(layer, bias, activations)
    conditions = method.record.conditions
    return SimulatedLinear(layer, bias, activations, getattr(torch, str(conditions.dtype)), conditions.rows or 1)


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
        projections = self.site_in(model).projections
        modules = [self.module] if self.module in projections else projections
        return [f"{model.layer_prefix}{self.layer}.{_EXPERT.sub(self.expert, module)}" for module in modules]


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


def rounded_layers(network: nn.Module, positions: dict[str, LayerPosition], recipe: Recipe) -> dict[str, nn.Module]:
    """Each float weight, encoded as the suite encodes it for timing."""
    floats, layers = linear_layers(network), dict[str, nn.Module]()
    for name, position in positions.items():
        if (method := recipe[position.key_in(recipe)]).scheme.base != DENSE:
            weight, bias = floats[name].weight.data, floats[name].bias
            part = encode_part(weight.cpu().float(), method.scheme, zlib.crc32(position.module.encode()))
            layers[name] = simulated(Linear((part,)).copy(weight.device), bias, method.activations, method)
    return layers
