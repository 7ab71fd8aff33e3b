"""Families whose configs have words of their own. The configs here are made up, in their makers' words."""

import json

import pytest
import torch

from quantbench import InputError
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.kv import kv_layout
from quantbench.checkpoints.architectures.parameters import count_parameters
from quantbench.checkpoints.architectures.unread import unread_note
from quantbench.checkpoints.model import open_model
from quantbench.operations.attention.sites import attention_sites
from support.samples import TINY_DEEPSEEK_V4, TINY_LLAMA, write_json
from support.serving_support import parsed, refusal

HIDDEN, FULL, SLIDING = 256, "full_attention", "sliding_attention"
BASE = {"hidden_size": HIDDEN, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 0}
EXPERTS = {"intermediate_size": 192, "moe_intermediate_size": 128}

M3 = BASE | {"model_type": "minimax_m3_vl_text", "num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16}
M3 |= {"dense_intermediate_size": 384, "intermediate_size": 128, "shared_intermediate_size": 192}
M3 |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_layer_freq": [0, 1, 1], "partial_rotary_factor": 0.5}
INDEXER = {"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 32, "sparse_num_index_heads": 2}
M3 |= {"sparse_attention_config": INDEXER | {"sparse_block_size": 2, "sparse_topk_blocks": 2}}

STEP = BASE | EXPERTS | {"model_type": "step3p5", "num_attention_groups": 2, "head_dim": 32, "sliding_window": 16}
STEP |= {"moe_num_experts": 4, "moe_top_k": 2, "share_expert_dim": 64, "moe_layers_enum": "1,2"}
STEP |= {"layer_types": [FULL, SLIDING, SLIDING, SLIDING], "num_nextn_predict_layers": 1}
STEP |= {"attention_other_setting": {"num_attention_heads": 6}}

MIMO = BASE | EXPERTS | {"model_type": "mimo_v2_flash", "num_key_value_heads": 1, "head_dim": 48, "v_head_dim": 32}
MIMO |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
MIMO_WORDS = {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [0, 0, 1], "sliding_window_size": 16}
MIMO_WORDS |= {"swa_num_key_value_heads": 2, "swa_head_dim": 48, "swa_v_head_dim": 32}

KIMI = BASE | EXPERTS | {"model_type": "kimi_linear", "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 96}
KIMI |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "num_experts": 4, "num_experts_per_token": 2}
KDA = {"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": 2, "head_dim": 32}
KIMI |= {"linear_attn_config": KDA}


def block(group, mult):
    return {"attention": {"no_op": not group, "n_heads_in_group": group}, "ffn": {"no_op": not mult, "ffn_mult": mult}}


NAS = BASE | {"model_type": "nemotron-nas", "block_configs": [block(2, 2.625), block(None, 1.0), block(2, None)]}


def built(fields):
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    if fields["model_type"] == "step3p5":  # AutoModel has it only inside the multimodal model
        return transformers.Step3p7TextModel(config)
    return transformers.AutoModel.from_config(config)


def count(fields):
    """Without the head, as transformers' base models are."""
    return count_parameters(Config(fields, "config")).total - fields["vocab_size"] * HIDDEN


def shapes(tmp_path, fields, world):
    sites = open_model(str(write_json(tmp_path / "config.json", fields))).sites
    return {site.name: (*site.shape.shard_shape(site.projections, world), list(site.layers)) for site in sites}


@pytest.mark.slow
@pytest.mark.parametrize("fields", [M3, STEP, KIMI], ids=lambda fields: fields["model_type"])
def test_parameters_and_cache_are_those_of_transformers(fields):
    model = built(fields)
    cache = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    kept = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values", "idx_keys"))
    elements = sum(tensor.numel() for tensor in kept if tensor is not None)
    for spelled in (fields, json.loads(model.config.to_json_string())):
        assert (count(spelled), unread_note(Config(spelled, "config"))) == (model.num_parameters(), None)
        assert kv_layout(Config(spelled, "config")).request_elements(5) == elements
    if fields is KIMI:  # transformers keeps all four inputs of the convolution, and vLLM three
        states = [(layer.conv_states[0].numel(), layer.recurrent_states[0].numel()) for layer in cache.layers[:2]]
        assert kv_layout(Config(fields, "config")).state_bytes == sum(3 * conv // 4 * 2 + 4 * s for conv, s in states)


def test_mimo_v2_has_narrower_values_and_other_heads_in_its_windows(tmp_path):
    same = MIMO | {"layer_types": [SLIDING, FULL, SLIDING], "mlp_layer_types": ["dense", "dense", "sparse"]}
    with torch.device("meta"):
        assert count(MIMO | MIMO_WORDS) == built(same).num_parameters()
    assert kv_layout(Config(MIMO | MIMO_WORDS, "config")).request_elements(100) == (100 + 2 * 16 * 2) * (48 + 32)
    found = shapes(tmp_path, MIMO | MIMO_WORDS, 2)
    assert found["attn_qkv"] == (HIDDEN, 2 * 48 + 48 + 32, [1])  # its one KV head is on both ranks
    assert found["attn_out_sliding"] == (2 * 32, HIDDEN, [0, 2])


def test_kimi_k3_adds_gates_latent_experts_and_weighed_residuals():
    """By vLLM's model, since transformers has only Kimi Linear."""
    k3 = KIMI | {"linear_attn_config": KDA | {"use_full_rank_gate": True}, "mla_use_output_gate": True}
    k3 |= {"routed_expert_hidden_size": 96, "latent_moe_use_norm": True, "attn_res_block_size": 2}
    gates = 2 * (HIDDEN * 64 - HIDDEN * 32 - 32 * 64) + HIDDEN * 4 * 48
    latent = 2 * (2 * HIDDEN * 96 + 96 - 4 * 3 * 128 * (HIDDEN - 96))
    residuals = 3 * 4 * HIDDEN + 2 * HIDDEN
    assert count({"model_type": "kimi_k3", "vocab_size": 64, "text_config": k3}) == (
        count(KIMI) + gates + latent + residuals
    )


def test_nemotron_nas_has_only_the_parts_that_its_blocks_name(tmp_path):
    # Two thirds of ffn_mult x hidden, rounded up to 256, are 512 and 256.
    attention, mlps, norms = 2 * (2 * HIDDEN + 2 * 128) * HIDDEN, 3 * (512 + 256) * HIDDEN, 5 * HIDDEN
    assert count(NAS) == attention + mlps + norms + 64 * HIDDEN
    assert kv_layout(Config(NAS, "config")).request_elements(1) == 2 * 2 * 128
    found = shapes(tmp_path, NAS, 2)
    assert (found["mlp_512_down"], found["mlp_256_down"]) == ((256, HIDDEN, [0]), (128, HIDDEN, [1]))
    assert found["attn_qkv"][2] == [0, 2]


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [(TINY_LLAMA | {"model_type": "qwen2"}, "mimo"), (TINY_DEEPSEEK_V4, "deepseek_ref"), (STEP, "step3p7")],
)
def test_another_name_for_the_same_layers(fields, model_type):
    assert count(fields | {"model_type": model_type}) == count(fields)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_key_of_a_block_indexer_stays_in_16_bits_and_whole_on_each_card(tmp_path, engine):
    config = write_json(tmp_path / "config.json", M3)
    (row,) = parsed("plan", "--config", config, "--weights=bf16", "--kv=fp8", "--tp=2", "--engine", engine)["rows"]
    assert row["kv_bytes_per_token"] == pytest.approx(3 * 2 * 32 + 2 * 32 * 2, rel=0.01)


@pytest.mark.parametrize(("fields", "reason"), [(M3, "reads chosen blocks"), (MIMO, "differ in width")])
def test_attention_kernels_are_not_timed_on_attention_of_another_kind(fields, reason):
    with pytest.raises(InputError, match=reason):
        attention_sites(Config(fields, "config"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (NAS | {"block_configs": [block(2, 1.0)]}, "1 entries for 3 layers"),
        (NAS | {"block_configs": [7] * 3}, "malformed"),
        (NAS | {"block_configs": [block(2, -3.0)] * 3}, "is -512 wide"),
        (NAS | {"block_configs": [block(2, 1.0), block(4, 1.0), block(2, 1.0)]}, "different KV heads"),
        (NAS | {"block_configs": [block(2, 1.0) | {"ffn": {"replace_with_linear": True}}] * 3}, "replace_with_linear"),
        (M3 | {"sparse_attention_config": INDEXER | {"sparse_disable_index_value": [0, 0, 0]}}, "only its keys"),
        (STEP | {"moe_layers_enum": "one"}, "malformed"),
        (KIMI | {"linear_attn_config": [1]}, "malformed"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, fields, message):
    assert message in refusal("plan", "--config", write_json(tmp_path / "config.json", fields))
