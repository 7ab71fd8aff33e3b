"""The format that a config's quantization_config gives each layer, for sizing a model without its weights."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import translate
from functools import cache, partial
from itertools import chain
from typing import Any

from quantbench.architectures.config import Config
from quantbench.checkpoints.fields import unknown_fields
from quantbench.errors import InputError, first_line
from quantbench.formats.schemes import DENSE, FP8, GRANULARITIES, INT4, INT8, MXFP4, NVFP4, WHOLE, Scheme

HEAD = "lm_head"

Settings = Mapping[str, Any]
Names = tuple[str, ...]  # all that one module may be called

_LAYERS = ("model.layers", "model.language_model.layers", "language_model.model.layers", "backbone.layers", "layers")
_LEFT_IN_FLOAT = (
    "ignore",
    "exclude_modules",
    "modules_to_not_convert",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
_OF_BITSANDBYTES = re.compile("_?load_in_|bnb_4bit_|llm_int8_")  # which is sized here, and read nowhere
_MODELOPT = {
    "FP8": replace(FP8, block=GRANULARITIES["tensor"]),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": replace(FP8, block=GRANULARITIES["block"]),
    "MXFP8": replace(FP8, block=(1, 32), scale_bits=8),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8"], NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MXFP4),
    **dict.fromkeys(["W8A16", "W8A8_SQ_PER_CHANNEL"], INT8),
    **dict.fromkeys(["W4A16_AWQ", "W4A8_AWQ"], replace(INT4, zero_bits=0, scale_bits=32)),
}


class Declared:
    def __init__(self, settings: Settings, config: Config) -> None:
        self.method = settings["quant_method"]
        self.unknown = [name for name in unknown_fields(settings) if not _OF_BITSANDBYTES.match(name)]
        self._settings = {"expert_dtype": config.get("expert_dtype"), **settings}
        self._config = config

    def scheme(self, layer: int, modules: Sequence[str]) -> Scheme:
        """Of one projection, which may go by several names."""
        return self._scheme(tuple(f"{prefix}.{layer}.{module}" for prefix in _LAYERS for module in modules))

    def head_scheme(self) -> Scheme:
        return self._scheme((HEAD, f"language_model.{HEAD}"))

    def _scheme(self, names: Names) -> Scheme:
        try:
            if self.method not in _BY_METHOD:
                raise LookupError(f"the quant_method {self.method!r} is not one of {', '.join(_BY_METHOD)}")
            left = (self._settings.get(field) or () for field in _LEFT_IN_FLOAT)
            if any(_matches(patterns, names) for patterns in left):
                return DENSE
            if (settings := _under_dynamic_rules(self._settings, names)) is None:
                return DENSE
            scheme = _BY_METHOD[self.method](settings, names)
            if not 1 <= scheme.code_bits <= 32 or not all(type(size) is int and size >= 0 for size in scheme.block):
                raise ValueError(f"{scheme.code_bits} bits in blocks of {scheme.block}")
            return scheme
        # These index into a user's JSON, where any field can be absent or of another type.
        except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else first_line(error)
            raise InputError(
                f"the quantization config of {self._config.origin} cannot be sized ({cause}): give the checkpoint"
            ) from None


@cache
def _compiled(patterns: tuple[str, ...]) -> tuple[set[str], list[re.Pattern[str]]]:
    expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
    if globs := [pattern for pattern in patterns if "*" in pattern and not pattern.startswith("re:")]:
        expressions.append(re.compile("|".join(translate(glob + tail) for glob in globs for tail in ("", ".*"))))
    return {pattern.removesuffix(".weight").strip(".") for pattern in patterns}, expressions


@cache
def _runs_of_parts(names: Names) -> frozenset[str]:
    parts = [name.split(".") for name in names]
    return frozenset(".".join(p[start:end]) for p in parts for end in range(len(p) + 1) for start in range(end))


def _matches(patterns: Iterable[str], names: Names) -> bool:
    """ "re:" starts a regular expression and "*" is a wildcard. A plain name is whole parts: gate is not gate_proj."""
    plain, expressions = _compiled((patterns,) if isinstance(patterns, str) else tuple(patterns))
    return not plain.isdisjoint(_runs_of_parts(names)) or any(e.match(name) for e in expressions for name in names)


def _entry(by_module: Mapping[str, Any], names: Names) -> Any:
    """That of the module, or else of the nearest one that holds it."""
    listed = _runs_of_parts(names) & by_module.keys()
    return by_module[max(listed, key=len)] if listed else None


def _under_dynamic_rules(settings: Settings, names: Names) -> Settings | None:
    """GPTQModel's, for any method. A "-:" rule leaves a module in float. Of the others, the first that fits counts."""
    for rule, own in sorted((settings.get("dynamic") or {}).items(), key=lambda each: not each[0].startswith("-:")):
        if _matches(["re:" + rule.removeprefix("-:").removeprefix("+:")], names):
            return None if rule.startswith("-:") else {**settings, **own}
    return settings


def _integers(bits: int, group: int, has_zeros: bool) -> Scheme:
    if bits >= DENSE.code_bits:
        return DENSE
    return replace(INT4, code_bits=bits, block=(1, WHOLE if group == -1 else group), zero_bits=bits if has_zeros else 0)


def _is_expert(names: Names) -> bool:
    return ".experts." in names[0]


def _fp8(settings: Settings, names: Names) -> Scheme:
    if names[0] == HEAD and not settings.get("lm_head"):
        return DENSE
    if _is_expert(names) and (experts := settings["expert_dtype"]) not in (None, "fp8"):
        return {"fp4": MXFP4}[experts]
    if block := settings.get("weight_block_size"):
        rows, columns = block
        return replace(FP8, block=(rows, columns))
    is_by_row = settings["quant_method"] == "fbgemm_fp8" or settings.get("weight_scale_method") == "row"
    return FP8 if is_by_row else _MODELOPT["FP8"]


def _modelopt(settings: Settings, names: Names) -> Scheme:
    if (algorithm := settings["quant_algo"]) is None:  # only its KV cache is quantized
        return DENSE
    if str(algorithm).upper() == "MIXED_PRECISION":
        entry = _entry(settings["quantized_layers"], names)
        return _MODELOPT[entry["quant_algo"].upper()] if entry else DENSE
    if names[0] == HEAD and not (settings.get("ignore") or settings.get("exclude_modules")):
        return DENSE
    return _MODELOPT[algorithm.upper()]


def _compressed_tensors(settings: Settings, names: Names) -> Scheme:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"it is stored as {sparse}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    by_name = chain(  # a module's own name comes first, then a pattern, then its class
        (group for group in groups if any(name in group["targets"] for name in names)),
        (group for group in groups if _matches(group["targets"], names)),
    )
    if not (group := next(by_name, None) or next((each for each in groups if "Linear" in each["targets"]), None)):
        return DENSE
    weights = group["weights"]
    bits, size = weights["num_bits"], weights.get("group_size") or -1
    if weights["type"] == "float" and bits == 4:
        return {16: NVFP4, 32: MXFP4}[size]
    if weights["type"] == "float" and size == 32:
        return _MODELOPT["MXFP8"]
    scheme = _integers(bits, size, has_zeros=not weights.get("symmetric", True))
    if weights.get("strategy") == "block":
        rows, columns = weights["block_structure"]
        return replace(scheme, block=(rows, columns))
    return replace(scheme, block=GRANULARITIES["tensor"]) if weights.get("strategy") == "tensor" else scheme


def _gptq(settings: Settings, names: Names) -> Scheme:
    listed = [module for group in settings.get("modules_in_block_to_quantize") or () for module in group]
    if not settings.get("lm_head") if names[0] == HEAD else listed and not _matches(listed, names):
        return DENSE
    # It stores zero points even where they are symmetric, and a group index even without act-order.
    return replace(_integers(settings["bits"], settings["group_size"], has_zeros=True), act_order=True)


def _awq(settings: Settings, names: Names) -> Scheme:
    bits, group = (
        settings.get("bits", settings.get("w_bit", 4)),
        settings.get("group_size", settings.get("q_group_size")),
    )
    return DENSE if names[0] == HEAD else _integers(bits, group or 128, has_zeros=True)


def _auto_round(settings: Settings, names: Names) -> Scheme:
    extra = settings.get("extra_config") or {}
    patterns = [name for name in extra if re.search(r"[*+\\$\[]", name)]
    own = _entry(extra, names) or next((extra[each] for each in patterns if _matches([f"re:.*{each}"], names)), None)
    blocks = settings.get("block_name_to_quantize") or ["layers"]
    if own is None and not _matches(blocks.split(",") if isinstance(blocks, str) else blocks, names):
        return DENSE
    settings = {"data_type": "int", **settings, **(own or {})}
    if settings["bits"] >= DENSE.code_bits or settings["data_type"].startswith("int"):
        return _integers(settings["bits"], settings["group_size"], has_zeros=True)
    if settings["data_type"].startswith("fp") and settings["bits"] == 8:
        return _fp8(settings, names)
    return {"mx_fp4": MXFP4, "mx_fp8": _MODELOPT["MXFP8"], "nv_fp4": NVFP4}[
        f"{settings['data_type'][:5]}{settings['bits']}"
    ]


def _quark(settings: Settings, names: Names) -> Scheme:
    own = (each for pattern, each in (settings.get("layer_quant_config") or {}).items() if _matches([pattern], names))
    by_class = (settings.get("layer_type_quant_config") or {}).get("Linear")
    if not (weight := next(own, by_class or settings["global_quant_config"])["weight"]):
        return DENSE
    grouped = replace(INT4, block=(1, weight.get("group_size") or WHOLE))
    by_type = {"fp4": MXFP4, "fp8_e4m3": FP8, "int8": INT8, "int4": grouped, "uint4": grouped}
    return by_type[weight["dtype"].lower()]


def _bitsandbytes(settings: Settings, names: Names) -> Scheme:
    if names[0] == HEAD:
        return DENSE
    if settings.get("load_in_8bit"):
        return INT8
    return replace(INT4, block=(1, 64), zero_bits=0, scale_bits=8 if settings.get("bnb_4bit_use_double_quant") else 32)


def _rotated(plain: Callable[[Settings, Names], Scheme], settings: Settings, names: Names) -> Scheme:
    if (scheme := plain(settings, names)) == DENSE or _is_expert(names):  # all experts share one rotation
        return scheme
    return replace(
        scheme, rotation_group=int(settings.get("group_size", 128)), rotation_rounds=int(settings.get("krot", 8))
    )


_BY_METHOD: dict[str, Callable[[Settings, Names], Scheme]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _, names: MXFP4 if _is_expert(names) else DENSE,
    "paroquant": partial(_rotated, _awq),
    "paroquant_mxfp4": partial(_rotated, lambda _, names: DENSE if names[0] == HEAD else MXFP4),
    "quark": _quark,
}
