"""Each writer's config, as a function from its settings and a module's names to what it declares, or None for float."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

from quantbench.checkpoints.quantization.patterns import Names, is_expert, matches, nearest_entry
from quantbench.checkpoints.quantization.per_module import (
    ModuleQuantization,
    Settings,
    activations_name,
    block_of,
    integers,
    unsupported,
    whole_number,
)
from quantbench.formats.schemes import DENSE, FP8, GRANULARITIES, INT4, INT8, MXFP4, NVFP4, Scheme

OWN_INT8 = "quantbench-int8"
MODELOPT_LISTS = ("ignore", "exclude_modules")  # of the modules that it leaves as they are

_FP8_TENSOR = replace(FP8, block=GRANULARITIES["tensor"])
_MXFP8 = replace(FP8, block=(1, 32), scale_bits=8)
_MODELOPT_INT4 = replace(INT4, zero_bits=0, scale_bits=32)
_MODELOPT: dict[str, tuple[Scheme, str | None]] = {  # quant_algo -> the weights, and x
    "FP8": (_FP8_TENSOR, "e4m3/static"),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8, "e4m3/token"),
    "FP8_PB_WO": (replace(FP8, block=GRANULARITIES["block"]), None),
    "MXFP8": (_MXFP8, "e4m3/32:ue8m0"),
    "NVFP4": (NVFP4, "nvfp4"),
    "NVFP4_AWQ": (NVFP4, "nvfp4"),
    "W4A16_NVFP4": (NVFP4, None),
    "W4A8_NVFP4_FP8": (NVFP4, "e4m3/static"),
    "MXFP4": (MXFP4, "mxfp4"),
    "W4A16_MXFP4": (MXFP4, None),
    "W4A8_MXFP4_FP8": (MXFP4, "e4m3/static"),
    "W8A16": (INT8, None),
    "W8A8_SQ_PER_CHANNEL": (INT8, "int8/static"),
    "W4A16_AWQ": (_MODELOPT_INT4, None),
    "W4A8_AWQ": (_MODELOPT_INT4, "e4m3/static"),
}
_ELEMENTS = {"float8": "e4m3", "fp8": "e4m3", "fp8_e4m3": "e4m3", "float4": "e2m1", "fp4": "e2m1"}
_AUTO_ROUND_PATTERN = re.compile(r"[*+?^$()\[\]{}|\\]")  # the signs that make a key a regular expression


def _word(value: object) -> str:
    return str(value or "").strip().lower()


def _unless_4_bits(scheme: Scheme) -> str:
    return "" if scheme.code_bits == 4 else f"{scheme.code_bits}-bit weights"


def _awq(settings: Settings, _: Names) -> ModuleQuantization:
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    scheme = integers(settings.get("bits", settings.get("w_bit", 4)), group_size, is_symmetric=False)
    versions = (_word(settings.get(field)) for field in ("version", "format", "checkpoint_format"))
    unread = next((f"AWQ version {name!r}" for name in versions if name not in ("", "gemm", "paroquant")), "")
    if settings.get("backend") == "llm-awq":
        unread = unread or "llm-awq's packing"
    return ModuleQuantization("awq", scheme, unread=_unless_4_bits(scheme) or unread)


def _gptq(settings: Settings, _: Names) -> ModuleQuantization:
    scheme = integers(settings.get("bits", 4), settings.get("group_size"), bool(settings.get("sym")))
    version = _word(settings.get("checkpoint_format") or settings.get("format"))
    unread = "" if version in ("", "gptq", "gptq_v2") else f"checkpoint_format {version!r}"
    return ModuleQuantization(
        "gptq",
        replace(scheme, act_order=bool(settings.get("desc_act"))),
        unread=_unless_4_bits(scheme) or unread,
        # It stores zero points even where they are symmetric, and a group index even without act-order.
        sized_as=replace(scheme, zero_bits=scheme.code_bits, act_order=True),
        gptq_version=version,
        zeros_borrow="pack_dtype" in settings or "gptqmodel" in _word(settings.get("meta")),
    )


def _paroquant(settings: Settings, names: Names) -> ModuleQuantization:
    is_mxfp4 = settings["quant_method"] == "paroquant_mxfp4"
    plain = ModuleQuantization("modelopt", MXFP4) if is_mxfp4 else _awq(settings, names)
    scheme = replace(
        plain.scheme,
        rotation_group=whole_number("group_size", settings.get("group_size", 128)),
        rotation_rounds=whole_number("krot", settings.get("krot", 8)),
    )
    # All experts of a layer share one rotation.
    return replace(plain, layout="paroquant", scheme=scheme, sized_as=plain.scheme if is_expert(names) else None)


def _fp8(settings: Settings, names: Names) -> ModuleQuantization:
    if is_expert(names) and (requantized := _requantized_experts(settings, names)):
        return requantized
    size, scale_format = settings.get("weight_block_size"), _word(settings.get("scale_fmt")) or "float"
    method, semantics = _word(settings.get("weight_scale_method")), _word(settings.get("weight_scale_semantics"))
    is_from_gptqmodel = bool(method or semantics)
    if scale_format not in ("float", "ue8m0", "e8m0"):
        raise unsupported(f"scale_fmt {scale_format!r}")
    if semantics not in ("", "inverse"):
        raise unsupported(f"weight_scale_semantics {semantics!r}")
    if method not in ("", "block", "row", "tensor"):
        raise unsupported(f"weight_scale_method {method!r}")

    if is_by_block := method == "block" or bool(size and not method):
        scheme = replace(FP8, block=block_of("weight_block_size", size))
    else:
        scheme = FP8 if method == "row" or settings["quant_method"] == "fbgemm_fp8" else _FP8_TENSOR
    activations: str | None = None
    match _word(settings.get("activation_scheme")) or ("none" if is_from_gptqmodel else "dynamic"):
        case "static":
            activations = "e4m3/static"
        case "dynamic" if is_by_block:
            activations = f"e4m3/{scheme.block[1]}{'' if scale_format == 'float' else ':ue8m0'}"
        case "dynamic":
            activations = "e4m3/token"
    if is_expert(names) and (experts := _word(settings.get("expert_dtype"))) not in ("", "fp8"):
        if experts != "fp4":
            raise unsupported(f"expert_dtype {experts!r}")
        scheme = MXFP4
    return ModuleQuantization(
        "fp8", scheme, activations, is_block_stated=is_by_block or bool(method), scales_divide=is_from_gptqmodel
    )


def _requantized_experts(settings: Settings, names: Names) -> ModuleQuantization | None:
    """ModelOpt can quantize the experts of an FP8 model again. What it ignores stays as it was."""
    algorithm = settings.get("moe_quant_algo")
    if not algorithm or any(matches(settings.get(field) or (), names) for field in MODELOPT_LISTS):
        return None
    if settings.get("quantized_layers"):
        algorithm = "MIXED_PRECISION"
    return _modelopt({**settings, "quant_algo": algorithm}, names)


def _modelopt(settings: Settings, names: Names) -> ModuleQuantization | None:
    if _word(settings["quant_algo"]) == "mixed_precision":
        settings = nearest_entry(settings["quantized_layers"], names) or {"quant_algo": None}
    if not (algorithm := _word(settings["quant_algo"]).upper()):  # such as where only the KV cache is quantized
        return None
    if algorithm not in _MODELOPT:
        raise unsupported(f"quant_algo {algorithm}")
    scheme, activations = _MODELOPT[algorithm]
    unread = f"quant_algo {algorithm}" if algorithm in ("W4A8_AWQ", "W4A8_NVFP4_FP8") else ""
    if scheme.base == "int4":
        scheme = replace(scheme, block=integers(4, settings.get("group_size", 128), is_symmetric=True).block)
        unread = f"quant_algo {algorithm} with zero points" if settings.get("has_zero_point") else unread
    return ModuleQuantization("modelopt", scheme, activations, unread)


def _compressed_tensors(settings: Settings, names: Names) -> ModuleQuantization | None:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"weights that are stored as {sparse}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    candidates = chain(  # a module's own name comes first, then a pattern, then its class
        (group for group in groups if any(name in group["targets"] for name in names)),
        (group for group in groups if matches(group["targets"], names)),
        (group for group in groups if "Linear" in group["targets"]),
    )
    if not (group := next(candidates, None)) or group["weights"]["num_bits"] >= DENSE.code_bits:
        return None
    weights = group["weights"]
    kind, size = f"{_word(weights['type'])}{weights['num_bits']}", weights.get("group_size")
    strategy = _word(weights.get("strategy")) or {None: "tensor", -1: "channel"}.get(size, "group")
    is_symmetric, unread = bool(weights.get("symmetric", True)), ""
    if kind == "float4":
        scheme = MXFP4 if size == 32 else NVFP4
    elif kind in ("float8", "int8") and strategy in (*GRANULARITIES, "group"):
        if strategy == "block":
            block = block_of("block_structure", weights.get("block_structure"))
        else:
            block = GRANULARITIES.get(strategy) or (1, whole_number("group_size", size))
        # Its scales are in the model's dtype.
        scheme = replace(FP8 if kind == "float8" else INT8, block=block, scale_bits=16)
        if not is_symmetric:
            scheme, unread = replace(scheme, zero_bits=8), f"asymmetric {kind}"
        elif (kind, block) == ("float8", _MXFP8.block):
            scheme = _MXFP8
    elif kind.startswith("int") and strategy in ("group", "channel"):
        scheme = integers(weights["num_bits"], -1 if strategy == "channel" else size, is_symmetric)
        unread = "" if kind == "int4" else f"{kind} per {strategy}"
    else:
        raise unsupported(f"{kind} per {strategy}")
    return ModuleQuantization("compressed_tensors", scheme, _compressed_inputs(group.get("input_activations")), unread)


def _compressed_inputs(inputs: Settings | None) -> str | None:
    if not inputs or inputs.get("num_bits", 8) >= DENSE.code_bits:
        return None
    kind, size = f"{_word(inputs.get('type')) or 'int'}{inputs.get('num_bits', 8)}", inputs.get("group_size") or 0
    span = size if size > 0 else _word(inputs.get("strategy")) or "tensor"
    return activations_name(_ELEMENTS.get(kind, kind), span, not inputs.get("dynamic"), inputs.get("symmetric", True))


def _quark(settings: Settings, names: Names) -> ModuleQuantization | None:
    by_name = (settings.get("layer_quant_config") or {}).items()
    own = (layer for pattern, layer in by_name if any(fnmatchcase(name, pattern) for name in names))
    layer = next(own, (settings.get("layer_type_quant_config") or {}).get("Linear") or settings["global_quant_config"])
    if not (weight := layer["weight"]):
        return None
    if isinstance(weight, list):
        raise unsupported("Quark's quantization in several steps")
    dtype, strategy, size = _word(weight["dtype"]), _word(weight.get("qscheme")), weight.get("group_size")
    scale_format, eight_bit = str(weight.get("scale_format")).lower(), {"fp8_e4m3": FP8, "int8": INT8}.get(dtype)
    kind, unread = f"Quark's {dtype} with group_size {size} and scale_format {scale_format}", ""
    if eight_bit and strategy == "per_block":
        scheme = replace(eight_bit, block=block_of("block_size", weight.get("block_size")))
    elif eight_bit and strategy == "per_tensor":
        scheme = replace(eight_bit, block=GRANULARITIES["tensor"])
    elif eight_bit:
        scheme, unread = eight_bit, "" if strategy == "per_channel" and not weight.get("ch_axis") else kind
    elif dtype == "fp4":
        scheme, unread = MXFP4, "" if (size, scale_format) == (32, "e8m0") else kind
    elif dtype in ("int4", "uint4"):
        scheme, unread = integers(4, size or -1, is_symmetric=False), kind
    else:
        raise unsupported(kind)
    # Its tensors are named and packed as ModelOpt's. Its pack_method "reorder" does not reorder these.
    return ModuleQuantization("modelopt", scheme, _quark_inputs(layer.get("input_tensors")), unread)


def _quark_inputs(inputs: Settings | list[Settings] | None) -> str | None:
    if isinstance(inputs, list):  # in several steps, which no quantizer of ours models
        return "+".join(str(_quark_inputs(step)) for step in inputs) or None
    if not inputs or (dtype := _word(inputs["dtype"])) in ("float16", "bfloat16"):
        return None
    span = {"per_group": inputs.get("group_size"), "per_channel": "token"}.get(_word(inputs.get("qscheme"))) or "tensor"
    is_symmetric = inputs.get("symmetric") is not False or "int" not in dtype
    return activations_name(_ELEMENTS.get(dtype, dtype), span, not inputs.get("is_dynamic"), is_symmetric)


def auto_round_entry(settings: Settings, names: Names) -> Settings | None:
    """extra_config lists a module by its name, by a pattern, or by a module that holds it."""
    extra = settings.get("extra_config") or {}
    patterns = (key for key in extra if _AUTO_ROUND_PATTERN.search(key) and any(re.search(key, n) for n in names))
    key = next(chain((name for name in names if name in extra), patterns), None)
    return nearest_entry(extra, names) if key is None else extra[key]


def _auto_round(settings: Settings, names: Names) -> ModuleQuantization | None:
    """It stores the tensors of the writer that its packing_format names."""
    own = {field: value for field, value in (auto_round_entry(settings, names) or {}).items() if value is not None}
    settings = {"sym": True, "bits": 4, "group_size": 128, "data_type": "int", **settings, **own}
    data_type, bits = _word(settings["data_type"]), settings["bits"]
    if bits >= DENSE.code_bits:
        return None
    if scheme := {("mx_fp", 8): _MXFP8, ("mx_fp", 4): MXFP4, ("nv_fp", 4): NVFP4}.get((data_type[:5], bits)):
        declared = ModuleQuantization("compressed_tensors", scheme)
    elif data_type.startswith("fp") and bits == 8:
        declared = _fp8({"activation_scheme": "none", **settings}, names)
    elif data_type in ("int", "int_sym", "int_asym"):
        declared = _auto_round_integers(settings, names)
    else:
        raise unsupported(f"{bits}-bit weights of data_type {data_type!r}")
    return replace(declared, activations=_auto_round_inputs(settings)) if "act_bits" in settings else declared


def _auto_round_integers(settings: Settings, names: Names) -> ModuleQuantization:
    # Older versions name the packing in `backend`.
    given = (_word(settings.get(field)) for field in ("packing_format", "backend"))
    packing = next((name for name in given if name not in ("", "auto")), "auto_round:auto_gptq")
    if "awq" in packing:
        return _awq({**settings, "version": "gemm"}, names)
    version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
    declared = _gptq({**settings, "checkpoint_format": version}, names)
    unread = "" if packing.startswith(("auto_round", "gptq", "auto_gptq")) else f"packing_format {packing!r}"
    without_index = replace(declared.scheme, zero_bits=declared.scheme.code_bits)
    return replace(declared, unread=unread or declared.unread, sized_as=without_index)


def _auto_round_inputs(settings: Settings) -> str | None:
    if (bits := settings["act_bits"] or DENSE.code_bits) >= DENSE.code_bits:
        return None
    kind = f"{'fp' if 'fp' in _word(settings.get('act_data_type') or settings['data_type']) else 'int'}{bits}"
    size = settings["group_size"] if settings.get("act_group_size") is None else settings["act_group_size"]
    span = size[-1] if isinstance(size, list) else "tensor" if size == 0 else "token" if size == -1 else size
    is_symmetric = settings.get("act_sym") is not False or kind in _ELEMENTS
    return activations_name(_ELEMENTS.get(kind, kind), span, settings.get("act_dynamic") is False, is_symmetric)


def _bitsandbytes(settings: Settings, _: Names) -> ModuleQuantization:
    scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
    scheme = INT8 if settings.get("load_in_8bit") else replace(INT4, block=(1, 64), zero_bits=0, scale_bits=scale_bits)
    return ModuleQuantization("", scheme, unread="bitsandbytes")


class Writer(NamedTuple):
    read: Callable[[Settings, Names], ModuleQuantization | None]
    # Those of its config that are read, or that cannot change a linear layer, such as the calibration's.
    fields: str = ""


# GPTQModel, AutoGPTQ, AutoAWQ, optimum and auto-round write one another's methods, each with fields of its own.
_GPTQ_FIELDS = """
    sym desc_act format checkpoint_format pack_dtype dynamic lm_head activation backend zero_point w_bit q_group_size
    act_group_aware damp_percent damp_auto_increment static_groups true_sequential mse dataset tokenizer pad_token_id
    batch_size model_seqlen max_input_length cache_block_outputs block_name_to_quantize modules_in_block_to_quantize
    module_name_preceding_first_block model_name_or_path model_file_base_name use_cuda_fp16 use_exllama
    disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse
    autoround_version packing_format data_type extra_config scale_dtype quant_block_list to_quant_block_names
    act_bits act_data_type act_dynamic act_group_size act_sym static_kv_dtype static_kv_granularity
    static_attention_dtype static_attention_granularity amp iters lr minmax_lr nsamples n_samples seqlen train_bs
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input gradient_accumulate_steps
    low_gpu_mem_usage supported_types
"""
_FP8_FIELDS = """
    activation_scheme activation_scale_ub fmt scale_fmt expert_dtype weight_block_size weight_scale_method
    weight_scale_semantics weight_per_tensor act_per_tensor store_dtype
"""
_MODELOPT_FIELDS = """
    quant_algo quantized_layers config_groups has_zero_point pre_quant_scale kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_deployment_supported
"""
_PAROQUANT_FIELDS = _GPTQ_FIELDS + "krot mxfp4_block scale_rule rotations"
_BITSANDBYTES_FIELDS = """
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
    bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
    llm_int8_skip_modules llm_int8_threshold
"""
_COMPRESSED_TENSORS_FIELDS = """
    config_groups format quantization_status global_compression_ratio sparsity_config moe_sparsity_config
    transform_config run_compressed use_optimized_inference
"""
_QUARK_FIELDS = """
    global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config kv_cache_post_rope
    softmax_quant_spec algo_config export quant_mode pack_method
"""

# By quant_method.
WRITERS = {
    "auto-round": Writer(_auto_round, _GPTQ_FIELDS + _FP8_FIELDS),
    "awq": Writer(_awq, _GPTQ_FIELDS),
    "bitsandbytes": Writer(_bitsandbytes, _BITSANDBYTES_FIELDS),
    "compressed-tensors": Writer(_compressed_tensors, _COMPRESSED_TENSORS_FIELDS + _GPTQ_FIELDS),
    "fbgemm_fp8": Writer(_fp8, _FP8_FIELDS),
    "fp8": Writer(_fp8, _GPTQ_FIELDS + _FP8_FIELDS),
    "gptq": Writer(_gptq, _GPTQ_FIELDS),
    "modelopt": Writer(_modelopt, _MODELOPT_FIELDS),
    "mxfp4": Writer(lambda _, names: ModuleQuantization("gpt_oss", MXFP4) if is_expert(names) else None),
    "paroquant": Writer(_paroquant, _PAROQUANT_FIELDS),
    "paroquant_mxfp4": Writer(_paroquant, _PAROQUANT_FIELDS),
    OWN_INT8: Writer(lambda settings, names: ModuleQuantization("own_int8", INT8, "int8/token")),
    "quark": Writer(_quark, _QUARK_FIELDS),
}
