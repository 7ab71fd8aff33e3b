"""Checked access to the fields of a config.json."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from quantbench.checkpoints.architectures.dialects import usual_fields
from quantbench.checkpoints.architectures.families import FAMILIES, OTHER_NAMES, UNNAMED, Family
from quantbench.errors import InputError

MAX_DIMENSION = 2**20
MAX_LAYERS = 1024
_TIED = "tie_word_embeddings"


class Config:
    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self.origin = origin
        self.read: set[str] = set()  # the fields that have been asked for
        # A multimodal model keeps its language model's fields apart.
        text = fields.get("text_config")
        self.is_nested = isinstance(text, dict)
        self.given = {**fields, **text} if isinstance(text, dict) else dict(fields)
        self._type_field = "text_config.model_type" if isinstance(text, dict) and "model_type" in text else "model_type"
        named = str(self.given.get("model_type") or "").lower().removesuffix("_text")
        self.model_type = OTHER_NAMES.get(named, named)
        self.fields = {**FAMILIES.get(self.model_type, UNNAMED).defaults, **self.given}
        # The head belongs to the outer model. Only Qwen2-VL lets the inner one tie it too.
        if _TIED in fields and not (self.model_type.startswith("qwen2") and self.fields[_TIED]):
            self.fields[_TIED] = fields[_TIED]
        self.fields |= usual_fields(self)

    def having(self, fields: Mapping[str, Any]) -> "Config":
        changed = copy(self)
        changed.fields = {**self.fields, **fields}
        return changed

    @property
    def family(self) -> Family:
        if self.model_type and self.model_type not in FAMILIES:
            raise self.error(
                f"unknown {self._type_field} {self.given['model_type']!r}: its layers may be built in ways that its "
                "fields do not show. Give its sizes by hand: --shape=KxN to the suite, or --params, --layers, "
                f"--kv-heads and --head-dim to plan. The known families are {', '.join(sorted(FAMILIES))}"
            )
        return FAMILIES.get(self.model_type, UNNAMED)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> range:
        if blocks := self.blocks:
            return range(len(blocks))
        return range(self.size("num_hidden_layers", limit=MAX_LAYERS))

    @property
    def blocks(self) -> list[Any]:
        """Nemotron-H has one mixer or one MLP in each layer, and lists them in place of a count."""
        if self.model_type != "nemotron_h":
            return []
        pattern = str(self.get("hybrid_override_pattern") or "")
        blocks = self.entries("layers_block_type") or self.entries("layer_types") or list(pattern)
        if not 0 < len(blocks) <= MAX_LAYERS:
            raise self.error(f"hybrid_override_pattern has {len(blocks)} layers: give it from 1 to {MAX_LAYERS}")
        return blocks

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.fields.get(name, default)

    def size(self, *spellings: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        """The first of these fields that is set. With a default, 0 and null count as not set."""
        self.read.update(spellings)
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
        value = self.get(name) or []
        if not isinstance(value, list):
            raise self.error(f"{name} is {value!r}: make it a list")
        return value

    def for_each_layer(self, name: str) -> list[str]:
        """A list with a word for each layer, or an empty one."""
        words = [str(word).lower() for word in self.entries(name)]
        if words and len(words) != len(self.layers):
            raise self.error(f"{name} has {len(words)} entries for {len(self.layers)} layers: correct one")
        return words

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")
