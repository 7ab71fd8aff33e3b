"""MLPs: dense, routed experts and shared experts. Expert 0 stands for its layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from quantbench.checkpoints.architectures.config import MAX_DIMENSION, Config
from quantbench.checkpoints.architectures.layers import DENSE_ONLY, EXPERTS_ONLY, first_sharing_layer, layer_kinds
from quantbench.checkpoints.architectures.shapes import Projections, Routing, ShapeClass, single
from quantbench.formats.splits import Section

Homes = dict[str, tuple[str, str, str]]  # a module -> the names of its gate, up and down; the usual one first

_USUAL, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_MIXTRAL = {"block_sparse_moe.experts.0": _NUMBERED}
_IN_THE_MLP = {"mlp.experts.0": _USUAL}
# Patterns in a quantization config are matched against these, so a family has only the names that it does use.
_OWN_ROUTED: dict[str, Homes] = {
    "mixtral": _MIXTRAL | _IN_THE_MLP,
    "minimax_m2": _MIXTRAL | _IN_THE_MLP,
    "minimax_m3": _MIXTRAL | _IN_THE_MLP,
    "kimi_linear": _MIXTRAL | _IN_THE_MLP,
    "step3p5": {"moe.experts.0": _USUAL} | _IN_THE_MLP,
    "gemma4": {"experts.0": _USUAL, "moe.experts.0": _USUAL},  # vLLM has used the second
    "deepseek_v4": {"ffn.experts.0": _NUMBERED} | _IN_THE_MLP,
    "": _IN_THE_MLP | _MIXTRAL,  # a config with no model_type
}
_OWN_SHARED: dict[str, Homes] = {
    "deepseek_v4": {"ffn.shared_experts": _NUMBERED},
    "minimax_m3": {"block_sparse_moe.shared_experts": _USUAL},
    "kimi_linear": {"block_sparse_moe.shared_experts": _USUAL},
    "step3p5": {"share_expert": _USUAL},
}
_KIMI_LATENT = ("block_sparse_moe.routed_expert_down_proj", "block_sparse_moe.routed_expert_up_proj")
_MLP_KINDS = ("dense", "sparse", "moe", "hash_moe")


def shape_classes(config: Config) -> list[ShapeClass]:
    experts = config.size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    sparse = _sparse_layers(config) if experts else []
    return _dense(config, sparse) + (_routed(config, experts, sparse) + _shared(config, sparse) if sparse else [])


def _sparse_layers(config: Config) -> list[int]:
    if config.blocks:
        return [layer for layer, kind in enumerate(layer_kinds(config)) if kind == EXPERTS_ONLY]
    if config.model_type == "gemma4":
        return list(config.layers) if config.get("enable_moe_block") else []
    if config.model_type == "gemma4_unified":  # it has no experts, whatever fields its config took over
        return []
    if kinds := config.for_each_layer("mlp_layer_types"):
        if unknown := set(kinds).difference(_MLP_KINDS):
            raise config.error(f"mlp_layer_types has {min(unknown)!r}: quantbench knows {', '.join(_MLP_KINDS)}")
        return [layer for layer, kind in enumerate(kinds) if kind != "dense"]
    if config.get("moe_layers") is not None:
        return [layer for layer in config.layers if layer in config.entries("moe_layers")]
    # DeepSeek counts its interval from layer 0, Qwen and Llama from layer 1.
    first, frequency = config.size("first_k_dense_replace", default=0), config.size("moe_layer_freq", default=1)
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    dense = config.entries("mlp_only_layers")
    return [i for i in config.layers if i >= first and i % frequency == 0 and (i + 1) % step == 0 and i not in dense]


def _dense(config: Config, sparse: list[int]) -> list[ShapeClass]:
    if widths := config.entries("mlp_widths"):
        return _by_width(config, widths)
    if config.blocks:
        layers = [layer for layer, kind in enumerate(layer_kinds(config)) if kind == DENSE_ONLY]
    else:  # Gemma 4 has its experts beside the MLP, not in its place
        layers = [layer for layer in config.layers if layer not in sparse or config.model_type == "gemma4"]
    if not layers:
        return []
    homes = {config.family.mlp: _USUAL}
    if config.model_type == "kimi_linear":  # transformers saves its dense MLP under the experts' name too
        homes["block_sparse_moe"] = _USUAL
    width = config.size("intermediate_size_mlp" if config.model_type == "llama4" else "intermediate_size")
    if not config.get("use_double_wide_mlp") or (first_wide := first_sharing_layer(config)) == len(layers):
        return _pair("mlp", homes, config, width, layers)
    narrow, wide = layers[:first_wide], layers[first_wide:]
    return _pair("mlp", homes, config, width, narrow) + _pair("mlp_wide", homes, config, 2 * width, wide)


def _by_width(config: Config, widths: list[int]) -> list[ShapeClass]:
    """A width of 0 stands for a layer with no MLP."""
    alike = defaultdict(list)
    for layer, width in enumerate(widths):
        if type(width) is not int or not 0 <= width <= MAX_DIMENSION:
            raise config.error(f"the MLP of layer {layer} is {width!r} wide: make that from 1 to {MAX_DIMENSION}")
        alike[width].append(layer)
    homes = {config.family.mlp: _USUAL}
    return [shape for width in alike if width for shape in _pair(f"mlp_{width}", homes, config, width, alike[width])]


def _expert_width(config: Config) -> int:
    return config.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")


def _routed(config: Config, experts: int, layers: list[int]) -> list[ShapeClass]:
    family, hidden, width = config.model_type, config.hidden, _expert_width(config)
    routing = Routing(experts, config.size("num_experts_per_tok", "experts_per_token", "top_k_experts", limit=experts))
    homes = _OWN_ROUTED.get(family, {f"{config.family.mlp}.experts.0": _USUAL})
    latent = config.size("moe_latent_size", default=0)
    up, down = _pair("moe", homes, config, width, layers, latent or hidden)
    # Beside the router: its bias in gpt-oss; its scales and three more norms in Gemma 4.
    router = experts * hidden + {"gpt_oss": experts, "gemma4": experts + 4 * hidden}.get(family, 0)
    is_biased, padded_width = (True, width) if family == "gpt_oss" else (False, 0)
    classes = [
        replace(shape, routing=routing, is_biased=is_biased, padded_width=padded_width, beside=beside)
        for shape, beside in ((up, 0), (down, router))
    ]
    if latent:
        is_biased, norm = _has_bias(config), latent if config.get("latent_moe_use_norm") else 0
        inward, outward = ("mixer.fc1_latent_proj", "mixer.fc2_latent_proj") if config.blocks else _KIMI_LATENT
        classes += [
            single("latent_in", "replicated", inward, hidden, Section(latent), layers, is_biased),
            single("latent_out", "replicated", outward, latent, Section(hidden), layers, is_biased, norm),
        ]
    return classes


def _shared(config: Config, layers: list[int]) -> list[ShapeClass]:
    gated_width = config.size("shared_expert_intermediate_size", default=0)  # Qwen's, which has a gate of its own
    count = 1 if config.model_type == "llama4" else config.size("n_shared_experts", default=0)
    width = gated_width or config.size("moe_shared_expert_intermediate_size", default=count * _expert_width(config))
    if not width:
        return []
    module = "shared_expert" if gated_width or config.model_type == "llama4" else "shared_experts"
    homes = _OWN_SHARED.get(config.model_type, {})
    up, down = _pair("shared", homes | {f"{config.family.mlp}.{module}": _USUAL}, config, width, layers)
    return [up, replace(down, beside=config.hidden if gated_width else 0)]


def _has_bias(config: Config) -> bool:
    return bool(config.get("mlp_bias")) and config.family.reads_mlp_bias


def _pair(
    name: str, homes: Homes, config: Config, width: int, layers: Sequence[int], outer: int | None = None
) -> list[ShapeClass]:
    """outer -> width -> outer, which is the hidden size unless it is given"""
    outer, half, is_gated = outer or config.hidden, Section(width), not config.blocks
    # gpt-oss alternates gate and up rows, so a cut must keep each two together.
    fused = (Section(2 * width, heads=width),) if config.model_type == "gpt_oss" else (half, half)
    up: list[Projections] = []
    down: list[Projections] = []
    for home, (gate_name, up_name, down_name) in homes.items():
        if is_gated:
            up += [{f"{home}.{gate_name}": (half,), f"{home}.{up_name}": (half,)}, {f"{home}.gate_up_proj": fused}]
        else:
            up.append({f"{home}.{up_name}": (half,)})
        down.append({f"{home}.{down_name}": (Section(outer),)})
    is_biased = _has_bias(config)
    return [
        ShapeClass(f"{name}_gate_up" if is_gated else f"{name}_up", "column", outer, up, layers, is_biased=is_biased),
        ShapeClass(f"{name}_down", "row", width, down, layers, is_biased=is_biased),
    ]
