import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from quantbench import InputError, open_checkpoint
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import built_in_models
from quantbench.checkpoints.architectures.kv import kv_layout
from quantbench.checkpoints.architectures.layers import layer_kinds
from quantbench.checkpoints.architectures.names import ModuleNames, as_stored
from quantbench.checkpoints.architectures.parameters import count_parameters
from quantbench.checkpoints.architectures.shapes import Routing
from quantbench.checkpoints.architectures.unread import unread_note
from quantbench.checkpoints.model import open_model
from quantbench.formats import schemes
from support.samples import TINY_HYBRID, TINY_LLAMA, write_json

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MLA = MOE | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "head_dim": 16}
MLA |= {"n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
SHARED = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 192}
INDEXER = {"q_lora_rank": 96, "index_n_heads": 2, "index_head_dim": 32}
COMPRESSED = {"n_routed_experts": 4, "n_shared_experts": 1, "o_groups": 2, "o_lora_rank": 32, "intermediate_size": 128}
COMPRESSED |= {"compress_ratios": [0, 4, 128, 0], "num_key_value_heads": 1}
LLAMA4 = {
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 384,
}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 128}
UNIFIED = GEMMA4 | {"num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA4 |= {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 32}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
MAMBA_EXPERTS = MOE | {"hybrid_override_pattern": "ME*", "n_routed_experts": 4}
MAMBA_EXPERTS |= {"moe_shared_expert_intermediate_size": 192}
MIMO = MOE | {"n_routed_experts": 4, "v_head_dim": 32, "num_key_value_heads": 2, "sliding_window": 16}
KIMI_LINEAR = MLA | {"num_experts": 4, "num_shared_experts": 2, "num_experts_per_token": 2}
KIMI_LINEAR |= {"linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": 2, "head_dim": 64}}
del KIMI_LINEAR["n_routed_experts"]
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
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], TINY_LLAMA | MLA | {"q_lora_rank": 96}),
    "deepseek_v32": TINY_LLAMA | MLA | INDEXER,
    "glm_moe_dsa": TINY_LLAMA | MLA | INDEXER | {"index_topk_pattern": "FSF"},
    "deepseek_v4": TINY_LLAMA | MOE | INDEXER | COMPRESSED,
    "glm4_moe": TINY_LLAMA | MOE | {"n_routed_experts": 4, "n_shared_experts": 1, "use_qk_norm": True},
    "minimax_m2": TINY_LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    **dict.fromkeys(["cohere2", "ministral3"], TINY_LLAMA),
    "llama4_text": TINY_LLAMA | LLAMA4,
    "gemma4_text": TINY_LLAMA | GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "gemma4_text/experts": TINY_LLAMA | GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_text/small": TINY_LLAMA | GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": TINY_LLAMA | UNIFIED,
    "gemma4_unified_text/sharing": TINY_LLAMA | UNIFIED | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "mimo_v2_flash": TINY_LLAMA | MIMO,
    "kimi_linear": TINY_LLAMA | KIMI_LINEAR,
    "nemotron_h": TINY_LLAMA | MAMBA | {"hybrid_override_pattern": "M-*"},
    "nemotron_h/experts": TINY_LLAMA | MAMBA | MAMBA_EXPERTS,
    "nemotron_h/latent": TINY_LLAMA | MAMBA | MAMBA_EXPERTS | {"moe_latent_size": 64, "use_bias": True},
}
# A model that also sees -> its language model, and the smallest tower.
TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
TOWER |= {"num_heads": 2, "num_attention_heads": 2}
MULTIMODAL = {
    "qwen2_vl": TINY_LLAMA | {"model_type": "qwen2_vl_text"},
    "qwen2_5_vl": TINY_LLAMA | {"model_type": "qwen2_5_vl_text"},
    "qwen3_vl": TINY_LLAMA | {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": TINY_LLAMA | MOE | {"model_type": "qwen3_vl_moe_text", "num_experts": 4},
    "mistral3": TINY_LLAMA | {"model_type": "ministral3"},
    "kimi_k25": FAMILIES["deepseek_v3"] | {"model_type": "kimi_k2"},
}
NOT_MEASURED = ("in_proj_a.", "in_proj_b.", "in_proj_ba.", "conv1d", ".gate.", "router", "shared_expert_gate", "bias")
NOT_MEASURED += ("weights_proj", "_hc.", "compressor.kv", "compressor.gate", "indexer.kv", "indexer.gate")
NOT_MEASURED += (".b_proj.", "A_log")


def shard_shapes(model, world):
    return {s.name: (*s.shape.shard_shape(s.projections, world), len(s.layers)) for s in model.sites}


def weights_in(model):
    experts = {site: site.shape.routing.experts if site.shape.routing else 1 for site in model.sites}
    return sum(
        experts[site] * k * n * layers
        for site, (k, n, layers) in zip(model.sites, shard_shapes(model, 1).values(), strict=True)
    )


def type_of(fields):
    return fields["model_type"].partition("/")[0]


def build_in_transformers(fields):
    import transformers

    config = transformers.AutoConfig.for_model(**fields | {"pad_token_id": 0, "model_type": type_of(fields)})
    model = transformers.AutoModelForCausalLM.from_config(config)
    linear = [
        p for name, p in model.named_parameters() if ".layers." in name and not any(s in name for s in NOT_MEASURED)
    ]
    return model, sum(parameter.numel() for parameter in linear if parameter.ndim > 1)


def assert_names_are_those_of_transformers(model, built):
    """A pattern can name a module as it is in memory or on disk, and by no name that the family lacks."""

    def plain(name):  # stacked or apart
        name = re.sub(r"\.weight$|(?<=experts)\.\d+", "", name)
        return re.sub(r"(?<=experts\.)(gate_up|gate|up)_proj$", "gate_up_proj", name)

    def within_layer(name):
        return re.sub(r".*?(layers|blocks)\.\d+\.", "", name)

    in_memory = {plain(name) for name, _ in built.named_parameters()}
    on_disk = set(map(plain, model.checkpoint.store.tensors))
    real, names = set(map(within_layer, in_memory | on_disk)), ModuleNames(model.config)
    for site in model.sites:
        for module in as_stored(model.config, site.shape).spellings[0]:
            ours = set(map(plain, names.of(f"model.layers.{site.layers[0]}.{module}")))
            assert ours & in_memory, module
            assert ours & on_disk, module
            assert {name.removeprefix("moe.") for name in map(within_layer, ours)} <= real  # see mlp.py for moe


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
    assert built.num_parameters() == parameters == count_parameters(Config(fields, name)).total
    assert weights_in(open_model(name)) == linear_weights
    assert open_model(name).default_world == 2


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_is_found_whole_in_what_transformers_saves(tmp_path, model_type):
    built, linear_weights = build_in_transformers(FAMILIES[model_type] | {"model_type": model_type})
    built.save_pretrained(tmp_path)
    model = open_model(str(tmp_path))
    assert not [site.name for site in model.sites if site.is_absent]
    assert weights_in(model) == linear_weights
    assert_names_are_those_of_transformers(model, built)
    assert len(layer_kinds(model.config)) == len(model.config.layers)
    for site in model.sites:
        layer, _ = model.load(site, "int8", rank=1, world=2)
        assert (layer.in_features, layer.out_features) == shard_shapes(model, 2)[site.name][:2]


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


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl_moe", "mistral3", "kimi_k25"])
def test_its_layers_are_found_in_what_transformers_saves(tmp_path, model_type):
    import transformers

    tower = TOWER | {"out_hidden_size": 32, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(MULTIMODAL[model_type]), vision_config=tower
    )
    (built := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    model = open_model(str(tmp_path))
    assert_names_are_those_of_transformers(model, built)
    assert not [site.name for site in model.sites if site.is_absent]


def test_a_field_that_is_not_known_is_named(tmp_path):
    fields = TINY_LLAMA | {"v_head_dim": 32, "block_configs": [{}], "unused": None, "rope_theta": 1e4}
    (note,) = open_model(str(write_json(tmp_path / "config.json", fields))).notes()
    assert "sets v_head_dim, block_configs, which" in note


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_are_read_either_way_round(tmp_path, is_transposed):
    # gate_up is square here, so its own shape cannot tell.
    stacked = {"gate_up_proj": torch.randn(4, 256, 256), "down_proj": torch.randn(4, 256, 128)}
    saved = {name: (tensor.mT if is_transposed else tensor).contiguous() for name, tensor in stacked.items()}
    save_file({f"model.layers.0.mlp.experts.{n}": t for n, t in saved.items()}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", MULTIMODAL["qwen3_vl_moe"])
    for name, tensor in stacked.items():
        assert torch.equal(
            open_checkpoint(tmp_path).linear(f"model.layers.0.mlp.experts.2.{name}").dequantize(), tensor[2]
        )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_fp8_experts_are_read_with_their_block_scales(tmp_path, is_transposed):
    tensors, expected = {}, {}
    for name, n, k in (("gate_up_proj", 256, 256), ("down_proj", 256, 128)):
        codes, scales = torch.randn(4, n, k).to(torch.float8_e4m3fn), torch.rand(4, n // 128, k // 128)
        expected[name] = codes[2].float() * torch.kron(scales[2], torch.ones(128, 128))
        for key, tensor in ((name, codes), (f"{name}_scale_inv", scales)):
            tensors[f"model.layers.0.mlp.experts.{key}"] = (tensor.mT if is_transposed else tensor).contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    write_json(tmp_path / "config.json", MULTIMODAL["qwen3_vl_moe"] | settings)
    for name, values in expected.items():
        assert torch.equal(
            open_checkpoint(tmp_path).linear(f"model.layers.0.mlp.experts.2.{name}").dequantize(), values
        )
    assert {site.stored.label for site in open_model(str(tmp_path)).sites if site.stored} == {"fp8:block"}


@pytest.mark.parametrize(("world", "width"), [(2, 1440), (4, 736), (8, 384)])
def test_gpt_oss_experts_are_padded_to_whole_blocks_as_in_vllm(tmp_path, world, width):
    fields = FAMILIES["gpt_oss"] | {"model_type": "gpt_oss", "intermediate_size": 2880, "hidden_size": 64}
    fields |= {"num_attention_heads": 8}
    model = open_model(str(write_json(tmp_path / "config.json", fields)))
    gate_up, down = (site for site in model.sites if site.shape.routing)

    def expert(x, rank, ranks):
        first, second = (model.load(site, "mxfp4", rank, ranks)[0] for site in (gate_up, down))
        assert ranks == 1 or (first.out_features, second.in_features) == (2 * width, width)
        return second.reference(torch.mul(*first.reference(x).chunk(2, dim=1)))

    x = torch.randn(2, 64)
    torch.testing.assert_close(sum(expert(x, rank, world) for rank in range(world)), expert(x, 0, 1))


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


@pytest.mark.parametrize(
    ("model_type", "window"),
    [
        *((family, {}) for family in ("llama", "mistral", "gemma2", "gemma3_text", "gpt_oss", "mixtral")),
        *((family, {"sliding_window": 16}) for family in ("mistral", "mixtral", "phi3", "qwen2", "qwen3_moe")),
        ("mistral", {"sliding_window": None}),
        *((family, {}) for family in ("cohere2", "ministral3", "llama4_text")),
        ("llama4_text", {"no_rope_layers": [1, 0] * 6 + [1], "attention_chunk_size": 16}),
        ("gemma3_text", {"sliding_window": 16, "sliding_window_pattern": 3}),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 11}),
        *(
            (family, {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 5})
            for family in ("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3")
        ),
    ],
)
def test_windows_are_where_the_cache_of_transformers_has_them(model_type, window):
    import transformers

    fields = FAMILIES[model_type] | window | {"model_type": model_type, "num_hidden_layers": 13, "pad_token_id": 0}
    cache = transformers.DynamicCache(config=transformers.AutoConfig.for_model(**fields))
    windows = [layer.sliding_window for layer in cache.layers if layer.is_sliding]
    layout = kv_layout(Config(fields, model_type))
    assert [layout.window] * layout.sliding_layers == windows
    assert layout.full_layers == 13 - len(windows)


def test_a_hybrid_keeps_what_transformers_keeps():
    built, _ = build_in_transformers(TINY_HYBRID)
    *linear, full = built(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values.layers
    layout = kv_layout(Config(TINY_HYBRID | {"mamba_ssm_dtype": "float32"}, "config"))
    assert layout.request_elements(5) == full.keys.numel() + full.values.numel()
    # transformers keeps all four inputs of the convolution, and the engines the three before the current one.
    states = (layer.conv_states[0].numel() * 3 // 4 * 2 + layer.recurrent_states[0].numel() * 4 for layer in linear)
    assert layout.state_bytes == sum(states)


@pytest.mark.parametrize(
    "family", ["gemma4_text", "gemma4_text/small", "gemma4_unified_text", "nemotron_h", "deepseek_v32"]
)
def test_other_caches_hold_what_transformers_keeps(family):
    fields = FAMILIES[family] | {"model_type": family.partition("/")[0], "n_group": 1, "topk_group": 1}
    cache = build_in_transformers(fields)[0](torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    layout = kv_layout(Config(fields, family))
    kept = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values", "indexer_keys"))
    assert layout.request_elements(5) == sum(tensor.numel() for tensor in kept if tensor is not None)
    if family == "nemotron_h":
        mamba = cache.layers[0]
        assert layout.state_bytes == mamba.conv_states[0].numel() * 3 // 4 * 2 + mamba.recurrent_states[0].numel() * 4


def test_a_new_format_does_not_change_a_models_default_tp(monkeypatch):
    wide = replace(schemes.MXFP4, base="wide", block=(1, 256))
    monkeypatch.setitem(schemes._BASES, "wide", wide)
    monkeypatch.setattr(schemes, "FORMATS", (*schemes.FORMATS, "wide"))
    model = open_model("qwen3-30b-a3b")
    assert any(site.obstacle(site.scheme("wide"), 2) for site in model.sites)
    assert model.default_world == 2


def test_nine_heads_default_to_one_rank(tmp_path):
    config = TINY_LLAMA | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    assert open_model(str(write_json(tmp_path / "config.json", config))).default_world == 1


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
        ({"model_type": "gpt2"}, "unknown model_type 'gpt2'.*--shape=KxN"),
        ({"text_config": {"model_type": "new_text"}}, "unknown text_config.model_type 'new_text'"),
        ({"layer_types": ["conv"] * 3}, "layer 0 is of the type 'conv'"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config sets skip"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        open_model(str(write_json(tmp_path / "config.json", TINY_LLAMA | change)))
