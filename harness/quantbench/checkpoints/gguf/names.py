"""A GGUF's settings and tensors under the names that transformers gives them. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantbench.checkpoints.gguf.header import GgufHeader, GgufTensor

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    # All experts in one tensor, [experts, N, K]
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GATED_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_FOUR_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}
_LLAMA4 = {name: ours.replace("mlp.", "feed_forward.") for name, ours in _IN_A_LAYER.items()}
_SHARED_EXPERTS = {name: ours.replace("expert.", "experts.") for name, ours in _IN_A_LAYER.items()}
_GEMMA4 = {name: ours.replace("mlp.experts.", "experts.") for name, ours in _IN_A_LAYER.items()}
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")

# The field of a config.json, and the architecture's key that holds it.
_SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
}


@dataclass(frozen=True)
class Conversion:
    """What llama.cpp's converter does to one architecture."""

    model_type: str
    names: Mapping[str, str] = field(default_factory=dict)  # where they differ from the usual ones
    pairs_rotary_rows: bool = False  # q and k: ggml rotates adjacent rows, and transformers the two halves of a head
    adds_one_to_norms: bool = False
    tiles_value_heads: bool = False  # GDN: the first value head of every key head, then the second of each
    is_decoded: bool = True  # if not, only its linear layers are read


CONVERSIONS = {
    **{name: Conversion(name, pairs_rotary_rows=True) for name in ("llama", "granite", "smollm3")},
    "mistral3": Conversion("mistral", pairs_rotary_rows=True),
    **{name: Conversion(name) for name in ("qwen2", "qwen3", "olmo2")},
    "qwen2moe": Conversion("qwen2_moe"),
    "qwen3moe": Conversion("qwen3_moe"),
    "qwen35": Conversion("qwen3_5", _GATED_DELTA_NET, adds_one_to_norms=True, tiles_value_heads=True),
    "qwen35moe": Conversion("qwen3_5_moe", _GATED_DELTA_NET, adds_one_to_norms=True, tiles_value_heads=True),
    "gemma": Conversion("gemma", adds_one_to_norms=True),
    **{name: Conversion(name, _FOUR_NORMS, adds_one_to_norms=True) for name in ("gemma2", "gemma3")},
    "phi3": Conversion("phi3", {"ffn_up": "mlp.gate_up_proj"}),
    "gpt-oss": Conversion("gpt_oss", {"ffn_gate_inp": "mlp.router"}),
    "qwen2vl": Conversion("qwen2", is_decoded=False),
    "qwen3vl": Conversion("qwen3", is_decoded=False),
    "qwen3vlmoe": Conversion("qwen3_moe", is_decoded=False),
    "qwen3next": Conversion("qwen3_next", _GATED_DELTA_NET, is_decoded=False),
    "deepseek2": Conversion("deepseek_v3", _SHARED_EXPERTS, is_decoded=False),
    "glm4moe": Conversion("glm4_moe", _SHARED_EXPERTS, is_decoded=False),
    "minimax-m2": Conversion("minimax_m2", is_decoded=False),
    "llama4": Conversion("llama4", _LLAMA4, is_decoded=False),
    "cohere2": Conversion("cohere2", is_decoded=False),
    "gemma4": Conversion("gemma4", _GEMMA4, is_decoded=False),
}


def conversion_of(header: GgufHeader) -> Conversion:
    if header.metadata.get("general.type", "model") != "model" or header.architecture == "clip":
        kind = header.metadata.get("general.type", "projector")
        raise header.error(f"it holds no language model (its type is {kind!r}): name the model's own file")
    if header.architecture not in CONVERSIONS:
        raise header.error(
            f"the weights of architecture {header.architecture!r} are not read, "
            f"only those of {', '.join(CONVERSIONS)}: use the checkpoint that it was converted from"
        )
    return CONVERSIONS[header.architecture]


def whole_setting(header: GgufHeader, key: str, default: int | None = None) -> int:
    value = header.setting(key, default)
    if type(value) is not int or value < 0 or (value == 0 and default != 0):
        raise header.error(f"{header.architecture}.{key} is {value!r}, not a count: convert the model again")
    return value


def layer_count(header: GgufHeader) -> int:
    """Without the layers for multi-token prediction, which come last."""
    return whole_setting(header, "block_count") - whole_setting(header, "nextn_predict_layers", 0)


def decoder_tensors(header: GgufHeader) -> list[GgufTensor]:
    """All but multi-token prediction, and the rotary frequencies, which transformers computes from the config."""
    layers = layer_count(header)
    return [
        tensor
        for name, tensor in header.tensors.items()
        if not name.startswith("rope_") and not ((match := _LAYER.fullmatch(name)) and int(match[1]) >= layers)
    ]


def transformers_name(conversion: Conversion, name: str) -> str | None:
    prefix, names = "", _OUTSIDE_LAYERS
    if match := _LAYER.fullmatch(name):
        prefix, name, names = f"model.layers.{match[1]}.", match[2], {**_IN_A_LAYER, **conversion.names}
    if name in names:
        return prefix + names[name]
    module, _, parameter = name.rpartition(".")
    return f"{prefix}{names[module]}.{parameter}" if module in names and parameter in ("weight", "bias") else None


def config_fields(header: GgufHeader) -> dict[str, Any]:
    """The fields of a config.json that fix the shapes of the layers."""
    conversion = conversion_of(header)
    fields = {name: header.setting(key) for name, key in _SETTINGS.items() if header.setting(key)}
    fields |= {"model_type": conversion.model_type, "num_hidden_layers": layer_count(header)}
    fields |= {name: fields.get(name) for name in ("sliding_window", "head_dim")}  # no family's default
    fields["tie_word_embeddings"] = "output.weight" not in header.tensors
    if embedding := header.tensors.get("token_embd.weight"):
        fields["vocab_size"] = max(embedding.shape[:1], default=0)
    if conversion.model_type == "llama" and "num_experts" in fields:
        fields["model_type"] = "mixtral"
    if conversion.model_type == "llama4":
        fields["intermediate_size_mlp"] = fields.get("intermediate_size")
    if conversion.model_type == "gemma4":
        fields |= _gemma4_fields(header)
    if "kv_lora_rank" in fields:
        # Newer files give the latent's sizes under the plain keys, and the heads' own under these.
        key, value = (
            whole_setting(header, f"attention.{part}_length_mla", header.setting(f"attention.{part}_length"))
            for part in ("key", "value")
        )
        rope = whole_setting(header, "rope.dimension_count")
        fields |= {"qk_rope_head_dim": rope, "qk_nope_head_dim": key - rope, "v_head_dim": value}
    if conversion.names is _GATED_DELTA_NET:
        value_heads = whole_setting(header, "ssm.time_step_rank")
        fields |= {
            "full_attention_interval": whole_setting(header, "full_attention_interval", 4),
            "linear_conv_kernel_dim": whole_setting(header, "ssm.conv_kernel"),
            "linear_num_key_heads": whole_setting(header, "ssm.group_count"),
            "linear_key_head_dim": whole_setting(header, "ssm.state_size"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": whole_setting(header, "ssm.inner_size") // value_heads,
        }
    return fields


def _gemma4_fields(header: GgufHeader) -> dict[str, Any]:
    """Its sizes differ by layer. The first layer slides, and the last does not."""
    slides, kv_heads, widths = (
        found if isinstance(found := header.setting(key), list) and found else [found]
        for key in ("attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length")
    )
    unshared = layer_count(header) - whole_setting(header, "attention.shared_kv_layers", 0)
    return {
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "head_dim": header.setting("attention.key_length_swa"),
        "global_head_dim": header.setting("attention.key_length"),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": any(f"blk.{n}.attn_v.weight" not in header.tensors for n in range(len(slides))[:unshared]),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[0] != widths[-1],
        "enable_moe_block": bool(header.setting("expert_count")),
        "hidden_size_per_layer_input": header.setting("embedding_length_per_layer_input", 0),
    }
