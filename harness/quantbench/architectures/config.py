"""Checked access to the fields of a config.json."""

from collections.abc import Mapping
from typing import Any

from quantbench.errors import InputError

MAX_DIMENSION = 2**20
MAX_LAYERS = 1024


class Config:
    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        # A multimodal model keeps its language model's fields apart.
        text = fields.get("text_config")
        self.fields = {**fields, **text} if isinstance(text, dict) else fields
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
