"""Reviewing the fields of a quantization config, so that none that we do not know is ignored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantbench.checkpoints.quantization.writers import WRITERS
from quantbench.errors import InputError
from quantbench.phrases import printable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ANY_METHOD = _names("""
    quant_method method version producer provider meta bits group_size dequantize
    ignore ignored_layers exclude exclude_modules modules_to_not_convert modules_to_convert packed_modules_mapping
    kv_cache_scheme kv_cache_quant_algo
""")
_GROUP = _names("targets weights input_activations output_activations format")
_GROUP_WEIGHTS = _names("""
    num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype observer
    observer_kwargs
""")
_QUARK_LAYER = _names("weight bias input_tensors output_tensors target_device")
_QUARK_WEIGHT = _names("""
    dtype is_dynamic qscheme ch_axis group_size block_size symmetric round_method scale_type zero_point_type
    scale_format scale_calculation_mode mx_element_dtype observer_cls is_scale_quant enable_buffer_reuse max_input_numel
""")
_BESIDE_A_WEIGHT = _names("""
    weight qweight weight_packed codes bias scales qzeros g_idx scale qscale_weight weight_scale weight_scale_2
    weight_scale_inv weight_global_scale weight_zero_point weight_g_idx weight_shape theta pairs channel_scales
    smoothing pre_quant_scale input_scale input_global_scale input_zero_point input_scale_ub activation_scale
    qscale_act output_scale output_zero_point q_scale k_scale v_scale kv_scale prob_scale k_bias v_bias
    e_score_correction_bias
""")
_ROTATIONS = ("rotation", "rotation_config", "hadamard_config", "spinquant_config")
_OF_ARITHMETIC = re.compile(
    r"scal|zero|zp|offset|bias|shift|exponent|mantissa|bits?(?![a-z])|sym|sign|group|block|tile|axis|pack|order|perm"
    r"|interleav|swizzl|transpos|layout|format|fmt|dtype|encod|codebook|lut(?![a-z])|rotat|hadamard|transform(?!ers)"
    r"|smooth|outlier|spars|residual|lora|low_?rank|adapter|invers|multipl|divi[ds]",
    re.IGNORECASE,
)
# These tell of the export, whatever other word they hold.
_OF_THE_EXPORT = re.compile(r"^calib(ration)?_|observer|percentile|package|signature", re.IGNORECASE)


def review_settings(origin: str, settings: Mapping[str, Any]) -> list[str]:
    """Refuse what would be read wrongly. Returns a warning for each other field that is not known."""
    if cause := next(_unheld(settings), None):
        raise _refusal(f"{origin} uses {cause}, which no format of quantbench holds: use an export without that")
    warnings = []
    for place, fields, known in _objects(settings):
        for name, value in fields.items():
            if name in known or value in (None, "", [], {}) or (name == "is_marlin_format" and not value):
                continue
            if _OF_ARITHMETIC.search(name) and not _OF_THE_EXPORT.search(name) and value is not False:
                raise _refusal(
                    f"{origin}: the quantization config has {place}{name}, which quantbench does not know and "
                    "which could change the arithmetic: if it does not, remove it from a copy of the config"
                )
            warnings.append(_not_used(origin, f"the field {name} of its quantization config"))
    return list(dict.fromkeys(warnings))


def unknown_fields(settings: Mapping[str, Any]) -> list[str]:
    """Those that are set, at any depth."""
    found = (name for _, fields, known in _objects(settings) for name in fields if fields[name] and name not in known)
    return list(dict.fromkeys(found))


def review_tensor(origin: str, module: str, suffix: str) -> str | None:
    """The same for one tensor of a quantized projection."""
    if suffix in _BESIDE_A_WEIGHT or suffix.endswith("_quantizer._amax"):
        return None
    if _OF_ARITHMETIC.search(suffix):
        raise _refusal(
            f"{origin}: {module} has a tensor {suffix}, which quantbench does not know and which could change "
            "the arithmetic: see docs/reference/formats.md for what it reads"
        )
    return _not_used(origin, f"the tensor {suffix} beside its weights")


def _refusal(message: str) -> InputError:
    return InputError(printable(message))


def _not_used(origin: str, what: str) -> str:
    return printable(f"{origin}: quantbench does not know {what}, and reads the weights as if it were not there")


def _objects(settings: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], frozenset[str]]]:
    """Each object that describes weights: its place in the config, its fields, and those that we know."""
    writer = WRITERS.get(settings["quant_method"])
    known = _ANY_METHOD | _names(writer.fields if writer else "")
    if settings["quant_method"] == "fp8" and settings.get("moe_quant_algo"):
        known |= _names(WRITERS["modelopt"].fields) | {"moe_quant_algo"}
    yield "", settings, known
    for key in ("dynamic", "extra_config", "quantized_layers"):
        yield from ((f"{key}.{name}.", rule, known) for name, rule in _members(settings.get(key)))
    if settings["quant_method"] == "compressed-tensors":  # ModelOpt's groups only repeat its quant_algo
        for name, group in _members(settings.get("config_groups")):
            yield f"config_groups.{name}.", group, _GROUP
            yield f"config_groups.{name}.weights.", _object(group.get("weights")), _GROUP_WEIGHTS
    for key in ("global_quant_config", "layer_quant_config", "layer_type_quant_config"):
        for _, layer in _members({"": settings.get(key)} if key.startswith("global") else settings.get(key)):
            yield f"{key}.", layer, _QUARK_LAYER
            yield f"{key}.weight.", _object(layer.get("weight")), _QUARK_WEIGHT


def _unheld(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"online Hadamard rotations (its {name})" for name in _ROTATIONS if settings.get(name))
    for algorithm in map(_object, _listed(settings.get("algo_config"))):
        is_online = algorithm.get("r4", True) or algorithm.get("online_r1_rotation")
        if algorithm.get("name") in ("rotation", "quarot") and is_online:
            yield "online Hadamard rotations (its algo_config)"
    transforms = settings.get("transform_config") or {}
    if transforms and "config_groups" not in _object(transforms):
        yield "a transform_config of a form that quantbench does not know"
    for name, transform in _members(_object(transforms).get("config_groups")):
        for use in map(_object, _listed(transform.get("apply"))):
            # The first two are already in the stored weights. The others turn queries and keys alike, after any layer.
            if (place := use.get("location")) not in ("weight_input", "weight_output", "q_attn", "k_cache"):
                kind = str(transform.get("type"))
                what = "Hadamard rotations" if "hadamard" in kind.lower() else f"{kind} transforms"
                yield f"online {what} (its transform_config applies {name} to the {place} of layers)"
    if (sparse := _object(settings.get("sparsity_config")).get("format", "dense")) != "dense":
        yield f"weights that are stored sparse ({sparse})"
    layouts = (str(settings.get(name)).lower() for name in ("format", "checkpoint_format"))
    if settings.get("is_marlin_format") or any(layout.startswith("marlin") for layout in layouts):
        yield "weights that are already shuffled for Marlin"


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _members(value: Any) -> list[tuple[str, Mapping[str, Any]]]:
    return [(name, _object(member)) for name, member in _object(value).items()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
