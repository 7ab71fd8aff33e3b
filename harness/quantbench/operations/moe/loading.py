"""One rank's experts: read from a checkpoint, quantized from a float one, or drawn."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.formats.encoding import draw_part, encode_part
from quantbench.formats.linear import Linear, Part
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import DENSE
from quantbench.operations.moe.layer import Expert
from quantbench.operations.moe.sites import MoeSite
from quantbench.operations.moe.splitting import Split

_DRAWN_EXPERTS = 7  # a prime, so that an index that is wrong by a power of two meets other scales
_MOST_KEPT_BYTES = 2**30  # a larger layer is read from its checkpoint again for each copy
_BIAS_SIZE = 0.3
# NVFP4 activations have no global scale without these, since the rows that an expert sees depend on the routing.
_NVFP4_INPUT_SCALES = (1.5, 0.75)  # of gate and up, and of down


@dataclass(frozen=True)
class Originals:
    """Expert e is original e % count, with its rows moved by e // count. A checkpoint's are all originals."""

    load: Callable[[int], Expert]
    count: int
    is_kept: bool = False  # all of them stay in memory
    load_float: Callable[[int], Expert] | None = None  # the same in float, where that is known


def drawn_experts(site: MoeSite, split: Split, has_biases: bool) -> Originals:
    """A few, which stand for all: a layer then takes no memory of its own, and its reference little time."""
    shapes = [(split.width, site.hidden)] * site.gate_up_parts + [(site.hidden, split.width)]

    @cache
    def draw(number: int) -> Expert:
        parts = [draw_part(*shape, split.scheme, 3 * number + index) for index, shape in enumerate(shapes)]
        rotated_as = draw(0).parts if number else [parts[0]] * site.gate_up_parts + [parts[-1]]
        expert = _from_parts([Part(part.weight, other.rotation) for part, other in zip(parts, rotated_as, strict=True)])
        if not has_biases:
            return expert
        sizes = [site.gate_up_parts * split.width, site.hidden]
        biases = _BIAS_SIZE * torch.randn(sum(sizes), generator=torch.Generator().manual_seed(number))
        gate_up_bias, down_bias = biases.bfloat16().float().split(sizes)
        return replace(expert, gate_up_bias=gate_up_bias, down_bias=down_bias)

    return Originals(draw, min(_DRAWN_EXPERTS, len(split.experts(0))))


def stored_experts(model: Model, site: MoeSite, split: Split) -> Originals:
    def read_shard(number: int) -> Expert:
        return read_expert(model, site, number).shard(split, 0)

    count = len(split.experts(0))
    if site.stored or split.scheme.base == "dense":
        is_kept = count * read_shard(0).stored_bytes <= _MOST_KEPT_BYTES
        return Originals(cache(read_shard) if is_kept else read_shard, count, is_kept)

    # ParoQuant gives all experts of a layer one rotation for gate and up, and one for down.
    rotations: list[Rotation | None] = [None] * (site.gate_up_parts + 1)
    if split.scheme.rotation_group:
        first = read_expert(model, site, 0)
        gate, down = (encode_part(own.parts[0].weight.decode(), split.scheme) for own in (first.gate_up, first.down))
        rotations = [gate.rotation] * site.gate_up_parts + [down.rotation]

    @cache
    def encode(number: int) -> Expert:
        """The whole is quantized and then cut, as with a quantized checkpoint."""
        whole = read_expert(model, site, number)
        pairs = zip(whole.parts, rotations, strict=True)
        encoded = _from_parts([encode_part(part.weight.decode(), split.scheme, rotation=own) for part, own in pairs])
        return replace(whole, gate_up=encoded.gate_up, down=encoded.down).shard(split, 0)

    return Originals(encode, count, is_kept=True, load_float=read_shard)


def read_expert(model: Model, site: MoeSite, number: int) -> Expert:
    """The whole of it."""
    checkpoint, layer = model.checkpoint, f"{model.layer_prefix}{site.layers[0]}."
    assert checkpoint
    *gate_up_names, down_name = (
        layer + module.replace("experts.0.", f"experts.{number}.")
        for linear_site in site.projections
        for module in linear_site.projections
    )
    gate_up, down = (checkpoint.linear(*names).without_smoothing() for names in (gate_up_names, [down_name]))
    sizes = gate_up.in_features, gate_up.out_features, down.in_features, down.out_features
    is_alike = all(part.scheme.label == (site.stored or DENSE).label for part in (*gate_up.parts, *down.parts))
    if not is_alike or sizes != (site.hidden, site.gate_up_parts * site.width, site.width, site.hidden):
        raise InputError(
            f"{checkpoint.origin}: expert {number} of layer {site.layers[0]} differs from expert 0 in size or format: "
            "measure one expert with --op=linear"
        )
    is_gpt_oss = checkpoint.config.model_type == "gpt_oss"
    is_interleaved = is_gpt_oss and len(gate_up_names) == 1
    if len(gate_up_names) < site.gate_up_parts:
        gate_up = Linear(_gate_and_up(gate_up.parts[0], is_interleaved))
    if not is_gpt_oss:
        return Expert(gate_up, down)
    bias = torch.cat([_read_bias(model, name, 2 * site.width // len(gate_up_names)) for name in gate_up_names])
    bias = bias.view(-1, 2).T.flatten() if is_interleaved else bias
    return Expert(gate_up, down, bias, _read_bias(model, down_name, site.hidden))


def _gate_and_up(fused: Part, is_interleaved: bool) -> tuple[Part, Part]:
    weight, half = fused.weight, fused.weight.shape[0] // 2
    if half % weight.scheme.row_alignment or (is_interleaved and weight.scheme.row_alignment > 1):
        raise InputError("an expert's gate and up share a block of scales: measure them with --op=linear")
    if is_interleaved:
        by_row = {name: getattr(weight, name) for name, (rows, _) in weight.tiles().items() if rows == 1}
        apart: dict[str, Any] = {name: torch.cat([tensor[0::2], tensor[1::2]]) for name, tensor in by_row.items()}
        weight = replace(weight, **apart)
    gate, up = (Part(weight.take_rows([range(start, start + half)]), fused.rotation) for start in (0, half))
    return gate, up


def _read_bias(model: Model, module: str, length: int) -> Tensor:
    """`experts.3.down_proj.bias`, or entry 3 of `experts.down_proj_bias`."""
    assert model.checkpoint
    store, (home, number, projection) = model.checkpoint.store, re.split(r"(?<=experts)\.(\d+)\.", module)
    name, entry = f"{module}.bias", None
    if name not in store.tensors:
        name, entry = f"{home}.{projection}_bias", int(number)
    shape = store.tensors[name].shape if name in store.tensors else ()
    fits = shape == (length,) if entry is None else shape[1:] == (length,) and entry < shape[0]
    if not fits or not (bias := store.load(name, entry).float()).isfinite().all():
        raise InputError(
            f"{model.checkpoint.origin}: {name} is missing, of another size or not finite, and gpt-oss's experts "
            "have biases: download or export the checkpoint again"
        )
    return bias


def _from_parts(parts: list[Part]) -> Expert:
    """Gate if there is one, up and down, as we quantized them."""
    if parts[0].scheme.base == "nvfp4":
        of_x, of_hidden = _NVFP4_INPUT_SCALES
        scales = map(torch.tensor, [of_x] * (len(parts) - 1) + [of_hidden])
        parts = [Part(replace(part.weight, input_scale=scale)) for part, scale in zip(parts, scales, strict=True)]
    return Expert(Linear(tuple(parts[:-1])), Linear(tuple(parts[-1:])))
