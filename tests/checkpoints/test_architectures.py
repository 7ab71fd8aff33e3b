"""A model's layers, their names and their shards, against what transformers builds and saves."""

import json
import re
from dataclasses import replace

import pytest
import torch

from quantbench import InputError
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import built_in_models
from quantbench.checkpoints.architectures.layers import layer_kinds
from quantbench.checkpoints.architectures.names import ModuleNames, as_stored
from quantbench.checkpoints.architectures.parameters import count_parameters
from quantbench.checkpoints.model import open_model
from quantbench.formats import schemes
from support.families import FAMILIES, MULTIMODAL, TOWER, build_in_transformers
from support.samples import TINY_LLAMA, write_json


def shard_shapes(model, world):
    return {s.name: (*s.shape.shard_shape(s.projections, world), len(s.layers)) for s in model.sites}


def weights_in(model):
    experts = {site: site.shape.routing.experts if site.shape.routing else 1 for site in model.sites}
    return sum(
        experts[site] * k * n * layers
        for site, (k, n, layers) in zip(model.sites, shard_shapes(model, 1).values(), strict=True)
    )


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
