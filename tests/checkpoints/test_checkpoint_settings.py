"""Each setting that writers use is read, and one that we do not know is never ignored."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantbench import open_checkpoint
from quantbench.checkpoints.model import open_model
from quantbench.checkpoints.safetensors_file import read_header, read_tensor
from support.checkpoint_refusal import refusal
from support.samples import (
    DOWN_PROJ,
    GOLDEN,
    ROOT,
    TINY_LLAMA,
    edited_golden,
    expected_of,
    random_weight,
    relative_error,
    write_checkpoint,
    write_json,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N, K = 256, 512
CODES = torch.randint(-128, 128, (N, K), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
E4M3 = (CODES / 8).to(torch.float8_e4m3fn)


def one_layer(folder, settings, **tensors):
    named = {f"{DOWN_PROJ}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return write_checkpoint(folder, TINY_LLAMA | {"quantization_config": settings}, named)


def with_settings(name, folder, **change):
    return edited_golden(name, folder / "m", lambda config: config["quantization_config"].update(change))


def read(folder):
    return open_checkpoint(folder).linear(DOWN_PROJ)


def is_golden(folder, name):
    return relative_error(read(folder).dequantize(), expected_of(name)["dequantized"]) < 1e-6


def spread(scales, shape=(N, K)):
    """One for each block -> one for each weight"""
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    return scales.repeat_interleave(shape[0] // len(scales), 0).repeat_interleave(shape[1] // scales.shape[1], 1)


def some_scales(*shape):
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("method", "shape"), [("tensor", ()), ("row", (N,)), ("block", (2, 8))])
def test_gptqmodels_fp8_scales_divide(tmp_path, method, shape):
    settings = {"quant_method": "fp8", "weight_scale_method": method, "weight_scale_semantics": "inverse"}
    settings["weight_block_size"] = [128, 64] if method == "block" else None
    scales = 5000 * some_scales(*shape)
    layer = read(one_layer(tmp_path, settings, weight=E4M3, weight_scale_inv=scales))
    assert relative_error(layer.dequantize(), E4M3.float() / spread(scales)) < 1e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize("name", ["weight_scale_inv", "scale"])
def test_ue8m0_scales_are_powers_of_two(tmp_path, dtype, name):
    exponents = torch.arange(-10, -2).view(2, 4)
    stored = (2.0**exponents) if dtype == torch.float32 else (exponents + 127).to(torch.uint8).view(dtype)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    layer = read(one_layer(tmp_path, settings, weight=E4M3, **{name: stored}))
    assert torch.equal(layer.dequantize(), E4M3.float() * spread(2.0**exponents))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_fp4_experts_in_an_fp8_checkpoint_are_mxfp4(tmp_path, dtype):
    stored = load_file(GOLDEN / "mxfp4_quark" / "model.safetensors")
    weight, scale = stored[f"{DOWN_PROJ}.weight"].view(dtype), stored[f"{DOWN_PROJ}.weight_scale"]
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    assert is_golden(
        one_layer(tmp_path, settings, weight=weight, scale=scale.view(torch.float8_e8m0fnu)), "mxfp4_quark"
    )


def in_groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("settings", "codes", "shape"),
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, E4M3, (N, 1)),
        ({"quant_method": "auto-round", "bits": 8, "data_type": "fp", "group_size": -1}, E4M3, (N, 1)),
        ({"quant_method": "modelopt", "quant_algo": "W8A16"}, CODES, (N,)),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor"), E4M3, ()),
        (quark(dtype="int8", qscheme="per_channel", ch_axis=0), CODES, (N,)),
        (in_groups(type="float", num_bits=8, strategy="group", group_size=32), E4M3, (N, 16)),
        (in_groups(type="int", num_bits=8, group_size=128), CODES, (N, 4)),
    ],
)
def test_eight_bits_from_other_writers(tmp_path, settings, codes, shape):
    layer = read(one_layer(tmp_path, settings, weight=codes, weight_scale=some_scales(*shape)))
    assert torch.equal(layer.dequantize(), codes.float() * spread(some_scales(*shape)))


def pack_words(values, bits):
    """[R, C] -> int32 [R, C * bits / 32], the first value lowest"""
    return (values.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def test_packed_int8_holds_its_value_plus_128(tmp_path):
    settings, scales = in_groups(type="int", num_bits=8, strategy="channel"), some_scales(N, 1)
    layer = read(one_layer(tmp_path, settings, weight_packed=pack_words(CODES.long() + 128, 8), weight_scale=scales))
    assert torch.equal(layer.dequantize(), CODES * scales)


def test_modelopts_awq_is_signed_int4_after_a_scale_on_x(tmp_path):
    codes, scales, factors = CODES >> 4, some_scales(N, 4), some_scales(K)
    packed = ((codes[0::2] & 15) | codes[1::2] << 4).view(torch.uint8)
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "pre_quant_scale": True}
    layer = read(one_layer(tmp_path, settings, weight=packed, weight_scale=scales, pre_quant_scale=factors))
    x = random_weight(3, K).double()
    expected = x * factors @ (codes * spread(scales)).double().T
    assert layer.format == "int4"
    assert relative_error(layer.reference(x), expected) < 1e-12
    halves = sum(layer.shard("row", rank, 2).reference(half) for rank, half in enumerate(x.chunk(2, 1)))
    assert relative_error(halves, expected) < 1e-12


def gptq_v1(folder, stored_zeros, **settings):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, **settings}
    qweight = pack_words(CODES & 15, 4).T
    return one_layer(folder, settings, qweight=qweight, qzeros=stored_zeros, scales=torch.ones(4, N).half())


@pytest.mark.parametrize("is_gptqmodel", [False, True])
def test_a_zero_point_of_zero_wraps_as_its_writer_wrapped_it_and_is_warned_of(tmp_path, is_gptqmodel):
    zeros = CODES[:4, :N].long() & 15
    stored = pack_words(zeros, 4) - 0x11111111 if is_gptqmodel else pack_words((zeros - 1) & 15, 4)
    folder = gptq_v1(tmp_path, stored, meta={"quantizer": ["gptqmodel:2.2.0"] if is_gptqmodel else ["optimum:1.2"]})
    with pytest.warns(UserWarning, match="zero points of model.layers.0.mlp.down_proj are ambiguous") as warned:
        assert torch.equal(read(folder).dequantize(), ((CODES & 15) - spread(zeros.T)).float())
    assert open_model(str(folder)).notes() == [str(warned[0].message)]


def test_zero_points_above_zero_raise_no_doubt(tmp_path):
    zeros = (CODES[:4, :N].long() & 15).clamp(min=1)
    assert torch.equal(read(gptq_v1(tmp_path, pack_words(zeros - 1, 4))).parts[0].weight.zeros, zeros.T.byte())


def without_label(name, folder):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": "_sym" in name, "desc_act": "act" in name}
    return edited_golden(name, folder / "m", lambda config: config.update(quantization_config=settings))


@pytest.mark.parametrize("name", ["gptq_v1_asym", "gptq_v1_sym", "gptq_v1_desc_act"])
def test_gptq_v1_needs_no_label(tmp_path, name):
    assert is_golden(without_label(name, tmp_path), name)


def test_gptq_v2_without_a_label_is_told_by_its_weights(tmp_path):
    with pytest.warns(UserWarning, match="no checkpoint_format, and is read as gptq_v2"):
        assert is_golden(without_label("gptq_v2_asym", tmp_path), "gptq_v2_asym")


@pytest.mark.parametrize("zero_point", [3, 7, 11])
def test_unlabelled_gptq_whose_weights_show_no_version_is_refused(tmp_path, zero_point):
    zeros = torch.full((4, N), zero_point)  # the codes average 7.5
    assert "has no checkpoint_format" in refusal(gptq_v1(tmp_path, pack_words(zeros, 4)))
    assert read(gptq_v1(tmp_path, pack_words(zeros, 4), checkpoint_format="gptq_v2")).format == "int4"


def test_one_group_for_a_whole_row_can_be_copied_for_timing(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True}
    tensors = {"qweight": pack_words(CODES & 15, 4).T, "qzeros": pack_words(torch.full((1, N), 7), 4)}
    weight = read(one_layer(tmp_path, settings, scales=some_scales(1, N), **tensors)).parts[0].weight
    assert torch.equal(weight.rolled(1, torch.device("cpu")).decode(), weight.decode().roll(1, 0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
def test_gptq_in_words_of_another_width(tmp_path, dtype):
    def repack(tensors):
        tensors[f"{DOWN_PROJ}.qweight"] = tensors[f"{DOWN_PROJ}.qweight"].T.contiguous().view(dtype).T
        tensors[f"{DOWN_PROJ}.qzeros"] = tensors[f"{DOWN_PROJ}.qzeros"].view(dtype)

    assert is_golden(edited_golden("gptq_v1_asym", tmp_path / "m", tensors=repack), "gptq_v1_asym")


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


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"svdquant_lora_a": torch.ones(4, K)}, "has a tensor svdquant_lora_a"),
        ({"weight_zero_point": torch.ones(1)}, "asymmetric fp8"),
        ({"weight": E4M3.view(torch.float8_e5m2)}, "FP8 weights in E5M2"),
    ],
)
def test_tensors_that_the_config_does_not_mention_count_too(tmp_path, tensors, cause):
    tensors = {"weight": E4M3, "weight_scale": torch.ones(1), **tensors}
    assert cause in refusal(one_layer(tmp_path, {"quant_method": "fp8"}, **tensors))


def test_a_float_module_may_have_any_other_tensor(tmp_path):
    folder = one_layer(tmp_path, {"quant_method": "fp8"}, weight=random_weight(N, K), expert_bias=torch.ones(N))
    assert read(folder).format == "dense"


def test_our_own_int8_output_is_a_checkpoint(tmp_path):
    scales, smoothing, x = some_scales(N), some_scales(K), random_weight(3, K).double()
    folder = one_layer(tmp_path, None, codes=CODES, scales=scales, smoothing=smoothing)
    (folder / "model.safetensors").rename(folder / "int8.safetensors")
    shutil.copy(ROOT / "fixtures" / "torch_int8" / "v1" / "quantbench.json", folder)
    assert relative_error(read(folder).reference(x), x * smoothing @ (CODES * scales[:, None]).double().T) < 1e-12

    model = open_model(str(folder))
    (site,) = (site for site in model.sites if not site.is_absent)
    assert (site.stored.label, model.load(site, "int8", 0, 2)[0].parts[0].rotation) == ("int8:channel", None)
    assert "multiplied by smoothing" in model.notes()[0]


def test_tensors_are_read_as_the_library_reads_them(tmp_path):
    tensors = {str(dtype): CODES.view(dtype).clone() for dtype in (torch.bfloat16, torch.int64, torch.float8_e4m3fn)}
    save_file(tensors | {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}, path := tmp_path / "a.safetensors")
    for (name, info), expected in zip(sorted(read_header(path).items()), sorted(load_file(path).items()), strict=True):
        found, expected = read_tensor(path, name, info), expected[1]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(found.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
    assert torch.equal(read_tensor(path, "", read_header(path)["torch.int64"], 7), CODES[7].view(torch.int64))


def test_a_file_larger_than_memory_is_read_a_tensor_at_a_time(tmp_path):
    weight, hole = random_weight(N, K), 2**38
    entries = {
        "huge": {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]},
        f"{DOWN_PROJ}.weight": {"dtype": "F32", "shape": [N, K], "data_offsets": [hole, hole + weight.nbytes]},
    }
    header = json.dumps(entries).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(hole, 1)
        file.write(weight.numpy().tobytes())
    limits, used = resource.getrlimit(resource.RLIMIT_AS), int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (used * resource.getpagesize() + 2**32, limits[1]))
    try:
        assert torch.equal(read(tmp_path).dequantize(), weight)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        (tmp_path / "model.safetensors").unlink()
