"""The row `stored`, from a quantization config, a checkpoint or a GGUF; and each engine's rules for the cache."""

import gguf
import pytest
import torch

from support.gguf_samples import write_model
from support.samples import TINY_DEEPSEEK_V4, TINY_HYBRID, TINY_LLAMA, llama_weights, write_checkpoint, write_json
from support.serving_support import parsed, printed, refusal

GIB = 2**30
MOE = TINY_LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# The weights of one layer of it, and of its head.
ATTENTION, OUT, EXPERTS, HEAD = 256 * 768, 256 * 256, 4 * 3 * 128 * 256, 32 * 256
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32, "strategy": "group"}}
INT8_OUT = {"targets": ["re:.*o_proj$"], "weights": {"num_bits": 8, "type": "int", "group_size": 128}}
MXFP4_WEIGHT = {"weight": {"dtype": "fp4", "group_size": 32}}
GPTQ_INDEX = 32 * 256  # bits, for one projection with K=256


def first_row(*options):
    return parsed("plan", "--config", *options)["rows"][0]


def saved_bits(path):
    stored, plain = parsed("plan", "--config", path, "--weights=stored,bf16", "--kv=bf16")["rows"]
    return 8 * (plain["weights_bytes"] - stored["weights_bytes"])


@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        (NVFP4 | {"ignore": ["lm_head", "*self_attn*"]}, 3 * (EXPERTS * 11.5 - 12 * 32)),
        (
            NVFP4 | {"ignore": ["lm_head", "model.language_model.layers.1*", "mtp.layers.0*", "model.visual*"]},
            2 * ((ATTENTION + EXPERTS) * 11.5 - 16 * 32),
        ),
        (
            NVFP4
            | {"quant_algo": "MIXED_PRECISION"}
            | {
                "quantized_layers": {
                    "model.layers.0.mlp.experts": {"quant_algo": "MXFP4"},
                    "lm_head": {"quant_algo": "FP8"},
                }
            },
            EXPERTS * 11.75 + HEAD * 8 - 32,
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["gate", "o_proj"]},
            3 * (ATTENTION - OUT + EXPERTS) * (8 - 32 / 128**2),
        ),
        ({"quant_method": "mxfp4"}, 3 * EXPERTS * 11.75),
        (NVFP4 | {"quant_algo": "W8A16", "ignore": ["lm_head", "*self_attn*"]}, 3 * (EXPERTS * 8 - 4 * 512 * 32)),
        (
            {"quant_method": "auto-round", "data_type": "fp", "bits": 8, "ignore": ["self_attn"]},
            3 * (EXPERTS * 8 - 12 * 32),
        ),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": None}, "exclude": ["lm_head"]}
            | {"layer_type_quant_config": {"Linear": MXFP4_WEIGHT}},
            3 * (ATTENTION + EXPERTS) * 11.75,
        ),
        (
            {"quant_method": "compressed-tensors"}
            | {"config_groups": {"a": INT8_OUT, "b": INT4_GROUP | {"targets": ["model.layers.0.self_attn.o_proj"]}}},
            OUT * (11.5 + 2 * (8 - 16 / 128)),
        ),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["model.layers.0."]},
            2 * (ATTENTION + EXPERTS) * (12 - 20 / 128),
        ),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": 128}
            | {"dynamic": {r"-:.*\.mlp\..*": {}, r"+:.*\.o_proj": {"bits": 8}}},
            3 * ((ATTENTION - OUT) * (12 - 20 / 128) + OUT * (8 - 24 / 128) - 4 * GPTQ_INDEX),
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": INT4_GROUP, "b": INT8_OUT}}
            | {"ignore": ["lm_head", "re:.*mlp.gate$"]},
            3 * ((ATTENTION - OUT + EXPERTS) * 11.5 + OUT * (8 - 16 / 128)),
        ),
        (
            {"quant_method": "auto-round", "bits": 4, "group_size": 128}
            | {"extra_config": {"model.layers.2.self_attn.o_proj": {"bits": 16}}},
            (3 * (ATTENTION + EXPERTS) - OUT) * (12 - 20 / 128),
        ),
        (
            {"quant_method": "quark", "global_quant_config": MXFP4_WEIGHT, "exclude": ["lm_head", "*.self_attn.*"]},
            3 * EXPERTS * 11.75,
        ),
    ],
)
def test_a_quantization_config_gives_the_first_row(tmp_path, settings, saved):
    config = write_json(tmp_path / "config.json", MOE | {"quantization_config": settings})
    assert first_row(config)["weights"] == "stored"
    assert saved_bits(config) == saved
    assert "follows the quantization_config" in printed("plan", "--config", config, "--weights=nvfp4")


@pytest.mark.parametrize("name", ["config", "other"])
def test_modelopts_side_file_is_read_only_for_its_own_config(tmp_path, name):
    side = {"quantization": {"quant_algo": "MXFP4", "exclude_modules": ["lm_head"]}}
    write_json(tmp_path / "hf_quant_config.json", side)
    config = write_json(tmp_path / f"{name}.json", MOE)
    if name == "other":
        assert first_row(config)["weights"] == "bf16"
        write_json(tmp_path / "other.hf_quant_config.json", side)
    assert saved_bits(config) == 3 * (ATTENTION + EXPERTS) * 11.75


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"quant_method": "hqq"}, "there is no stored row"),
        ({"quant_method": "gptq", "bits": "four", "group_size": 128}, "there is no stored row"),
        (NVFP4 | {"quant_algo": "FP3"}, "uses quant_algo FP3"),
        (NVFP4 | {"ignore": ["re:("]}, "there is no stored row"),
        (NVFP4 | {"low_rank": 32}, "does not know low_rank"),
    ],
)
def test_a_quantization_config_is_never_passed_over_in_silence(tmp_path, settings, said):
    assert said in printed("plan", "--config", write_json(tmp_path / "c.json", MOE | {"quantization_config": settings}))


def test_a_field_of_the_config_that_is_not_known_is_named(tmp_path):
    assert "sets v_head_dim" in printed("plan", "--config", write_json(tmp_path / "c.json", MOE | {"v_head_dim": 32}))


def test_every_row_counts_an_mtp_layer(tmp_path):
    def sizes(folder, more):
        norms = {"model.norm.weight": torch.zeros(1)}
        checkpoint = write_checkpoint(tmp_path / folder, TINY_LLAMA, llama_weights() | norms | more)
        return [row["weights_bytes"] for row in parsed("plan", "--config", checkpoint)["rows"]]

    with_mtp = sizes("mtp", {"model.layers.3.eh_proj.weight": torch.zeros(1000)})
    assert {more - less for more, less in zip(with_mtp, sizes("plain", {}), strict=True)} == {4000}


def test_the_note_on_the_stored_row_gives_that_rows_size(tmp_path):
    fields = TINY_LLAMA | {"quantization_config": {"quant_method": "fp8"}}
    tower = {"visual.weight": torch.zeros(2**25, dtype=torch.uint8)}
    assert "row stored (0.03 GiB)" in printed("plan", "--config", write_checkpoint(tmp_path / "model", fields, tower))


def test_deepseek_v4_has_weights_and_no_kv(tmp_path):
    settings = {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    config = write_json(tmp_path / "config.json", TINY_DEEPSEEK_V4 | settings)
    row = first_row(config, "--engine=vllm")
    assert row["weights_bytes"] > 0
    assert (row["tokens"], row["kv_bytes_per_token"], row["fits"]) == (None, None, None)
    assert all(words in printed("plan", "--config", config) for words in ("KV is unknown", "% mxfp4"))


def test_gpt_oss_on_eight_cards_counts_its_padding(tmp_path):
    fields = MOE | {"model_type": "gpt_oss", "moe_intermediate_size": 2880, "num_attention_heads": 8}
    config = write_json(tmp_path / "config.json", fields | {"quantization_config": {"quant_method": "mxfp4"}})
    stored, plain = parsed("plan", "--config", config, "--tp=8", "--weights=stored,bf16", "--kv=bf16")["rows"]
    assert plain["weights_bytes"] - stored["weights_bytes"] == 3 * 4 * 3 * 256 * (360 * 16 - 384 * 4.25) / 8


WINDOWS = TINY_LLAMA | {"model_type": "gemma3_text", "num_hidden_layers": 8, "sliding_window": 1000}
WINDOWS |= {"sliding_window_pattern": 3}  # 2 full layers and 6 sliding ones
TOKEN = 2 * 2 * 64 * 2  # bytes, in one layer
CONVOLUTION, RECURRENT = 3 * 512, 4 * 64 * 64  # elements, in each of the hybrid's 3 state layers


@pytest.mark.parametrize(
    ("fields", "options", "request_bytes"),
    [
        (WINDOWS, [], TOKEN * (2 * 8192 + 6 * 1000)),
        (WINDOWS, ["--engine=vllm"], TOKEN * (2 * 8192 + 6 * 64 * 81)),  # 999 + 2 x 2,048 tokens, and one more block
        (WINDOWS, ["--engine=vllm", "--batch-tokens=8192"], TOKEN * (2 * 8192 + 6 * 64 * 129)),
        (WINDOWS | {"num_hidden_layers": 7}, ["--engine=vLLM"], TOKEN * (2 * 8192 + 6 * 64 * 81)),  # groups of two
        (WINDOWS, ["--engine=sglang"], TOKEN * 8192 * (2 + 0.8 * 6)),
        (WINDOWS, ["--engine=llama.cpp"], TOKEN * (2 * 8192 + 6 * 1536)),
        (TINY_HYBRID, [], TOKEN * 8192 + 3 * 2 * (CONVOLUTION + RECURRENT)),
        (TINY_HYBRID, ["--engine=vllm"], TOKEN * (8192 + 3 * 3 * 128)),  # a state needs a page of 128 tokens
        (TINY_HYBRID, ["--engine=sglang"], TOKEN * 8192 * 1.9),
        (TINY_HYBRID, ["--engine=llamacpp"], TOKEN * 8192 + 3 * 4 * (CONVOLUTION + RECURRENT)),
    ],
)
def test_each_engines_rules_for_windows_and_states(tmp_path, fields, options, request_bytes):
    config = write_json(tmp_path / "config.json", fields)
    row = first_row(config, *options)
    assert row["tokens"] == pytest.approx(row["kv_budget_gib"] * GIB / request_bytes * 8192, abs=1)
    assert row["is_upper_bound"] == ("upper bound" in printed("plan", "--config", config, *options)) == (not options)


def test_gemma_3_27b_has_the_concurrency_that_vllm_logged(tmp_path):
    """On an H100, vLLM 0.11 padded its 52 window layers to 60. It kept one batch of 8,192 tokens, not two."""
    fields = WINDOWS | {"num_hidden_layers": 62, "sliding_window": 1024, "sliding_window_pattern": 6}
    fields |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    options = "--engine=vllm", "--batch-tokens=4096", "--context-len=25200", "--vram=80"
    row = first_row(write_json(tmp_path / "config.json", fields), *options)
    assert row["concurrency"] / row["kv_budget_gib"] * 63.38 == pytest.approx(10.31, rel=0.005)


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_vllm_keeps_three_states_for_a_request(tmp_path, family):
    """A page of 64 tokens holds either state, and each kind of layer is one group."""
    fields = TINY_LLAMA | {"model_type": family, "num_hidden_layers": 2, "full_attention_interval": 2}
    if family == "qwen3_5":
        fields |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        fields |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    else:
        fields |= {"hybrid_override_pattern": "M*", "mamba_num_heads": 2, "mamba_head_dim": 16, "n_groups": 1}
        fields |= {"ssm_state_size": 16}
    row = first_row(write_json(tmp_path / "config.json", fields), "--engine=vllm", "--context-len=64")
    assert row["concurrency"] == pytest.approx(row["kv_budget_gib"] * GIB / ((1 + 3) * 64 * TOKEN))


def test_sglangs_states_limit_short_requests(tmp_path):
    row = first_row(write_json(tmp_path / "config.json", TINY_HYBRID), "--engine=sglang", "--context-len=100")
    states = row["kv_budget_gib"] * GIB * 0.9 / 1.9 / (3 * (2 * CONVOLUTION + 4 * RECURRENT))
    assert row["concurrency"] == pytest.approx(states / 5)


def test_a_gguf_is_sized_from_its_header(tmp_path):
    path = write_model(tmp_path / "model.gguf", types={"ffn_down": "Q6_K", "": "Q4_0"})
    tensors = gguf.GGUFReader(path).tensors
    plan = parsed("plan", "--config", path)
    assert plan["params"] == sum(tensor.n_elements for tensor in tensors)
    assert [(row["weights"], row["kv"]) for row in plan["rows"]] == [("stored", "fp16"), ("stored", "q8_0")]
    assert plan["rows"][0]["weights_bytes"] == sum(tensor.n_bytes for tensor in tensors)
    assert plan["rows"][0]["kv_bytes_per_token"] == 2 * 2 * 2 * 32 * 2
    assert first_row(path, "--weights=bf16")["weights_bytes"] == 2 * plan["params"]
    assert "drop --params" in refusal("plan", "--config", path, "--params=8B")


@pytest.mark.parametrize(
    ("settings", "elements"),
    [
        ({"attention.head_count_kv": [0, 4]}, 4 * 64),
        ({"attention.head_count_kv": 1, "attention.key_length": 576, "attention.key_length_mla": 192}, 2 * 576),
        ({"attention.shared_kv_layers": 1}, 2 * 64),
        ({"nextn_predict_layers": 1}, 2 * 64),
        (
            {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, False]}
            | {"attention.key_length_swa": 16, "attention.value_length_swa": 16},
            2 * 64 + 2 * 32 * 1024 / 8192,
        ),
        ({"attention.compress_ratios": [4, 128]}, None),
    ],
)
def test_a_ggufs_kv_follows_its_metadata(tmp_path, settings, elements):
    row = first_row(write_model(tmp_path / "model.gguf", settings=settings))
    assert row["kv_bytes_per_token"] == (elements and 2 * elements)
