"""Parameters are counted from a config as transformers builds them."""

import json

import pytest
import torch

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.parameters import count_parameters
from quantbench.checkpoints.architectures.unread import unread_note
from support.families import FAMILIES, MULTIMODAL, TOWER, build_in_transformers, type_of


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"num_attention_heads": 32, "head_dim": None, "num_key_value_heads": None},  # None: left out
    ],
    ids=["plain", "tied_and_biased", "defaults"],
)
def test_parameters_are_counted_as_transformers_builds_them(model_type, change):
    fields = FAMILIES[model_type] | change | {"model_type": model_type}
    fields = {name: value for name, value in fields.items() if change.get(name, True)}
    fields["model_type"] = type_of(fields)
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if model_type == "deepseek_v4":
        fields.pop("mlp_bias", None)
    with torch.device("meta"):
        built, _ = build_in_transformers(fields)
    for spelled in (fields, json.loads(built.config.to_json_string())):
        assert count_parameters(Config(spelled, model_type)).total == built.num_parameters()
        assert change or unread_note(Config(spelled, model_type)) is None


@pytest.mark.parametrize("model_type", MULTIMODAL)
@pytest.mark.parametrize("tied", [(False, True), (True, False)], ids=["inner_tied", "outer_tied"])
def test_the_language_model_is_found_inside_a_multimodal_one(model_type, tied):
    import transformers

    text = MULTIMODAL[model_type] | {"tie_word_embeddings": tied[1]}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(TOWER), tie_word_embeddings=tied[0]
    )
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(config)
    sizes = [p.numel() for name, p in built.named_parameters() if "language_model" in name or "lm_head" in name]
    saved = Config(json.loads(config.to_json_string()), model_type)
    assert (count_parameters(saved).total, unread_note(saved)) == (sum(sizes), None)


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        (
            {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24}
            | {"num_attention_heads": 64, "num_local_experts": 32, "experts_per_token": 4, "vocab_size": 201088},
            20_914_757_184,
        ),
        (
            {"model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 27}
            | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 2}
            | {"num_experts_per_tok": 6, "num_attention_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
            | {"qk_rope_head_dim": 64, "v_head_dim": 128, "vocab_size": 102400},
            15_706_484_224,
        ),
    ],
    ids=["gpt-oss-20b", "DeepSeek-V2-Lite"],
)
def test_other_published_totals(fields, parameters):
    assert count_parameters(Config(fields, "config")).total == parameters
