"""Makers' own words for what other configs say in the usual fields. Each function gives those usual fields.

The facts are those of transformers' config classes and of vLLM's models. Two fields are ours, since no usual one says
it: `value_head_dim`, and `mlp_widths` with a width for each layer.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from quantbench.errors import InputError
from quantbench.formats.schemes import rounded_up

if TYPE_CHECKING:
    from quantbench.checkpoints.architectures.config import Config

Fields = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PLAIN_BLOCK = ("no_op", "n_heads_in_group", "ffn_mult", "intermediate_size", "hidden_act")


def _renamed(config: "Config", **usual: tuple[str, ...]) -> Fields:
    return {name: size for name, spellings in usual.items() if (size := config.size(*spellings, default=0))}


def _from_flags(flags: list[Any], if_set: str, otherwise: str) -> list[str]:
    return [if_set if flag else otherwise for flag in flags]


def _mlp_kinds(config: "Config", usual: list[str]) -> list[str]:
    flags = config.entries("moe_layer_freq")
    return config.entries("mlp_layer_types") or _from_flags(flags, "sparse", "dense") or usual


def _mimo_v2(config: "Config") -> Fields:
    layers = config.layers
    kinds = config.entries("layer_types") or _from_flags(config.entries("hybrid_layer_pattern"), _SLIDING, _FULL)
    kinds = kinds or [_SLIDING if layer and (layer + 1) % 6 else _FULL for layer in layers]
    sliding = {"num_key_value_heads": 2 * config.size("num_key_value_heads")} | _renamed(
        config,
        num_attention_heads=("swa_num_attention_heads",),
        num_key_value_heads=("swa_num_key_value_heads",),
        head_dim=("swa_head_dim",),
        value_head_dim=("swa_v_head_dim",),
    )
    return {
        "layer_types": kinds,
        "per_layer_config": {layer: sliding for layer, kind in enumerate(kinds) if kind == _SLIDING},
        "mlp_layer_types": _mlp_kinds(config, ["sparse" if layer else "dense" for layer in layers]),
        **_renamed(config, value_head_dim=("v_head_dim",), sliding_window=("sliding_window_size",)),
    }


def _minimax_m3(config: "Config") -> Fields:
    sparse = config.get("sparse_attention_config") or {}
    flags = sparse.get("sparse_attention_freq", [])
    if any(flag and not off for flag, off in zip(flags, sparse.get("sparse_disable_index_value", []), strict=False)):
        raise config.error("sparse_disable_index_value gives an indexer values: quantbench sizes only its keys")
    names = {"index_n_heads": "sparse_num_index_heads", "index_head_dim": "sparse_index_dim"}
    return {
        "layer_types": config.entries("layer_types") or _from_flags(flags, "minimax_m3_sparse", _FULL),
        "mlp_layer_types": _mlp_kinds(config, ["sparse"] * len(config.layers)),
        **{usual: sparse.get(own, config.get(usual)) for usual, own in names.items()},
        **_renamed(
            config,
            intermediate_size=("dense_intermediate_size",),
            moe_intermediate_size=("intermediate_size", "moe_intermediate_size"),
            moe_shared_expert_intermediate_size=("shared_intermediate_size",),
        ),
    }


def _step3p5(config: "Config") -> Fields:
    layers = config.layers
    # Both lists may go on, for the MTP layers.
    kinds, mlp_kinds = (config.entries(name)[: len(layers)] for name in ("layer_types", "mlp_layer_types"))
    if (listed := config.get("moe_layers_enum")) is None:
        listed = layers[3:]
    sparse = {int(layer) for layer in (listed.replace(",", " ").split() if isinstance(listed, str) else listed)}
    other = config.get("attention_other_setting") or {}
    heads = config.size("num_sliding_attention_heads", default=0) or other.get("num_attention_heads")
    own = {layer: {"num_attention_heads": heads} for layer, kind in enumerate(kinds) if heads and kind == _SLIDING}
    return {
        "layer_types": kinds,
        "per_layer_config": config.get("per_layer_config") or own,
        "mlp_layer_types": mlp_kinds or ["sparse" if layer in sparse else "dense" for layer in layers],
        **_renamed(
            config,
            num_key_value_heads=("num_attention_groups",),
            num_experts=("moe_num_experts", "n_routed_experts"),
            num_experts_per_tok=("moe_top_k",),
            moe_shared_expert_intermediate_size=("share_expert_dims", "share_expert_dim"),
        ),
    }


def _kimi_linear(config: "Config") -> Fields:
    linear, layers = config.get("linear_attn_config") or {}, config.layers
    recurrent = linear.get("kda_layers", [layer + 1 for layer in layers if not layer or layer % 4])  # counted from 1
    kinds = ["linear_attention" if layer + 1 in recurrent else _FULL for layer in layers]
    names = {"linear_num_heads": "num_heads", "linear_head_dim": "head_dim"}
    names |= {"linear_conv_kernel_dim": "short_conv_kernel_size", "use_full_rank_gate": "use_full_rank_gate"}
    return {
        "layer_types": config.entries("layer_types") or kinds,
        **{usual: linear[own] for usual, own in names.items() if own in linear},
        **_renamed(
            config,
            num_experts_per_tok=("num_experts_per_token",),
            n_shared_experts=("num_shared_experts",),
            moe_latent_size=("routed_expert_hidden_size",),
        ),
    }


def _nemotron_nas(config: "Config") -> Fields:
    """A search has taken the attention or the MLP out of some layers, and given each MLP a width of its own."""
    blocks, heads = config.entries("block_configs"), config.size("num_attention_heads")
    if len(blocks) != len(config.layers):
        raise config.error(f"block_configs has {len(blocks)} entries for {len(config.layers)} layers: correct one")
    kv_heads, widths = {}, []
    for layer, block in enumerate(blocks):
        attention, mlp = block["attention"], block["ffn"]
        if other := [name for part in (attention, mlp) for name in part if part[name] and name not in _PLAIN_BLOCK]:
            raise config.error(f"block_configs sets {other[0]} in layer {layer}, which vLLM does not build: unset it")
        if not attention.get("no_op"):
            kv_heads[layer] = heads // attention["n_heads_in_group"]
        if mlp.get("no_op"):
            widths.append(0)
        else:
            widths.append(mlp.get("intermediate_size") or rounded_up(int(2 * mlp["ffn_mult"] * config.hidden / 3), 256))
    return {
        "layer_types": [_FULL if layer in kv_heads else "mlp" for layer in config.layers],
        "per_layer_config": {layer: {"num_key_value_heads": count} for layer, count in kv_heads.items()},
        "mlp_widths": widths,
    }


_DIALECTS: dict[str, Callable[["Config"], Fields]] = {
    "kimi_linear": _kimi_linear,
    "mimo_v2_flash": _mimo_v2,
    "minimax_m3": _minimax_m3,
    "nemotron-nas": _nemotron_nas,
    "step3p5": _step3p5,
}


def usual_fields(config: "Config") -> Fields:
    try:
        return _DIALECTS[config.model_type](config) if config.model_type in _DIALECTS else {}
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:  # it is a user's JSON
        raise config.error(
            f"its settings for each layer are malformed ({repr(error)[:80]}): use the model's own config.json"
        ) from None
