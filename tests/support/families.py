"""A tiny config of each model family, and the model that transformers builds from it."""

from support.samples import TINY_HYBRID, TINY_LLAMA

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
