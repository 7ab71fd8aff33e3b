"""The rarer ways in which writers store codes and scales."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from quantbench.checkpoints.model import open_model
from support.checkpoint_refusal import refusal
from support.one_layer import CODES, E4M3, K, N, in_groups, is_golden, one_layer, pack_words, read, some_scales, spread
from support.samples import (
    DOWN_PROJ,
    GOLDEN,
    ROOT,
    random_weight,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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
