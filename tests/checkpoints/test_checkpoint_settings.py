"""Each setting that writers use is read, and one that we do not know is never ignored."""

import pytest

from quantbench import open_checkpoint
from quantbench.checkpoints.model import open_model
from support.checkpoint_refusal import refusal
from support.one_layer import in_groups, is_golden
from support.samples import (
    DOWN_PROJ,
    edited_golden,
    write_json,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_settings(name, folder, **change):
    return edited_golden(name, folder / "m", lambda config: config["quantization_config"].update(change))


OWN = {"bits": 4, "group_size": 128, "sym": False}
OTHERS = {"bits": 8, "group_size": 32, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "format": None, "checkpoint_format": None, "iters": 1000}
FUSED = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input", "inverse": True}]}
ONLINE = {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj$"], "location": "input"}]}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gptq_v1_asym", OTHERS | {"dynamic": {r"+:.*\.1\..*": {}, r"+:.*\.0\..*down": OWN, ".*": OTHERS}}),
        ("gptq_v1_asym", {"dynamic": {"-:.*attn.*": {}, "down_proj": OTHERS}}),  # a pattern matches from the start
        ("awq_gemm", {"group_size": 32, "dynamic": {".*mlp": {"group_size": 128}}}),
        ("gptq_v1_sym", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v1_asym", AUTO_ROUND | {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        ("gptq_v2_asym", AUTO_ROUND | {"packing_format": "auto_round"}),
        ("gptq_v2_asym", AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}),
        ("gptq_v1_asym", AUTO_ROUND | OTHERS | {"extra_config": {".*proj": OTHERS, DOWN_PROJ: OWN}}),
        ("gptq_v1_asym", AUTO_ROUND | OTHERS | {"extra_config": {r"mlp\.down": OWN}}),
        ("awq_gemm", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("modelopt_nvfp4", {"quant_method": "modelopt_fp4"}),
        ("paroquant_int4", {"format": "paroquant", "checkpoint_format": "paroquant", "zero_point": True}),
        ("ct_int4_sym", {"transform_config": {"config_groups": {"R1": FUSED}}}),
        ("ct_int4_sym", {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
        ("gptq_v1_sym", {"is_marlin_format": False, "damp_percent": 0.1, "novel_scale": None}),
    ],
)
def test_other_ways_to_say_the_same(tmp_path, name, change):
    assert is_golden(with_settings(name, tmp_path, **change), name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt_nvfp4", {"quant_method": "modelopt_fp4"}),
        ("modelopt_fp8", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}),
        ("ct_nvfp4", {"quant_method": "auto-round", "bits": 4, "data_type": "nv_fp"}),
        ("ct_mxfp4", {"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}),
    ],
)
def test_the_shortest_configs(tmp_path, name, settings):
    folder = edited_golden(name, tmp_path / "m", lambda config: config.update(quantization_config=settings))
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    assert is_golden(folder, name)


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_older_compression_config(tmp_path, is_nested):
    def rename(config):
        settings = config.pop("quantization_config")
        config["compression_config"] = {"quantization_config": settings} if is_nested else settings

    assert is_golden(edited_golden("ct_int4_asym", tmp_path / "m", rename), "ct_int4_asym")


def test_the_side_file_supplies_what_transformers_dropped(tmp_path):
    folder = with_settings("gptq_v1_asym", tmp_path, group_size=32)
    write_json(folder / "quantize_config.json", {"dynamic": {".*down": {"group_size": 128}}})
    assert is_golden(folder, "gptq_v1_asym")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("ct_int4_sym", {"transform_config": {"config_groups": {"R4": ONLINE}}}, "online Hadamard rotations"),
        ("ct_int4_sym", {"transform_config": {"u": ONLINE}}, "a transform_config of a form"),
        ("ct_int4_sym", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored sparse"),
        ("gptq_v1_sym", {"rotation": "hadamard"}, "online Hadamard rotations (its rotation)"),
        ("mxfp4_quark", {"algo_config": [{"name": "rotation", "r4": True}]}, "online Hadamard rotations"),
        ("gptq_v1_sym", {"dynamic": {"+:.*down": {"bits": 8}}}, "uses 8-bit weights"),
        ("gptq_v1_sym", {"dynamic": {".*": {}, "-:.*down": {}}}, "'-:.*down' leaves it out"),
        ("gptq_v1_sym", {"dynamic": {"(": {}}}, "malformed field"),
        ("gptq_v1_sym", {"checkpoint_format": "marlin"}, "shuffled for Marlin"),
        ("hf_fp8_block", {"weight_scale_semantics": "log"}, "weight_scale_semantics 'log'"),
        ("hf_fp8_block", {"weight_scale_method": "column"}, "weight_scale_method 'column'"),
        ("hf_fp8_block", {"scale_fmt": "ue5m3"}, "scale_fmt 'ue5m3'"),
        ("hf_fp8_block", {"exponent_bias": 0}, "has exponent_bias, which quantbench does not know"),
        ("gptq_v1_sym", {"dynamic": {".*": {"zero_shift": 1}}}, "has dynamic..*.zero_shift"),
        ("ct_int4_sym", in_groups(type="int", num_bits=4, codebook=[1]), "has config_groups.g.weights.codebook"),
    ],
)
def test_what_would_be_read_wrongly_is_refused_with_its_cause(tmp_path, name, change, cause):
    assert cause in refusal(with_settings(name, tmp_path, **change))


@pytest.mark.parametrize("field", ["recipe_author", "package_version", "calibration_block_size"])
def test_any_other_unknown_field_is_named_in_a_warning(tmp_path, field):
    folder = with_settings("awq_gemm", tmp_path, **{field: "some"})
    with pytest.warns(UserWarning, match=f"does not know the field {field}"):
        assert is_golden(folder, "awq_gemm")
    assert field in open_model(str(folder)).notes()[0]


def test_the_fields_of_qwens_fp8_exports_are_known(tmp_path):
    folder = with_settings("hf_fp8_block", tmp_path, weight_per_tensor=False, act_per_tensor=False, store_dtype="fp8")
    assert not open_checkpoint(folder).warnings
