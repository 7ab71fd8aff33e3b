"""The fields of a config that quantbench does not know, and that might therefore change a size."""

import re
from contextlib import suppress

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.kv import kv_layout
from quantbench.checkpoints.architectures.parameters import count_parameters
from quantbench.errors import InputError

_HARMLESS = (
    # Records of the export, and settings of training and generation.
    r"_.*|architectures|auto_map|model_type|.*_version|unsloth.*|is_llama_config|(torch_)?dtype|use_cache|name_or_path",
    r"transformers\.js_config|.*drop(out)?(_.*)?|init(ializer)?_.*|.*loss.*|seq_aux|.*jitter.*|output_(attentions|hidden_states|router_logits)",
    r"pretraining_tp|ep_size|return_dict|id2label|label2id|cache_implementation|num_logits_to_keep|rescale_.*|residual_.*",
    r"(model_max|max|min)_length|do_sample|temperature|top_[kp]|num_(beams|beam_groups|return_sequences)|.*_penalty|typical_p",
    r"use_mamba_kernels|use_parallel_embedding|moe_shared_expert_overlap|(mamba_)?chunk_size|.*token_(ids?|index)",
    # Positions, activations, scales and routing: arithmetic that has no weights.
    r"(.*_)?(rope|rotary)(_(?!head_dim).*)?|.*position_embedding.*|initial_context_length|.*_eps(ilon)?|.*_act(ivation)?",
    r".*softcapping|(embedding|logits?|attn|attention|residual|floor)_(scale|scaling|multiplier)|query_pre_attn_scalar",
    r"attn_temperature_tuning|swiglu_.*|time_step_.*|mamba_dt_.*|hc_sinkhorn_iters|use_bidirectional_attention",
    r"n_group|topk_(group|method)|norm_topk_prob|routed_scaling_factor|scoring_func|index_topk|num_hash_layers",
    r"use_gemma_norm|attention_value_scale|activation_situ_.*|mla_use_nope|partial_rotary_factors|gating",
    r"moe_renormalize|moe_router_(activation_func|scaling_factor)|use_moe_router_bias|num_expert_group|use_grouped_topk",
    r"index_(block_size|topk_blocks|local_blocks)",
    # Read elsewhere: the quantization, and the parts that a plan says it leaves out.
    r"(quantization|compression|text)_config|expert_dtype|.*(vision|audio|image|video|mtp|nextn|projector|projection_hidden).*|mm_.*",
    r"spatial_merge_size|ignore_index|img_token_compression_config",
    # Known, and either settled by other fields or unused by this family.
    r"(num_key_value_heads|head_dim|qk_head_dim|qk_rope_head_dim|intermediate_size(_mlp)?|num_hidden_layers|(mamba_)?expand)",
    r"(use_)?sliding_window(_pattern)?|max_window_layers|full_attention_interval|no_rope_layers?(_interval)?|layer_switch",
    r"first_k_dense_replace|moe_layer_freq|interleave_moe_layer_step|compress_ratios|vocab_size_per_layer_input",
    r"use_qk_norm|qk_norm_type|use_routing_bias|attn_type_list|order_of_interleaved_layers|use_embedding_sharing",
    r"use_gated_activation|use_parallel_block|global_head_dim|num_global_key_value_heads|index_topk_freq",
)
_IS_HARMLESS = re.compile("|".join(f"(?:{pattern})" for pattern in _HARMLESS))
_OF_EXPERTS = re.compile(r".*(expert|moe).*")


def unread_note(config: Config) -> str | None:
    with suppress(InputError):  # a config with too few fields to count its parameters
        kv_layout(config)
        count_parameters(config)
    unread = [name for name, value in config.given.items() if value and name not in config.read]
    if config.blocks:  # its class lists the experts' sizes even where no layer has any
        unread = [name for name in unread if not _OF_EXPERTS.fullmatch(name)]
    if not (unknown := [name for name in unread if not _IS_HARMLESS.fullmatch(name)]):
        return None
    return f"the config sets {', '.join(unknown[:20])}, which quantbench does not know: the sizes may be wrong"
