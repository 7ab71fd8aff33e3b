"""Checkpoints that the makers' libraries wrote decode to what those libraries decode them to."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import quantbench
from quantbench.formats.encoding import encode_part
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear, Part
from quantbench.formats.mxfp4 import Mxfp4Weight
from quantbench.formats.schemes import MXFP4, MXFP4_RULES, choose_scheme
from quantbench.kernels.ort.linear import nbits4_initializers
from support.samples import DOWN_PROJ, GOLDEN, edited_golden, expected_of, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*gptq_v1_zero_wrap.* are ambiguous")

CHECKPOINTS = sorted(p.name for p in GOLDEN.iterdir() if p.is_dir() and not p.name.startswith(("mxfp4_torchao", "ort")))


def open_golden(name):
    with safe_open(GOLDEN / name / "expected.safetensors", "pt") as file:
        return quantbench.open_checkpoint(GOLDEN / name).linear(file.metadata()["module"])


def test_all_26_checkpoints_are_here():
    assert len(CHECKPOINTS) == 26


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_decodes_to_the_makers_values(name):
    layer, expected = open_golden(name), expected_of(name)
    torch.testing.assert_close(layer.dequantize(), expected["dequantized"], rtol=1e-6, atol=0)
    assert relative_error(layer.reference(expected["x"]), expected["y"]) < 1e-6


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_two_ranks_hold_the_halves_of_the_makers_values(name):
    layer, whole = open_golden(name), expected_of(name)["dequantized"]
    is_block = "block" in name
    for dim, axis in enumerate(["column", "row"]):
        if is_block and whole.shape[dim] % 256:
            with pytest.raises(quantbench.InputError, match=r"multiple of 128.*World sizes that work: 1$"):
                layer.shard(axis, rank=0, world=2)
            continue
        for rank, half in enumerate(whole.chunk(2, dim)):
            torch.testing.assert_close(layer.shard(axis, rank=rank, world=2).dequantize(), half, rtol=1e-6, atol=0)


# From each writer's preset. The others leave x in float.
DECLARED_ACTIVATIONS = {
    **dict.fromkeys(["ct_fp8_block", "ct_fp8_block_ragged", "hf_fp8_block"], "e4m3/128"),
    **dict.fromkeys(["ct_fp8_channel", "modelopt_fp8_channel"], "e4m3/token"),
    **dict.fromkeys(["ct_fp8_tensor", "modelopt_fp8"], "e4m3/static"),
    **dict.fromkeys(["ct_mxfp4", "modelopt_mxfp4", "mxfp4_quark"], "mxfp4"),
    **dict.fromkeys(["ct_nvfp4", "modelopt_nvfp4", "modelopt_mixed_full"], "nvfp4"),
    "ct_int8_w8a8": "int8/token",
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_layer_says_how_its_checkpoint_quantizes_x(name):
    layer, x = open_golden(name).copy(), expected_of(name)["x"]
    assert layer.activations == DECLARED_ACTIVATIONS.get(name)
    assert (layer.parts[0].weight.input_scale is not None) == (layer.activations in ("e4m3/static", "nvfp4"))
    assert torch.equal(layer.reference(x, layer.activations), layer.reference(x)) == (layer.activations is None)


def test_mixed_precision_reads_each_module_in_its_own_format():
    checkpoint = quantbench.open_checkpoint(GOLDEN / "modelopt_mixed_full")
    head = checkpoint.linear("lm_head")
    assert (head.format, checkpoint.linear(DOWN_PROJ).format) == ("fp8", "nvfp4")
    expected = expected_of("modelopt_mixed_full")["lm_head.dequantized"]
    torch.testing.assert_close(head.dequantize(), expected, rtol=1e-6, atol=0)


def test_one_gpt_oss_expert_is_its_slice_of_the_stack():
    layer = quantbench.open_checkpoint(GOLDEN / "mxfp4_gpt_oss").linear("model.layers.0.mlp.experts.1.down_proj")
    assert torch.equal(layer.dequantize(), expected_of("mxfp4_gpt_oss")["dequantized"][32:])


@pytest.mark.parametrize("name", ["paroquant_int4", "paroquant_mxfp4"])
def test_rotation_matches(name):
    expected = expected_of(name)
    assert relative_error(open_golden(name).parts[0].rotation.apply(expected["x"]), expected["x_rotated"]) < 1e-6


def test_undoing_the_rotation_recovers_the_float_weight():
    part, source = open_golden("paroquant_int4").parts[0], expected_of("paroquant_int4")["source"]
    assert relative_error(part.weight.decode(), source) > 1
    assert relative_error(part.rotation.undo_on_weight(part.weight.decode()), source) < 0.15


def test_global_scales_of_compressed_tensors_become_multipliers():
    stored = load_file(GOLDEN / "ct_nvfp4" / "model.safetensors")[f"{DOWN_PROJ}.input_global_scale"]
    assert float(open_golden("ct_nvfp4").parts[0].weight.input_scale * stored) == pytest.approx(1)


def test_symmetric_gptq_under_the_wrong_version_label_still_decodes(tmp_path):
    def relabel(config):
        config["quantization_config"] |= {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}

    layer = quantbench.open_checkpoint(edited_golden("gptq_v1_sym", tmp_path / "m", relabel)).linear(DOWN_PROJ)
    assert torch.equal(layer.dequantize(), expected_of("gptq_v1_sym")["dequantized"])


@pytest.mark.parametrize("rule", MXFP4_RULES)
def test_mxfp4_encoder_matches_torchao(rule):
    stored = load_file(GOLDEN / f"mxfp4_torchao_{rule}" / "model.safetensors")
    theirs = Mxfp4Weight(scheme=MXFP4, codes=stored[f"{DOWN_PROJ}.weight"], scales=stored[f"{DOWN_PROJ}.weight_scale"])
    ours = encode_part(expected_of(f"mxfp4_torchao_{rule}")["source"], choose_scheme(f"mxfp4:{rule}", 512)).weight
    assert torch.equal(ours.scales, theirs.scales)
    assert torch.equal(ours.decode(), theirs.decode())


def test_nvfp4_encoder_matches_modelopt():
    expected = expected_of("modelopt_nvfp4")
    ours = encode_part(expected["source"], choose_scheme("nvfp4", 512)).weight
    torch.testing.assert_close(ours.decode(), expected["dequantized"], rtol=1e-6, atol=0)


def test_fp8_encoder_takes_modelopts_scale_and_is_no_further_from_the_source():
    expected = expected_of("modelopt_fp8")
    ours = encode_part(expected["source"], choose_scheme("fp8:tensor", 512)).weight
    torch.testing.assert_close(ours.scales, open_golden("modelopt_fp8").parts[0].weight.scales, rtol=1e-6, atol=0)
    errors = [(decoded - expected["source"]).abs() for decoded in (ours.decode(), expected["dequantized"])]
    assert (errors[0] <= errors[1] + 1e-7).all()


@pytest.mark.parametrize("kind", ["sym", "asym"])
def test_ort_kernel_packs_as_orts_own_quantizer_does(kind):
    stored = {
        name.rpartition("weight_")[2]: t
        for name, t in load_file(GOLDEN / f"ort_nbits_{kind}/model.safetensors").items()
    }
    zeros = stored.get("zero_points", torch.full((64, 8), 0x88, dtype=torch.uint8))
    weight = Int4Weight(
        scheme=choose_scheme("int4:g32" + ":sym" * (kind == "sym"), 512),
        codes=stored["Q4"].flatten(1),
        scales=stored["scales"],
        zeros=torch.stack([zeros & 15, zeros >> 4], dim=-1).flatten(1),
    )
    torch.testing.assert_close(weight.decode(), expected_of(f"ort_nbits_{kind}")["dequantized"], rtol=0, atol=1e-7)
    ours = nbits4_initializers(Linear((Part(weight),)))
    assert torch.equal(ours["B"], stored["Q4"])
    assert torch.equal(ours["zeros"], zeros) if kind == "asym" else "zeros" not in ours
