"""All that a module of one family is called: in transformers, in the files that it saves, and by the family's maker."""

import re
from contextlib import suppress
from dataclasses import replace

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS, shape_classes
from quantbench.checkpoints.architectures.shapes import HEAD, ShapeClass
from quantbench.errors import InputError

_LAYER_PREFIXES = ("model.layers", "model.language_model.layers", "language_model.model.layers")
_IN_A_LAYER = re.compile(r"(?P<prefix>.*?(?:layers|blocks))\.(?P<layer>\d+)\.(?P<module>.*)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


def as_stored(config: Config, shape: ShapeClass) -> ShapeClass:
    """With only the spellings that have as many projections as this family's checkpoints do."""
    count = 1 if shape.name in config.family.stored_merged else len(shape.spellings[0])
    return replace(shape, spellings=[spelling for spelling in shape.spellings if len(spelling) == count])


class ModuleNames:
    def __init__(self, config: Config) -> None:
        self._prefixes: tuple[str, ...] = _LAYER_PREFIXES
        self._heads: tuple[str, ...] = (HEAD, f"language_model.{HEAD}")
        self._alike: dict[str, tuple[str, ...]] = {}
        with suppress(InputError):  # any file can be read by name, whatever its family
            self._prefixes += config.family.other_prefixes
            self._heads += config.family.other_heads
            for shape in shape_classes(config):
                for modules in zip(*as_stored(config, shape).spellings, strict=True):
                    self._alike |= dict.fromkeys(modules, modules)

    def of(self, name: str) -> tuple[str, ...]:
        """The name itself comes first."""
        others = list(self._heads) if name in self._heads else []
        if (match := _IN_A_LAYER.fullmatch(name)) and not OTHER_TOWERS.search(match["prefix"]):
            expert = _EXPERT.search(match["module"])
            alike = self._alike.get(_EXPERT.sub("0", match["module"]), [match["module"]])
            modules = [_EXPERT.sub(expert[0], module) if expert else module for module in alike]
            others = [f"{prefix}.{match['layer']}.{module}" for prefix in self._prefixes for module in modules]
        return tuple(dict.fromkeys([name, *others]))
