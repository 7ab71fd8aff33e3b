"""A whole decoder's shape classes, put together from its config, and the built-in models."""

import os
import re
from pathlib import Path

from quantbench.checkpoints.architectures import compressed, gdn, gqa, kda, mamba, mla, mlp
from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.layers import attention_layers, state_layers
from quantbench.checkpoints.architectures.shapes import ShapeClass, single
from quantbench.files.resources import MODEL_CONFIGS
from quantbench.formats.splits import Section

DEFAULT_MODEL = "qwen3.5-27b"
OTHER_TOWERS = re.compile(r"visual|vision|audio|multi_modal|mm_projector|mtp")  # in the names of their tensors
RECURRENT = {"GDN": gdn, "KDA": kda, "Mamba-2": mamba}  # by a family's `state`


def built_in_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(MODEL_CONFIGS.glob("*.json"))}


def model_name(path: Path) -> str:
    """A model's own name, never the place where it is kept."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would follow the hub cache's links to a hash
    if path.suffix.lower() == ".gguf":  # several types of one model share a folder
        path = path.with_name(re.sub(r"-\d{5}-of-\d{5}$", "", path.stem) or "model")
    elif path.is_file():
        path = path.parent if path.name.lower().startswith(("config.", "model.", "model-")) else path.with_suffix("")
    name = path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", name) or "model"


def require_known_family(config: Config) -> None:
    _ = config.family


def shape_classes(config: Config) -> list[ShapeClass]:
    require_known_family(config)
    if config.model_type == "deepseek_v4":
        return [*mlp.shape_classes(config), *compressed.shape_classes(config)]
    classes = []
    if recurrent := state_layers(config):
        classes += RECURRENT[config.family.state].shape_classes(config, recurrent)
    classes += mlp.shape_classes(config)
    if attending := attention_layers(config):
        classes += (mla if config.size("kv_lora_rank", default=0) else gqa).shape_classes(config, attending)
    return classes + _per_layer_inputs(config)


def _per_layer_inputs(config: Config) -> list[ShapeClass]:
    """The small Gemma 4 models gate a second embedding into each layer."""
    if not (width := config.size("hidden_size_per_layer_input", default=0)):
        return []
    hidden, layers = config.hidden, config.layers
    return [
        single("input_gate", "replicated", "per_layer_input_gate", hidden, Section(width), layers),
        single("input_out", "replicated", "per_layer_projection", width, Section(hidden), layers, beside=hidden),
    ]
