"""What each layer of a decoder mixes its tokens with, and how far back it looks."""

from quantbench.checkpoints.architectures.config import Config

FULL, SLIDING, CHUNKED, STATE = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
DENSE_ONLY, EXPERTS_ONLY = "mlp", "moe"  # layers of the Nemotrons that mix no tokens
MAX_WINDOW = 2**31

_KINDS = {kind: kind for kind in (FULL, SLIDING, CHUNKED, STATE)} | {"attention": FULL}
_INDEXED = {"indexed_attention": FULL, "deepseek_sparse_attention": FULL}  # they read few tokens, and keep all
BLOCK_SPARSE = "minimax_m3_sparse"  # likewise
_OWN_KINDS = {"minimax_m3": {BLOCK_SPARSE: FULL}, "nemotron-nas": {DENSE_ONLY: DENSE_ONLY}}
_BLOCKS = {FULL: FULL, "attention": FULL, "*": FULL, STATE: STATE, "mamba": STATE, "m": STATE}
_BLOCKS |= {DENSE_ONLY: DENSE_ONLY, "-": DENSE_ONLY, EXPERTS_ONLY: EXPERTS_ONLY, "e": EXPERTS_ONLY}


def layer_kinds(config: Config) -> list[str]:
    if blocks := config.blocks:
        return _translated(config, [str(block).lower() for block in blocks], _BLOCKS)
    if config.model_type == "deepseek_v4":  # compressed.py tells its layers apart
        return [FULL] * len(config.layers)
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if named := config.for_each_layer("layer_types"):
        own = _OWN_KINDS.get(config.model_type, _INDEXED if config.get("index_head_dim") else {})
        kinds = _translated(config, named, _KINDS | own)
    elif config.size("linear_num_value_heads", default=0):
        interval = config.size("full_attention_interval", default=4)
        kinds = [STATE if (layer + 1) % interval else FULL for layer in config.layers]
    elif config.model_type == "llama4":
        interval, rope = config.size("no_rope_layer_interval", default=4), config.for_each_layer("no_rope_layers")
        kinds = [CHUNKED if (rope[i] != "0" if rope else (i + 1) % interval) else FULL for i in config.layers]
    else:
        kinds = [SLIDING if has_window and _slides(config, layer) else FULL for layer in config.layers]
    if config.family.has_global_heads:
        kinds[-1] = FULL
    unbounded = {SLIDING: not has_window, CHUNKED: not config.get("attention_chunk_size")}
    return [FULL if unbounded.get(kind) else kind for kind in kinds]


def attention_layers(config: Config) -> list[int]:
    return [layer for layer, kind in enumerate(layer_kinds(config)) if kind in (FULL, SLIDING, CHUNKED)]


def state_layers(config: Config) -> list[int]:
    """Gated DeltaNet, KDA or Mamba-2"""
    return [layer for layer, kind in enumerate(layer_kinds(config)) if kind == STATE]


def window_of(config: Config, kind: str) -> int | None:
    """The most tokens that a layer of this kind attends to."""
    field = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}.get(kind)
    return config.size(field, limit=MAX_WINDOW) if field else None


def first_sharing_layer(config: Config) -> int:
    """From this layer on, keys and values are those of an earlier one."""
    count = len(config.layers)
    return count - config.size("num_kv_shared_layers", default=0, limit=count - 1)


def _translated(config: Config, names: list[str], known: dict[str, str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise config.error(
            f"layer {names.index(unknown[0])} is of the type {unknown[0]!r}, whose weights and cache quantbench cannot "
            f"size in this family: it knows {', '.join(known)}"
        )
    return [known[name] for name in names]


def _slides(config: Config, layer: int) -> bool:
    """Older configs leave the pattern to each family's code."""
    match config.family.windows:
        case "alternate":
            return layer % 2 == 0
        case "pattern":
            return (layer + 1) % config.size("sliding_window_pattern") != 0
        case "upper":
            return layer >= config.size("max_window_layers", default=0)
        case "lower_even":
            return layer % 2 == 0 and layer < config.size("max_window_layers", default=0)
        case "no_rope":
            return (layer + 1) % config.size("no_rope_layer_interval", default=4) == 0
    return config.family.windows == "all"
