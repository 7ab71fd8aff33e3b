"""Checked access to the fields of a config.json."""

from collections.abc import Mapping
from typing import Any

from quantbench.errors import InputError

MAX_DIMENSION = 2**20
MAX_LAYERS = 1024

# What transformers takes for a field that a family's config.json leaves out, as Gemma 3's do.
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_HYBRID = {"head_dim": 256, "linear_conv_kernel_dim": 4}
_FAMILY_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "gemma": _GEMMA | {"num_key_value_heads": 16},
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2 | {"vocab_size": 262208},
    "gpt_oss": {"head_dim": 64, "num_key_value_heads": 8, "attention_bias": True, "sliding_window": 128},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": _QWEN_WINDOW | {"num_key_value_heads": 32, "qkv_bias": True},
    "qwen2_moe": _QWEN_WINDOW | {"num_key_value_heads": 16, "qkv_bias": True},
    "qwen3": _QWEN_WINDOW | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _QWEN_WINDOW | {"num_key_value_heads": 4},
    "qwen3_5": _HYBRID | {"num_key_value_heads": 4},
    "qwen3_5_moe": _HYBRID | {"num_key_value_heads": 2},
    "qwen3_next": _HYBRID | {"num_key_value_heads": 2},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False},
}


class Config:
    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        # A multimodal model keeps its language model's fields apart.
        text = fields.get("text_config")
        self.fields = {**fields, **text} if isinstance(text, dict) else fields
        self.fields = {**_FAMILY_DEFAULTS.get(self.model_type, {}), **self.fields}
        self.origin = origin

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type") or "").lower().removesuffix("_text")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", limit=MAX_LAYERS))

    def size(self, *spellings: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        """The first of these fields that is set. With a default, 0 and null count as not set."""
        for name in spellings:
            value = self.fields.get(name)
            if value is None or (value == 0 and default is not None):
                continue
            if type(value) is not int or not 0 < value <= limit:
                raise self.error(f"{name} is {value!r}: set it to a whole number from 1 to {limit}")
            return value
        if default is None:
            raise self.error(f"{spellings[0]} is missing: add it, or use the model's own config.json")
        return default

    def entries(self, name: str) -> list[Any]:
        value = self.fields.get(name) or []
        if not isinstance(value, list):
            raise self.error(f"{name} is {value!r}: make it a list")
        return value

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")
