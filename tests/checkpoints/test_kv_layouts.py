"""What a request keeps in each family, against the cache of transformers."""

import pytest
import torch

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.kv import kv_layout
from support.families import FAMILIES, build_in_transformers
from support.samples import TINY_HYBRID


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
