"""`plan` sizes from a config alone what the suite finds in the tensors."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from quantbench import open_checkpoint
from quantbench.checkpoints.quantization.reader import QuantizationConfig
from quantbench.models.capacity.sources import open_source
from support.samples import (
    DOWN_PROJ,
    GOLDEN,
    TINY_DEEPSEEK_V4,
    TINY_LLAMA,
    expected_of,
    relative_error,
    write_checkpoint,
    write_json,
)
from support.serving_support import parsed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUANTIZED = sorted(path.parent.name for path in GOLDEN.glob("*/config.json") if "quant_method" in path.read_text())
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def plans_reader(folder):
    source = open_source(str(folder / "config.json"))
    return QuantizationConfig(source.quantization, source.config)


def saved_bits(folder, fields):
    config = write_json(folder / "config.json", fields)
    stored, plain = parsed("plan", "--config", config, "--weights=stored,bf16", "--kv=bf16")["rows"]
    return 8 * (plain["weights_bytes"] - stored["weights_bytes"])


@pytest.mark.parametrize("name", QUANTIZED)
def test_plan_and_the_suite_agree_on_every_golden_checkpoint(name):
    checkpoint, reader = open_checkpoint(GOLDEN / name), plans_reader(GOLDEN / name)
    weights = (
        re.fullmatch(r"(.*(?:_proj|lm_head))[._](?:q?weight|weight_packed|blocks)", tensor)
        for tensor in checkpoint.store.tensors
    )
    modules = [match[1] for match in weights if match]
    assert modules
    for module in modules:
        stored, declared = checkpoint.describe(module), reader.of(module)
        assert (declared.scheme.label, declared.activations) == (stored.scheme.label, stored.activations)
        # No config gives the width of its scales, and a plan leaves out those of x, a bias and a stored shape.
        tensors = (info for tensor, info in checkpoint.store.tensors.items() if re.match(rf"{module}[._]", tensor))
        assert declared.stored_bits(*stored.shape) / 8 == pytest.approx(sum(info.nbytes for info in tensors), rel=0.01)


@pytest.mark.parametrize(
    "pattern", ["(up|down)_proj", "[d]own_proj", "downs?_proj", "^model.layers.0", "mlp", DOWN_PROJ]
)
def test_an_auto_round_pattern_means_the_same_to_both(tmp_path, pattern):
    settings = {
        "quant_method": "auto-round",
        "bits": 4,
        "group_size": 32,
        "extra_config": {pattern: {"group_size": 128}},
    }
    tensors = load_file(GOLDEN / "gptq_v1_sym" / "model.safetensors")
    folder = write_checkpoint(tmp_path, TINY_LLAMA | {"quantization_config": settings}, tensors)
    assert open_checkpoint(folder).describe(DOWN_PROJ).scheme.label == "int4:g128:sym"
    assert plans_reader(folder).of(DOWN_PROJ).scheme.label == "int4:g128:sym"
    assert plans_reader(folder).of("model.layers.1.self_attn.o_proj").scheme.label == "int4:g32:sym"


GEMMA4 = EXPERTS | {"model_type": "gemma4_text", "enable_moe_block": True, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("fields", "ignore", "projections"),
    [
        (GEMMA4, "model.language_model.layers.*.mlp*", 3),
        (GEMMA4, "*.experts", 0),
        (EXPERTS | {"model_type": "qwen3_moe"}, "*block_sparse_moe*", 3),
        (EXPERTS | {"model_type": "qwen3_moe"}, "re:.*\\.w[123]$", 3),
        (EXPERTS | {"model_type": "qwen3_moe"}, "mlp.experts.gate_up_proj", 1),
        (EXPERTS | {"model_type": "qwen3_moe"}, "re:.*up_proj", 2),
        (EXPERTS | {"model_type": "mixtral"}, "re:.*\\.w2$", 2),
        (EXPERTS | {"model_type": "mixtral"}, "*mlp.experts.down_proj", 2),
    ],
)
def test_a_pattern_matches_only_the_names_that_a_family_uses(tmp_path, fields, ignore, projections):
    settings = NVFP4 | {"ignore": ["lm_head", "*self_attn*", ignore]}
    if not projections:
        settings["ignore"].append("mlp")
    saved = saved_bits(tmp_path, TINY_LLAMA | fields | {"quantization_config": settings})
    assert saved == 3 * 4 * projections * (128 * 256 * 11.5 - 32)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
REQUANTIZED = FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}
REQUANTIZED |= {"ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head"]}
IN_LAYER_0 = {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}}


@pytest.mark.parametrize(("listed", "layers"), [({}, 3), (IN_LAYER_0, 1)])
def test_nvfp4_experts_in_an_fp8_model_cost_a_quarter_bit_more_than_mxfp4(tmp_path, listed, layers):
    fields = TINY_DEEPSEEK_V4 | {"expert_dtype": "fp4", "moe_intermediate_size": 128}
    plain, mixed = (saved_bits(tmp_path, fields | {"quantization_config": s}) for s in (FP8, REQUANTIZED | listed))
    assert plain - mixed == layers * 4 * 3 * (128 * 256 * 0.25 + 32)
    assert "may be wrong" not in json.dumps(parsed("plan", "--config", tmp_path / "config.json"))


def test_the_suite_reads_nvfp4_experts_in_an_fp8_model(tmp_path):
    homes = {
        "layers.0.ffn.experts.3.w2": ("modelopt_nvfp4", "nvfp4"),
        "layers.0.attn.wo_b": ("hf_fp8_block", "e4m3/128:ue8m0"),
    }
    tensors = {
        tensor.replace(DOWN_PROJ, module): values
        for module, (golden, _) in homes.items()
        for tensor, values in load_file(GOLDEN / golden / "model.safetensors").items()
    }
    fields = TINY_DEEPSEEK_V4 | {"expert_dtype": "fp4", "quantization_config": REQUANTIZED | IN_LAYER_0}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, fields, tensors))
    for module, (golden, activations) in homes.items():
        layer = checkpoint.linear(module)
        assert relative_error(layer.dequantize(), expected_of(golden)["dequantized"]) < 1e-6
        assert layer.activations == plans_reader(tmp_path).of(module).activations == activations


def compressed(**inputs):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}}


def quark(**inputs):
    layer = {"weight": {"dtype": "int8", "qscheme": "per_tensor"}, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": layer}


AUTO_ROUND = {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "act_bits": 8}


@pytest.mark.parametrize(
    ("settings", "activations"),
    [
        (compressed(type="int", num_bits=8, strategy="tensor", dynamic=False), "int8/static"),
        (compressed(type="int", num_bits=8, strategy="token", dynamic=True, symmetric=False), "int8/token:asym"),
        (compressed(type="float", num_bits=8, strategy="group", group_size=32, dynamic=True), "e4m3/32:ue8m0"),
        (quark(dtype="int8", qscheme="per_channel", is_dynamic=True, symmetric=True), "int8/token"),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor", is_dynamic=False), "e4m3/static"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "e4m3/static"),
        ({"quant_method": "fp8", "weight_scale_method": "row"}, None),
        ({"quant_method": "fbgemm_fp8"}, "e4m3/token"),
        (AUTO_ROUND | {"act_group_size": 0, "act_dynamic": False}, "e4m3/static"),
        (AUTO_ROUND | {"act_group_size": -1}, "e4m3/token"),
        (AUTO_ROUND | {"act_bits": 16}, None),
        ({"quant_method": "auto-round", "bits": 8, "data_type": "fp"}, None),
        (NVFP4 | {"quant_algo": "W4A16_NVFP4"}, None),
    ],
)
def test_each_writers_words_for_the_quantization_of_x(tmp_path, settings, activations):
    write_json(tmp_path / "config.json", TINY_LLAMA | {"quantization_config": settings})
    assert plans_reader(tmp_path).of(DOWN_PROJ).activations == activations


def test_a_static_scale_comes_with_weights_of_any_format(tmp_path):
    tensors = load_file(GOLDEN / "modelopt_mxfp4" / "model.safetensors")
    tensors[f"{DOWN_PROJ}.input_scale"] = torch.tensor(0.25)
    settings = NVFP4 | {"quant_algo": "W4A8_MXFP4_FP8"}
    layer = open_checkpoint(write_checkpoint(tmp_path, {"quantization_config": settings}, tensors)).linear(DOWN_PROJ)
    assert (layer.activations, layer.parts[0].weight.input_scale) == ("e4m3/static", 0.25)
