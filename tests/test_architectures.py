import json
import random
from collections import Counter

import pytest
import torch

from quantbench import InputError
from quantbench.architectures.decoder import built_in_models
from quantbench.architectures.shapes import Routing
from quantbench.cases.matrix import default_world
from quantbench.cases.model import open_model
from samples import TINY_HYBRID, TINY_LLAMA, write_json

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MLA = MOE | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "head_dim": 16}
MLA |= {"n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
SHARED = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 192}
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], TINY_LLAMA),
    **dict.fromkeys(["granite", "olmo2", "phi3", "smollm3"], TINY_LLAMA),
    "qwen3_5_text": TINY_HYBRID,
    "qwen3_5_moe_text": TINY_HYBRID | SHARED,
    "qwen3_next": TINY_HYBRID | SHARED,
    "qwen2_moe": TINY_LLAMA | SHARED | {"decoder_sparse_step": 2},
    "qwen3_moe": TINY_LLAMA | MOE | {"num_experts": 4, "mlp_only_layers": [1]},
    "mixtral": TINY_LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": TINY_LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": TINY_LLAMA | MLA | {"q_lora_rank": None},
    "deepseek_v3": TINY_LLAMA | MLA | {"q_lora_rank": 96},
}
NOT_MEASURED = ("in_proj_a.", "in_proj_b.", "in_proj_ba.", "conv1d", ".gate.", "router", "shared_expert_gate", "bias")


def shard_shapes(model, world):
    return {s.name: (*s.shape.shard_shape(s.projections, world), len(s.layers)) for s in model.sites}


def weights_in(model):
    experts = {site: site.shape.routing.experts if site.shape.routing else 1 for site in model.sites}
    return sum(
        experts[site] * k * n * layers
        for site, (k, n, layers) in zip(model.sites, shard_shapes(model, 1).values(), strict=True)
    )


def build_in_transformers(fields):
    import transformers

    config = transformers.AutoConfig.for_model(**fields | {"pad_token_id": 0})
    model = transformers.AutoModelForCausalLM.from_config(config)
    linear = [
        p for name, p in model.named_parameters() if ".layers." in name and not any(s in name for s in NOT_MEASURED)
    ]
    return model, sum(parameter.numel() for parameter in linear if parameter.ndim > 1)


def test_the_27b_hybrid_has_the_published_shapes():
    model = open_model("qwen3.5-27b")
    assert shard_shapes(model, 2) == {
        "gdn_in": (5120, 8192, 48),
        "gdn_out": (3072, 5120, 48),
        "mlp_gate_up": (5120, 17408, 64),
        "mlp_down": (8704, 5120, 64),
        "attn_qkv": (5120, 7168, 16),
        "attn_out": (3072, 5120, 16),
    }
    assert weights_in(model) == 24_326_963_200


def test_mla_replicates_its_compression_and_splits_the_rest():
    shapes = shard_shapes(open_model("DeepSeek-V3"), 8)
    assert [shapes[name] for name in ("mla_a", "mla_q", "mla_kv_b", "attn_out", "moe_down", "mlp_down")] == [
        (7168, 1536 + 576, 61),
        (1536, 16 * 192, 61),
        (512, 16 * 256, 61),
        (16 * 128, 7168, 61),
        (256, 7168, 58),
        (2304, 7168, 3),
    ]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen3.5-27b", 26_895_998_464),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("deepseek-v3", 671_026_404_352),
    ],
)
def test_built_in_configs_are_the_real_models(name, parameters):
    fields = json.loads(built_in_models()[name].read_text())
    with torch.device("meta"):
        built, linear_weights = build_in_transformers(fields.get("text_config", fields))
    assert built.num_parameters() == parameters
    assert weights_in(open_model(name)) == linear_weights
    assert default_world(open_model(name)) == 2


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_is_found_whole_in_what_transformers_saves(tmp_path, model_type):
    built, linear_weights = build_in_transformers(FAMILIES[model_type] | {"model_type": model_type})
    built.save_pretrained(tmp_path)
    model = open_model(str(tmp_path))
    assert not [site.name for site in model.sites if site.is_absent]
    assert weights_in(model) == linear_weights
    for site in model.sites:
        layer, _ = model.load(site, "int8", rank=1, world=2)
        assert (layer.in_features, layer.out_features) == shard_shapes(model, 2)[site.name][:2]


def test_nine_heads_default_to_one_rank(tmp_path):
    config = TINY_LLAMA | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    assert default_world(open_model(str(write_json(tmp_path / "config.json", config)))) == 1


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_the_expert_estimate_agrees_with_simulated_routing(batch):
    rng = random.Random(0)
    steps = [Counter(e for _ in range(batch) for e in rng.sample(range(128), 8)) for _ in range(300)]
    active = sum(map(len, steps)) / len(steps)
    assert Routing(128, 8).active_experts(batch) == pytest.approx(active, rel=0.01)
    assert Routing(128, 8).rows_per_expert(batch) == round(batch * 8 / active)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "256"}, "whole number"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, "over the limit"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"layer_types": ["full_attention"]}, "1 entries for 3 layers"),
        ({"model_type": "gpt2"}, "unknown model_type 'gpt2'"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        open_model(str(write_json(tmp_path / "config.json", TINY_LLAMA | change)))
