"""Gated MLPs: dense, routed experts and shared experts. Expert 0 stands for its layer."""

from collections.abc import Sequence

from quantbench.architectures.config import Config
from quantbench.architectures.shapes import Projections, Routing, ShapeClass
from quantbench.formats.splits import Section

_USUAL = ("gate_proj", "up_proj", "down_proj")
_DENSE = {"mlp": _USUAL}
_ROUTED = {"mlp.experts.0": _USUAL, "block_sparse_moe.experts.0": ("w1", "w3", "w2")}
_SHARED = {"mlp.shared_experts": _USUAL, "mlp.shared_expert": _USUAL}


def shape_classes(config: Config) -> list[ShapeClass]:
    experts = config.size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    sparse = _sparse_layers(config) if experts else []
    classes = []
    if dense := [layer for layer in config.layers if layer not in sparse]:
        classes += _gated_pair("mlp", _DENSE, config, config.size("intermediate_size"), dense)
    if sparse:
        routing = Routing(experts, config.size("num_experts_per_tok", "experts_per_token", limit=experts))
        width = config.size("moe_intermediate_size", "intermediate_size")
        classes += _gated_pair("moe", _ROUTED, config, width, sparse, routing)
        shared_experts = config.size("n_shared_experts", default=0)
        if shared_width := config.size("shared_expert_intermediate_size", default=shared_experts * width):
            classes += _gated_pair("shared", _SHARED, config, shared_width, sparse)
    return classes


def _sparse_layers(config: Config) -> list[int]:
    # DeepSeek counts its interval from layer 0, Qwen from layer 1.
    first, frequency = config.size("first_k_dense_replace", default=0), config.size("moe_layer_freq", default=1)
    step, dense = config.size("decoder_sparse_step", default=1), config.entries("mlp_only_layers")
    return [i for i in config.layers if i >= first and i % frequency == 0 and (i + 1) % step == 0 and i not in dense]


def _gated_pair(
    name: str,
    homes: dict[str, tuple[str, str, str]],
    config: Config,
    width: int,
    layers: Sequence[int],
    routing: Routing | None = None,
) -> list[ShapeClass]:
    half = Section(width)
    # gpt-oss alternates gate and up rows, so a cut must keep each two together.
    fused = (Section(2 * width, heads=width),) if config.model_type == "gpt_oss" else (half, half)
    gate_up: list[Projections] = []
    down: list[Projections] = []
    for home, (gate_name, up_name, down_name) in homes.items():
        gate_up += [{f"{home}.{gate_name}": (half,), f"{home}.{up_name}": (half,)}, {f"{home}.gate_up_proj": fused}]
        down.append({f"{home}.{down_name}": (Section(config.hidden),)})
    return [
        ShapeClass(f"{name}_gate_up", "column", config.hidden, gate_up, layers, routing),
        ShapeClass(f"{name}_down", "row", width, down, layers, routing),
    ]
