"""A whole decoder's shape classes, put together from its config, and the built-in models."""

import os
import re
from pathlib import Path

from quantbench.architectures import gdn, gqa, mla, mlp
from quantbench.architectures.config import Config
from quantbench.architectures.shapes import ShapeClass
from quantbench.resources import MODEL_CONFIGS

DEFAULT_MODEL = "qwen3.5-27b"

# Other families use the same field names for other structures, so guessing would print wrong shapes.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "granite", "olmo2", "phi3", "smollm3"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_next"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3"),
)


def built_in_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(MODEL_CONFIGS.glob("*.json"))}


def model_name(path: Path) -> str:
    """A model's own name, never the place where it is kept."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would follow the hub cache's links to a hash
    if path.is_file():
        path = path.parent if path.name.lower().startswith(("config.", "model.", "model-")) else path.with_suffix("")
    name = path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", name) or "model"


def require_known_family(config: Config) -> None:
    if config.model_type and config.model_type not in MODEL_TYPES:
        raise config.error(
            f"unknown model_type {config.model_type!r}: if its layers are built like one of "
            f"{', '.join(MODEL_TYPES)}, use a copy of the config with that type"
        )


def shape_classes(config: Config) -> list[ShapeClass]:
    require_known_family(config)
    linear = gdn.linear_attention_layers(config)
    full = [layer for layer in config.layers if layer not in linear]
    classes = gdn.shape_classes(config, linear) if linear else []
    classes += mlp.shape_classes(config)
    if full and config.size("kv_lora_rank", default=0):
        classes += mla.shape_classes(config, full)
    elif full:
        hybrid = "linear_num_value_heads" in config.fields
        classes += gqa.shape_classes(config, full, gated=bool(config.fields.get("attn_output_gate", hybrid)))
    return classes
