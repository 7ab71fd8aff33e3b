"""The model as a recipe would run it, on our own reference: its weights decoded, and x quantized as its kernels do."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantbench.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.model import Model, Site
from quantbench.choice.candidates import DENSE, Recipe, Slot, model_of
from quantbench.errors import InputError
from quantbench.formats.activations import quantizer_named
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear, Part
from quantbench.models.language.exported import ReferenceLinear
from quantbench.models.language.layers import linear_layers

_CHUNK_VALUES = 2**16  # keeps the float64 steps in cache
_IN_A_LAYER = re.compile(r"(?P<prefix>.*?layers\.)(?P<layer>\d+)\.(?P<module>.*)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


class SimulatedLinear(ReferenceLinear):
    def __init__(self, layer: Linear, bias: Tensor | None, slot: Slot) -> None:
        super().__init__(layer, bias)
        conditions = slot.record.conditions if slot.record else None
        self._quantizer = quantizer_named(slot.activations) if slot.activations else None
        self._dtype = getattr(torch, str(conditions.dtype)) if conditions else torch.float32
        self._rows_a_call = (conditions and conditions.rows) or 1

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype).float()
        products = [self._operand(part, part.rotate(x)) @ part.weight.decode().T for part in self.layer.parts]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _operand(self, part: Part, x: Tensor) -> Tensor:
        if (quantizer := self._quantizer) is None:
            return x

        def quantize(rows: Tensor) -> Tensor:
            return quantizer.apply(rows.double(), part.weight).float()

        if quantizer.rows_are_independent:
            return _in_chunks(quantize, x)
        # A scale for the whole tensor spans the tokens of one decode step, not those of a whole text.
        whole = len(x) - len(x) % self._rows_a_call
        steps = x[:whole].view(-1, self._rows_a_call, x.shape[1])  # [steps, M, K]
        pieces = [_in_chunks(torch.vmap(quantize), steps).flatten(0, 1)] if whole else []
        return torch.cat([*pieces, *([quantize(x[whole:])] if whole < len(x) else [])])


def _in_chunks(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    size = len(values) if values.is_cuda else max(_CHUNK_VALUES // values[0].numel(), 1)
    return torch.cat([function(chunk) for chunk in values.split(size)])


@dataclass(frozen=True)
class Place:
    """Where one of transformers' linear layers stands among the suite's sites."""

    shape_class: str
    layer: int
    module: str  # within the decoder layer, with expert 0 for any expert
    expert: str

    def site_in(self, model: Model) -> Site:
        sites = [s for s in model.sites if s.shape_class == self.shape_class and self.layer in s.layers]
        return next((site for site in sites if self.module in site.projections), sites[0])

    def stored_names(self, model: Model) -> list[str]:
        """Several, where transformers merges what the checkpoint keeps apart."""
        projections = self.site_in(model).projections
        modules = [self.module] if self.module in projections else projections
        return [f"{model.layer_prefix}{self.layer}.{_EXPERT.sub(self.expert, module)}" for module in modules]


def find_places(network: nn.Module, model: Model, recipe: Recipe) -> dict[str, Place]:
    """Of the layers that a format quantizes. Refuses if it misses any, since the accuracy would then flatter."""
    classes = {
        (module, layer): site.shape_class
        for site in model.sites
        for spelling in site.shape.spellings
        for module in spelling
        for layer in site.layers
    }
    places, found = {}, defaultdict[tuple[str, int], int](int)
    for name, layer in linear_layers(network).items():
        if (match := _IN_A_LAYER.fullmatch(name)) and not OTHER_TOWERS.search(name):
            module, number, expert = _EXPERT.sub("0", match["module"]), int(match["layer"]), _EXPERT.search(name)
            if shape_class := classes.get((module, number)):
                places[name] = Place(shape_class, number, module, expert[0] if expert else "0")
                found[places[name].site_in(model).key, number] += layer.weight.numel()
    for (key, number), slot in recipe.items():
        if found[key, number] != slot.weights_a_layer:
            raise InputError(
                f"transformers does not build {key} of {model.name} from linear layers that can be replaced, "
                "so its accuracy cannot be measured: add --no-accuracy"
            )
    return places


def decoder_prefix(names: Iterable[str]) -> str:
    """Such as "model.layers." """
    return next(match["prefix"] for match in map(_IN_A_LAYER.fullmatch, names) if match)


def slot_at(place: Place, recipe: Recipe) -> Slot:
    return recipe[place.site_in(model_of(recipe)).key, place.layer]


def rounded_layers(network: nn.Module, places: dict[str, Place], recipe: Recipe) -> dict[str, nn.Module]:
    """Each float weight, encoded as the suite encodes it for timing."""
    floats, layers = linear_layers(network), dict[str, nn.Module]()
    for name, place in places.items():
        if (slot := slot_at(place, recipe)).scheme.base != DENSE:
            weight, bias = floats[name].weight.data, floats[name].bias
            part = encode_part(weight.cpu().float(), slot.scheme, zlib.crc32(place.module.encode()))
            layers[name] = SimulatedLinear(Linear((part,)).copy(weight.device), bias, slot)
    return layers
