"""Opening checkpoints as people keep them, and refusing broken ones in one line."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantbench import InputError, open_checkpoint
from quantbench.checkpoints.model import open_model
from quantbench.checkpoints.store import TensorStore
from support.checkpoint_refusal import refusal
from support.samples import (
    DOWN_PROJ,
    GOLDEN,
    TINY_HYBRID,
    TINY_LLAMA,
    edited_golden,
    expected_of,
    hybrid_shapes,
    llama_weights,
    random_weight,
    write_checkpoint,
    write_json,
)

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_sharded(folder, with_index):
    weights = llama_weights()
    homes = {name: SHARDS[i % 2] for i, name in enumerate(weights)}
    write_json(folder / "config.json", TINY_LLAMA)
    for shard in SHARDS:
        save_file({name: weights[name] for name in weights if homes[name] == shard}, folder / shard)
    if with_index:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return weights


@pytest.mark.parametrize("with_index", [True, False])
def test_parts_merge_across_shards_and_only_they_are_loaded(tmp_path, monkeypatch, with_index):
    weights, loaded, load = write_sharded(tmp_path, with_index), [], TensorStore.load
    monkeypatch.setattr(TensorStore, "load", lambda self, name, expert: loaded.append(name) or load(self, name))
    names = [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up")]
    checkpoint = open_checkpoint(tmp_path)
    assert loaded == []
    assert torch.equal(
        checkpoint.linear(*names).dequantize(), torch.cat([weights[f"{n}.weight"] for n in names]).float()
    )
    assert loaded == [f"{name}.weight" for name in names]


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, with_index):
    write_sharded(tmp_path, with_index)
    (tmp_path / SHARDS[1]).unlink()
    assert f"shard {SHARDS[1]} is missing" in refusal(tmp_path)


def test_one_file_opens_with_the_config_beside_it():
    layer = open_checkpoint(str(GOLDEN / "awq_gemm" / "model.safetensors")).linear(DOWN_PROJ)
    assert torch.equal(layer.dequantize(), expected_of("awq_gemm")["dequantized"])


def test_a_config_with_a_bom_crlf_and_capitals_reads_like_a_clean_one(tmp_path):
    config = edited_golden("awq_gemm", tmp_path / "m") / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2).replace('"awq"', '"AWQ"').replace('"gemm"', '"GEMM"')
    config.write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    layer = open_checkpoint(config.parent).linear(DOWN_PROJ)
    assert torch.equal(layer.dequantize(), expected_of("awq_gemm")["dequantized"])


def test_modelopt_settings_may_stand_only_in_their_side_file(tmp_path):
    folder = edited_golden("modelopt_nvfp4", tmp_path / "m", lambda config: config.pop("quantization_config"))
    assert open_checkpoint(folder).linear(DOWN_PROJ).format == "nvfp4"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_gets_one_line(tmp_path, damage, message):
    weights = edited_golden("awq_gemm", tmp_path / "m") / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    assert message in refusal(weights.parent)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq_gemm", {"quant_method": "bitsandbytes"}, "unknown quant_method 'bitsandbytes'"),
        ("awq_gemm", {"group_size": 64}, "stores scales as F16 [4, 64], not as BF16 [8, 64], which contradicts"),
        ("awq_gemm", {"group_size": "128"}, "positive whole number"),
        ("awq_gemm", {"quant_method": "gptq"}, "contradicts the config"),
        ("awq_gemm", {"version": "gemv"}, "does not read"),
        ("gptq_v1_sym", {"bits": 8}, "8-bit weights"),
        ("gptq_v1_asym", {"sym": True}, "asymmetric zero points under sym=true"),
        ("gptq_v1_desc_act", {"desc_act": False}, "act-order g_idx"),
        ("hf_fp8_block", {"weight_block_size": [64, 64]}, "contradicts the config"),
        ("ct_int4_sym", {"config_groups": None}, "in none of the config_groups"),
        ("ct_int4_sym", {"config_groups": {"g": {"weights": {"num_bits": 4}}}}, "missing or malformed field"),
        ("modelopt_nvfp4", {"quant_algo": "FP8"}, "stores weight as U8"),
        ("modelopt_nvfp4", {"quant_algo": "INT4_AWQ"}, "quant_algo INT4_AWQ"),
        ("paroquant_int4", {"krot": 4}, "stores theta as F16 [8, 256]"),
        ("paroquant_mxfp4", {"group_size": 64}, "no permutation"),
    ],
)
def test_a_config_that_contradicts_its_tensors_gets_one_line(tmp_path, name, change, message):
    folder = edited_golden(name, tmp_path / "m", lambda config: config["quantization_config"].update(change))
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("paroquant_int4", "pairs", 200, "no permutation of 0..127"),
        ("gptq_v1_desc_act", "g_idx", 4, "beyond its 4 groups"),
        ("awq_gemm", "scales", torch.nan, "NaN or infinity in scales"),
        ("mxfp4_quark", "weight_scale", 255, "NaN or infinity"),
        ("ct_nvfp4", "weight_global_scale", 0, "not a positive scale"),
    ],
)
def test_impossible_values_get_one_line(tmp_path, name, tensor, value, message):
    def damage(tensors):
        tensors[f"{DOWN_PROJ}.{tensor}"].view(-1)[0] = value

    assert message in refusal(edited_golden(name, tmp_path / "m", tensors=damage))


def test_wrong_names_and_pickles_get_one_line(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"never read")
    assert "no .safetensors file" in refusal(tmp_path)
    assert "never opened" in refusal(tmp_path / "pytorch_model.bin")
    assert "does not exist" in refusal(tmp_path / "typo")
    assert f"names look like {DOWN_PROJ}" in refusal(GOLDEN / "awq_gemm", "down_proj")


def test_parts_in_different_formats_do_not_merge():
    with pytest.raises(InputError, match="is nvfp4 with K=64 and lm_head is fp8"):
        open_checkpoint(GOLDEN / "modelopt_mixed_full").linear("model.layers.0.mlp.up_proj", "lm_head")


def test_a_model_whose_config_has_other_sizes_or_claims_quantization_is_refused(tmp_path):
    write_checkpoint(tmp_path, TINY_LLAMA | {"intermediate_size": 1024}, llama_weights())
    with pytest.raises(InputError, match=r"implies \[N, K\] = \[1024, 256\] for model.layers.0.mlp.gate_proj"):
        open_model(str(tmp_path))
    write_json(tmp_path / "config.json", TINY_LLAMA | {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(InputError, match="every linear layer is float"):
        open_model(str(tmp_path))


def test_gdn_sections_are_cut_one_by_one_and_kv_heads_are_replicated(tmp_path):
    weights = {name: random_weight(*shape, seed) for seed, (name, shape) in enumerate(hybrid_shapes().items())}
    config = {"model_type": "qwen3_5", "text_config": TINY_HYBRID}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, config, {f"{n}.weight": w for n, w in weights.items()}))

    names = [f"model.language_model.layers.0.linear_attn.in_proj_{name}" for name in ("qkv", "z")]
    qkv, z = (weights[name] for name in names)
    expected = torch.cat([qkv[64:128], qkv[192:256], qkv[384:512], z[128:]])
    assert torch.equal(checkpoint.linear(*names).shard("column", rank=1, world=2).dequantize(), expected)

    names = [f"model.language_model.layers.3.self_attn.{name}_proj" for name in "qkv"]
    q, k, v = (weights[name] for name in names)
    expected = torch.cat([q[128:256], k[:64], v[:64]])
    assert torch.equal(checkpoint.linear(*names).shard("column", rank=1, world=4).dequantize(), expected)


def test_tp_shard_gives_any_rank_of_the_selected_model(tp_shard):
    first, second, third = (tp_shard("attn_qkv", "mxfp4", rank, 8) for rank in range(3))
    assert (first.in_features, first.out_features) == (5120, 1536 + 256 + 256)
    assert torch.equal(first.parts[1].weight.codes, second.parts[1].weight.codes)
    assert not torch.equal(second.parts[1].weight.codes, third.parts[1].weight.codes)
    with pytest.raises(InputError, match=r"World sizes that work: 1, 2, 4, 8$"):
        tp_shard("attn_qkv", "mxfp4", 0, 3)
