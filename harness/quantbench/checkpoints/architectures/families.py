"""What sets each family of models apart, beyond the fields of its config. The facts are those of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for fields that a config.json leaves out
    norms: int = 2  # of the hidden size, in each layer
    qk_norm: str = ""  # "head": one weight for all heads; "whole": one for each row of q and k
    attention_bias: tuple[str, ...] = ("qkv", "out")  # the projections that this field gives a bias
    reads_mlp_bias: bool = False
    can_tie: bool = True  # False: its head is its own, whatever tie_word_embeddings says
    windows: str = ""  # which layers slide where the config has no layer_types: see layers.py
    has_global_heads: bool = False  # as in Gemma 4: full layers have heads of their own, and the last layer is one
    has_sliding_heads: bool = False  # layers with a window may have heads of their own
    state: str = "GDN"  # its kind of recurrent layer, if it has any
    mlp: str = "mlp"  # the module of a layer's MLP
    stored_merged: tuple[str, ...] = ()  # the shape classes whose projections its checkpoints hold as one
    other_prefixes: tuple[str, ...] = ()  # of its layers' names, beside the usual ones in names.py
    other_heads: tuple[str, ...] = ()

    def having(self, defaults: Mapping[str, Any], **traits: Any) -> "Family":
        return replace(self, defaults={**self.defaults, **defaults}, **traits)


_LLAMA = Family(reads_mlp_bias=True)
_MISTRAL = Family({"num_key_value_heads": 8}, attention_bias=(), windows="all")
_GEMMA = Family({"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 16})
_GEMMA2 = _GEMMA.having(
    {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}, norms=4, windows="alternate"
)
_GEMMA3 = _GEMMA2.having({"vocab_size": 262208, "sliding_window_pattern": 6}, qk_norm="head", windows="pattern")
_GEMMA4 = _GEMMA3.having({"vocab_size": 262144, "global_head_dim": 512}, has_global_heads=True)
_QWEN = Family({"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}, windows="upper")
_QWEN2 = _QWEN.having({"num_key_value_heads": 32, "qkv_bias": True}, attention_bias=())
_QWEN2_VL = _QWEN2.having({"num_key_value_heads": 8, "max_window_layers": 80})
_QWEN3 = _QWEN.having({"num_key_value_heads": 32, "head_dim": 128}, qk_norm="head")
_QWEN_HYBRID = Family({"head_dim": 256, "linear_conv_kernel_dim": 4, "num_key_value_heads": 2}, qk_norm="head")
_DEEPSEEK = Family()
_KIMI = Family(other_prefixes=("language_model.model.blocks",))  # as transformers saves K2.5
_INDEXED = Family({"first_k_dense_replace": 3, "index_head_dim": 128, "index_n_heads": 64})

# Other families use the same field names for other structures, so guessing would print wrong shapes.
FAMILIES = {
    "llama": _LLAMA,
    "llama4": Family(
        {"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192, "intermediate_size_mlp": 16384},
        mlp="feed_forward",
    ),
    "mistral": _MISTRAL.having({"sliding_window": 4096}),
    "mistral3": _MISTRAL.having({"sliding_window": 4096}),
    "ministral3": _MISTRAL.having({"head_dim": 128}),
    "mixtral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _QWEN2.having({"num_key_value_heads": 16}, windows="lower_even"),
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3.having({}, windows=""),
    "qwen3_moe": _QWEN.having({"num_key_value_heads": 4}, qk_norm="head", windows="all"),
    "qwen3_vl_moe": Family({"num_key_value_heads": 16}, qk_norm="head"),
    "qwen3_next": _QWEN_HYBRID.having({}, stored_merged=("gdn_in",)),
    "qwen3_5": _QWEN_HYBRID.having({"num_key_value_heads": 4}),
    "qwen3_5_moe": _QWEN_HYBRID,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4.having(
        {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
    ),
    "gemma4_unified": _GEMMA4.having({"sliding_window": 1024}),
    "deepseek_v2": _DEEPSEEK.having({}, reads_mlp_bias=True),
    "deepseek_v3": _KIMI,  # K2.5's language model is saved under this type too
    "deepseek_v32": _INDEXED,
    "deepseek_v4": Family(
        {"head_dim": 512, "o_groups": 8, "o_lora_rank": 1024, "hc_mult": 4, "index_head_dim": 128, "index_n_heads": 64},
        other_prefixes=("layers",),
        other_heads=("head",),
    ),
    "kimi_k2": _KIMI,
    "kimi_k25": _KIMI,
    "kimi_linear": Family(
        {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32"}
        | {"first_k_dense_replace": 1, "n_shared_experts": 1},
        can_tie=False,
        state="KDA",
    ),
    "glm4_moe": Family({"num_key_value_heads": 8, "first_k_dense_replace": 1}, attention_bias=("qkv",)),
    "glm4_moe_lite": _DEEPSEEK.having({"first_k_dense_replace": 1}),
    "glm_moe_dsa": _INDEXED.having({"index_n_heads": 32}),
    "gpt_oss": Family(
        {"head_dim": 64, "num_key_value_heads": 8, "attention_bias": True, "sliding_window": 128}, windows="alternate"
    ),
    "minimax_m2": Family({"num_key_value_heads": 8, "head_dim": 128}, qk_norm="whole", attention_bias=()),
    "minimax_m3": Family(
        {"num_key_value_heads": 4, "head_dim": 128, "index_n_heads": 4, "index_head_dim": 128, "swiglu_limit": 7.0}
        | {"dense_intermediate_size": 12288, "intermediate_size": 3072, "shared_intermediate_size": 3072},
        qk_norm="head",
        attention_bias=(),
    ),
    "mimo": _QWEN2,
    "mimo_v2_flash": Family(
        {"num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 129}
        | {"add_swa_attention_sink_bias": True},
        attention_bias=("qkv",),
        has_sliding_heads=True,
    ),
    "step3p5": Family(
        {"num_key_value_heads": 8, "head_dim": 128, "share_expert_dim": 1280, "use_head_wise_attn_gate": True},
        qk_norm="head",
        reads_mlp_bias=True,
        has_sliding_heads=True,
    ),
    "nemotron-nas": _LLAMA.having({}, norms=0),  # a layer has a norm for each part that it has: see parameters.py
    "nemotron_h": Family(
        {"num_key_value_heads": 8, "head_dim": 128, "n_groups": 8, "conv_kernel": 4, "ssm_state_size": 128}
        | {"use_conv_bias": True, "mamba_ssm_cache_dtype": "float32"},
        norms=1,
        attention_bias=(),
        reads_mlp_bias=True,
        can_tie=False,
        state="Mamba-2",
        mlp="mixer",
        other_prefixes=("backbone.layers",),
    ),
    "cohere2": Family(
        {"tie_word_embeddings": True, "sliding_window": 4096, "sliding_window_pattern": 4}, norms=1, windows="pattern"
    ),
    "granite": _LLAMA,
    "olmo2": Family(qk_norm="whole"),
    "phi3": Family(attention_bias=(), windows="all", stored_merged=("attn_qkv", "mlp_gate_up")),
    "smollm3": _LLAMA.having(
        {"num_key_value_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False}, windows="no_rope"
    ),
}
OTHER_NAMES = {"deepseek_ref": "deepseek_v4", "minimax_m3_vl": "minimax_m3", "step3p7": "step3p5"}
UNNAMED = _LLAMA.having({}, windows="all")  # a config with no model_type
