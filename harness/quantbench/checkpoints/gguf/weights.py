"""A GGUF's tensors as transformers holds them: under its names, in its order of rows, and with its conventions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantbench.checkpoints.gguf.header import GgufHeader, GgufTensor, read_gguf_header
from quantbench.checkpoints.gguf.names import (
    CONVERSIONS,
    conversion_of,
    decoder_tensors,
    transformers_name,
    whole_setting,
)
from quantbench.errors import InputError
from quantbench.formats.weight import chunk_rows

_BY_VALUE_HEAD = ("in_proj_z.weight", "in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")


def decoded_weights(path: str | Path) -> Iterator[tuple[str, Tensor]]:
    """Every parameter in float32, one at a time, as in the `state_dict()` of transformers' causal language model.

    There is no `lm_head.weight` where the head is the embedding. Experts are stacked, with gate and up in one tensor.
    A file that cannot be decoded is refused by this call, before any tensor is read.
    """
    return ((name, decode()) for name, decode in weight_decoders(path).items())


def weight_decoders(path: str | Path) -> dict[str, Callable[[], Tensor]]:
    """The same, by name."""
    header = read_gguf_header(path)
    named = _decodable_tensors(header)
    ups = {name.replace(".gate_proj", ".up_proj") for name in named if ".experts.gate_proj" in name}
    merged = (name.replace(".experts.gate_proj", ".experts.gate_up_proj") for name in named if name not in ups)
    return {name: partial(_decode_parameter, header, named, name) for name in merged}


def _decodable_tensors(header: GgufHeader) -> dict[str, GgufTensor]:
    conversion, named = conversion_of(header), {}
    if not conversion.is_decoded:
        decoded = ", ".join(name for name, other in CONVERSIONS.items() if other.is_decoded)
        raise header.error(f"architecture {header.architecture!r} is not decoded whole: use a model of {decoded}")
    for tensor in decoder_tensors(header):
        if tensor.name.endswith((".scale", ".input_scale")):
            continue
        if not (name := transformers_name(conversion, tensor.name)):
            raise header.error(f"its tensor {tensor.name} has no known place in transformers: convert the model again")
        if not _has_decoder(tensor.type):
            raise header.error(
                f"{tensor.name} is {tensor.type}, which the gguf package cannot decode: upgrade it, or use another type"
            )
        named[name] = tensor
    return named


def _has_decoder(type_name: str) -> bool:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType[type_name]
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True


def _decode_parameter(header: GgufHeader, named: dict[str, GgufTensor], name: str) -> Tensor:
    conversion = conversion_of(header)
    is_gpt_oss = conversion.model_type == "gpt_oss"
    if name in named:
        values = in_transformers_order(header, name, _decode(header, named[name]))
    else:
        gate, up = (named.get(name.replace("gate_up", part)) for part in ("gate", "up"))
        if gate is None or up is None or gate.shape != up.shape or len(gate.shape) < 2:
            raise header.error(f"the gate and up halves of {name} do not match: convert the model again")
        # [experts, N, ...]: gpt-oss alternates the rows of the two, and the others put up after gate.
        values = torch.stack([_decode(header, gate), _decode(header, up)], 2 if is_gpt_oss else 1).flatten(1, 2)
    if is_gpt_oss and values.ndim == 3:
        return values.mT
    if conversion.adds_one_to_norms and name.endswith("norm.weight") and ".linear_attn." not in name:
        return values - 1
    if name.endswith("A_log"):
        return (-values).log()
    if name.endswith("conv1d.weight"):
        return values[:, None]
    return values.reshape(1, -1) if name.endswith("shared_expert_gate.weight") else values


def _decode(header: GgufHeader, tensor: GgufTensor) -> Tensor:
    import gguf

    rows, kind = read_rows(header, tensor).numpy(), gguf.GGMLQuantizationType[tensor.type]
    values = torch.empty(len(rows), tensor.elements // len(rows))
    with np.errstate(all="ignore"):
        for chunk in chunk_rows(*values.shape):
            values[chunk] = torch.from_numpy(gguf.dequantize(rows[chunk], kind))
    if scale := scale_of(header, tensor):
        values.view(scale.elements, -1).mul_(read_rows(header, scale).view(torch.float32).view(-1, 1))
    if not all(bound.isfinite() for bound in torch.aminmax(values)):
        raise header.error(f"{tensor.name} has NaN or infinity: download or convert the model again")
    return values.view(tensor.shape)


def scale_of(header: GgufHeader, tensor: GgufTensor) -> GgufTensor | None:
    """NVFP4 has one more scale: [1] for the tensor, or [experts]."""
    name = tensor.name.removesuffix("weight") + "scale"
    scale = header.tensors.get(name) if tensor.name.endswith(".weight") else None
    if scale and (scale.type != "F32" or scale.elements not in (1, *tensor.shape[:-2])):
        raise header.error(f"{scale.name} is not one F32 for each matrix: convert the model again")
    return replace(scale, shape=(scale.elements,)) if scale else None


def read_rows(header: GgufHeader, tensor: GgufTensor) -> Tensor:
    """uint8 [rows, the bytes of a row]"""
    if header.is_big_endian:
        raise header.error("it is big-endian: turn it with `gguf-convert-endian FILE little`")
    if not tensor.elements:
        raise header.error(f"{tensor.name} is empty: convert the model again")
    try:
        data = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
        return torch.from_numpy(data.reshape(tensor.nbytes)).view(math.prod(tensor.shape[:-1]), -1)
    except (OSError, ValueError):
        raise InputError(f"cannot read {tensor.name} from {tensor.path}: download it again") from None


def slice_of(tensor: GgufTensor, index: int) -> GgufTensor:
    """One entry along the first axis, such as one expert."""
    nbytes = tensor.nbytes // tensor.shape[0]
    return replace(tensor, shape=tensor.shape[1:], nbytes=nbytes, offset=tensor.offset + index * nbytes)


def in_transformers_order(header: GgufHeader, name: str, tensor: Tensor) -> Tensor:
    """Undo the converter's moves. They take whole rows or whole heads, so `tensor` may be the stored bytes."""
    conversion, module = conversion_of(header), name.split(".")[-2]
    try:
        if conversion.pairs_rotary_rows and module in ("q_proj", "k_proj"):
            heads = whole_setting(header, "attention.head_count")
            heads = whole_setting(header, "attention.head_count_kv", heads) if module == "k_proj" else heads
            return tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        if conversion.tiles_value_heads and ".linear_attn." in name:
            return _grouped_by_key_head(header, name, tensor)
    except RuntimeError:
        raise header.error(f"{name} does not divide into the heads that the file states: convert it again") from None
    return tensor


def require_heads_of_whole_blocks(header: GgufHeader, name: str, tensor: GgufTensor) -> None:
    """The columns of GDN's output are moved head by head, which stored bytes allow only between blocks."""
    import gguf

    if conversion_of(header).tiles_value_heads and name.endswith("linear_attn.out_proj.weight"):
        block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]
        if tensor.shape[-1] % (block * whole_setting(header, "ssm.time_step_rank")):
            raise header.error(
                f"a block of {tensor.type} spans two heads in {tensor.name}: use a type with smaller ones"
            )


def _grouped_by_key_head(header: GgufHeader, name: str, tensor: Tensor) -> Tensor:
    key_heads = whole_setting(header, "ssm.group_count")
    tiles = whole_setting(header, "ssm.time_step_rank") // key_heads

    def regrouped(values: Tensor, dim: int) -> Tensor:
        return values.unflatten(dim, (tiles, key_heads, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)

    if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
        queries_and_keys = 2 * key_heads * whole_setting(header, "ssm.state_size")
        return torch.cat([tensor[:queries_and_keys], regrouped(tensor[queries_and_keys:], 0)])
    if name.endswith("out_proj.weight"):
        return regrouped(tensor, 1)
    return regrouped(tensor, 0) if name.endswith(_BY_VALUE_HEAD) else tensor
