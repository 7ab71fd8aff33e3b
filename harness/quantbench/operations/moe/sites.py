"""Where a model has routed experts, and what its config says of them."""

import math
from collections import defaultdict
from dataclasses import dataclass

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.shapes import Routing
from quantbench.checkpoints.model import Model, Site
from quantbench.errors import InputError
from quantbench.formats.schemes import Scheme, choose_scheme
from quantbench.operations.moe.layer import GPT_OSS_LIMIT
from quantbench.operations.moe.splitting import Split

_ABSENT = "absent"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "gated_relu2",
}


@dataclass(frozen=True)
class MoeSite:
    """The layers whose experts are stored alike. The first of them is measured for all."""

    projections: tuple[Site, ...]  # the linear sites of one expert, with down last
    layers: tuple[int, ...]
    label: str = ""  # tells apart the sites of a mixed-precision checkpoint
    shape_class = "moe"

    @property
    def name(self) -> str:
        """Experts of several formats are skipped, under an id that no other site's case has."""
        return f"moe.layer{self.layers[0]}" if "+" in self.label else "moe"

    @property
    def key(self) -> str:
        return f"{self.name}/{self.label}" if self.label else self.name

    @property
    def tag(self) -> str:
        return self.projections[0].tag

    @property
    def routing(self) -> Routing:
        assert self.projections[0].shape.routing
        return self.projections[0].shape.routing

    @property
    def hidden(self) -> int:
        return self.projections[0].shape.in_features

    @property
    def width(self) -> int:
        return self.projections[-1].shape.in_features

    @property
    def gate_up_parts(self) -> int:
        """1 where the experts have no gate."""
        first = self.projections[0].shape
        return first.shard_shape(first.spellings[0], 1)[1] // self.width

    @property
    def is_absent(self) -> bool:
        return any(site.is_absent for site in self.projections)

    @property
    def stored(self) -> Scheme | None:
        return self.projections[0].stored

    def scheme(self, request: str) -> Scheme:
        """One for all of an expert's projections, since a kernel declares one."""
        if len(labels := dict.fromkeys(site.stored.label for site in self.projections if site.stored)) > 1:
            raise InputError(f"an expert's projections are {' and '.join(labels)}: measure them with --op=linear")
        for site in self.projections:
            site.scheme(request)  # which refuses a K that the format does not fit
        return self.stored or choose_scheme(request, math.gcd(self.hidden, self.width))

    def split(self, request: str, world: int, by_expert: bool) -> Split:
        return Split(self.routing.experts, self.width, self.scheme(request), world, by_expert)


def moe_sites(model: Model) -> list[MoeSite]:
    """With those that the checkpoint lacks."""
    by_layer = defaultdict(list)
    for site in sorted((site for site in model.sites if site.shape.routing), key=lambda site: site.shape.axis == "row"):
        for layer in site.layers:
            by_layer[layer].append(site)
    alike: dict[str, list[int]] = defaultdict(list)
    for layer in sorted(by_layer):
        alike[_label(by_layer[layer])].append(layer)
    present = alike.keys() - {_ABSENT}
    return [
        MoeSite(tuple(by_layer[layers[0]]), tuple(layers), label if present - {label} else "")
        for label, layers in alike.items()
    ]


def _label(projections: list[Site]) -> str:
    if any(site.is_absent for site in projections):
        return _ABSENT
    return "+".join(dict.fromkeys(site.stored.label for site in projections if site.stored))


def activation_of(config: Config) -> str:
    if config.blocks:
        if (name := str(config.fields.get("mlp_hidden_act") or "relu2").lower()) != "relu2":
            raise config.error(f"its experts use {name} with no gate, which --op=moe does not have: use --op=linear")
        return "relu2"
    limit = config.fields.get("swiglu_limit")
    if config.model_type == "gpt_oss" and limit in (None, GPT_OSS_LIMIT):
        return "gpt_oss"  # its hidden_act says silu
    name = str(config.fields.get("hidden_activation") or config.fields.get("hidden_act") or "silu").lower()
    if limit or name not in _ACTIVATIONS:
        clamp = f" with a limit of {limit}" if limit else ""
        raise config.error(f"its experts use {name}{clamp}, which --op=moe does not have: use --op=linear")
    return _ACTIVATIONS[name]
