"""A recipe in compressed-tensors' terms: each layer's scheme, the patterns that name the layers, and their tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.model import Model
from quantbench.formats.elements import decode_e4m3, decode_e8m0
from quantbench.formats.int4 import SYMMETRIC_ZERO
from quantbench.formats.schemes import GRANULARITIES, Scheme
from quantbench.models.choose.recipes import DENSE, LinearMethod, Recipe

Fields = dict[str, Any]

# Only fields that the versions which engines pin know: the library refuses any other.
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = _MXFP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_ELEMENTS = {"int8": {"num_bits": 8, "type": "int"}, "fp8": {"num_bits": 8, "type": "float"}}
_INPUTS = {
    "int8/token": _ELEMENTS["int8"] | {"strategy": "token", "dynamic": True},
    "e4m3/token": _ELEMENTS["fp8"] | {"strategy": "token", "dynamic": True},
    "e4m3/128": _ELEMENTS["fp8"] | {"strategy": "group", "group_size": 128, "dynamic": True},
    "mxfp4": _MXFP4 | {"dynamic": True},
    "nvfp4": _NVFP4 | {"dynamic": "local", "observer": "static_minmax"},
}
_KV_CACHE = _ELEMENTS["fp8"] | {"strategy": "tensor", "symmetric": True, "dynamic": False}
_EXPERT = re.compile(r".*\bexperts\.(\d+\.|gate_up_proj|up_proj|down_proj)")
_ANY_EXPERT = r".*\bexperts\.\d+\..*"  # engines and transformers each have their own names for them


def group_of(method: LinearMethod) -> Fields:
    """One of `config_groups`, without its targets."""
    group = {"weights": _weights(method.scheme) | {"dynamic": False}}
    if method.activations:
        group["input_activations"] = _INPUTS[method.activations] | {"symmetric": True}
    return group


def _weights(scheme: Scheme) -> Fields:
    if scheme.base in ("mxfp4", "nvfp4"):
        return (_MXFP4 if scheme.base == "mxfp4" else _NVFP4) | {"symmetric": True}
    if scheme.base == "int4":
        span = {"strategy": "group", "group_size": scheme.block[1]} if scheme.block[1] else {"strategy": "channel"}
        return {"num_bits": 4, "type": "int", **span, "symmetric": not scheme.zero_bits}
    strategy = next(name for name, block in GRANULARITIES.items() if block == scheme.block)
    structure = {"block_structure": list(scheme.block)} if strategy == "block" else {}
    return {**_ELEMENTS[scheme.base], "strategy": strategy, **structure, "symmetric": True}


def settings_of(model: Model, recipe: Recipe, replaced: set[str], has_kv_scales: bool) -> Fields:
    """What a quantization config and llm-compressor's recipe share. `replaced` holds the quantized tensors' names."""
    assert model.checkpoint
    groups: dict[str, tuple[Fields, list[tuple[int, str]]]] = {}
    for (_, layer), method in recipe.items():
        if method.scheme.base != DENSE:
            group = group_of(method)
            groups.setdefault(repr(group), (group, []))[1].extend((layer, name) for name in method.site.projections)

    in_layers, ignored = [], ["re:.*lm_head$"]
    for name, info in model.checkpoint.store.tensors.items():
        is_linear = (name.endswith(".weight") and len(info.shape) == 2) or (
            _EXPERT.match(name) and len(info.shape) == 3
        )
        if name in replaced or not is_linear:
            continue
        module = name.removesuffix(".weight")
        if tower := OTHER_TOWERS.search(name):
            ignored.append(f"re:.*{tower[0]}.*")
        elif name.startswith(model.layer_prefix):
            number, _, within = module.removeprefix(model.layer_prefix).partition(".")
            in_layers.append((int(number), within))
        elif "embed" not in name:
            ignored.append(f"re:.*{re.escape(module.rpartition('.')[2])}$")
    config_groups = {
        f"group_{number}": {"targets": _patterns(model, modules) if len(groups) > 1 else ["Linear"], **group}
        for number, (group, modules) in enumerate(groups.values())
    }
    settings = {"config_groups": config_groups, "ignore": [*dict.fromkeys(ignored), *_patterns(model, in_layers)]}
    return settings | ({"kv_cache_scheme": _KV_CACHE} if has_kv_scales else {})


def _patterns(model: Model, modules: Iterable[tuple[int, str]]) -> list[str]:
    """From layers' numbers and names within them. They leave the prefix open, which each loader changes."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for number, module in modules:
        numbers[_ANY_EXPERT if _EXPERT.match(module) else re.escape(module)].add(number)
    stack = model.layer_prefix.split(".")[-2]
    return [rf"re:.*{stack}\.({'|'.join(map(str, sorted(own)))})\.{module}$" for module, own in numbers.items()]


def quantization_config(settings: Fields) -> Fields:
    """For config.json, as the library has checked it."""
    from compressed_tensors import __version__
    from compressed_tensors.quantization import QuantizationConfig

    groups = {name: group | {"format": _format(group)} for name, group in settings["config_groups"].items()}
    first, *others = dict.fromkeys(group["format"] for group in groups.values())
    config = settings | {"config_groups": groups, "format": "mixed-precision" if others else first}
    config |= {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    QuantizationConfig.model_validate(config)
    return config | {"version": __version__}


def _scheme(group: Fields) -> Any:
    from compressed_tensors.quantization import QuantizationScheme

    return QuantizationScheme.model_validate({"targets": ["Linear"]} | group)


def _format(group: Fields) -> str:
    from compressed_tensors.compressors.format import infer_module_format

    return infer_module_format(torch.nn.Linear, _scheme(group)).value


def compressed(weight: Any, group: Fields) -> dict[str, Tensor]:
    """One of our weights as the library stores it. Its values lie on the grid, so they get the codes that they had."""
    from compressed_tensors.compressors import BaseCompressor

    state = {"weight": weight.decode()}
    if weight.scheme.base == "int4":
        state["weight_scale"] = weight.scales
        if weight.scheme.zero_bits:
            state["weight_zero_point"] = weight.zeros.to(torch.int8) - SYMMETRIC_ZERO
    elif weight.scheme.base == "mxfp4":
        state["weight_scale"] = decode_e8m0(weight.scales)
    elif weight.scheme.base == "nvfp4":  # the library's global scales divide
        state |= {"weight_scale": decode_e4m3(weight.scales), "weight_global_scale": 1 / weight.global_scale[None]}
        if weight.input_scale is not None:
            state["input_global_scale"] = 1 / weight.input_scale[None]
    else:
        state["weight_scale"] = weight.scales.flatten() if group["weights"]["strategy"] == "tensor" else weight.scales
    tensors = BaseCompressor.get_value_from_registry(_format(group)).compress(state, _scheme(group))
    if weight.scheme.base == "int4":
        tensors["weight_scale"] = tensors["weight_scale"].half()  # in which they were chosen
    return tensors
