"""Asking a quantization config about one module, by the module's name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.names import ModuleNames
from quantbench.checkpoints.quantization.patterns import Names, is_head, matches
from quantbench.checkpoints.quantization.per_module import ModuleQuantization, SettingError, Settings, contradiction
from quantbench.checkpoints.quantization.writers import MODELOPT_LISTS, WRITERS, auto_round_entry
from quantbench.errors import first_line

_FLOAT_LISTS = ("modules_to_not_convert", "ignored_layers", "exclude", "llm_int8_skip_modules")


class QuantizationConfig:
    """Its methods raise SettingError."""

    def __init__(self, settings: Settings, config: Config) -> None:
        self.method: str = settings["quant_method"]
        self._settings = {"expert_dtype": config.get("expert_dtype"), **settings}
        self._names = ModuleNames(config)

    def of(self, module: str) -> ModuleQuantization | None:
        """None for a module that stays in float."""
        names = self._names.of(module)
        with self._reading():
            rule, settings = self._under_dynamic_rules(names)
            if rule.startswith("-:") or self._is_left_out(settings, names):
                return None
            return WRITERS[self.method].read(settings, names)

    def of_quantized(self, module: str) -> ModuleQuantization:
        """For a module whose tensors show that it is quantized, so that lists of float modules do not matter."""
        names = self._names.of(module)
        with self._reading():
            rule, settings = self._under_dynamic_rules(names)
            if rule.startswith("-:"):
                raise contradiction(f"is quantized, and the dynamic rule {rule!r} leaves it out")
            if declared := WRITERS[self.method].read(settings, names):
                return declared
        listing = {"compressed-tensors": "config_groups", "modelopt": "quantized_layers"}.get(self.method)
        raise contradiction(f"is quantized but in none of the {listing}" if listing else "is not in float")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self.method not in WRITERS:
            raise SettingError(f"has the quant_method {self.method!r}, which is not one of {', '.join(WRITERS)}")
        try:
            yield
        except SettingError:
            raise
        # Writers index into a user's JSON, where any field can be absent or of another type.
        except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
            raise SettingError(
                f"has a missing or malformed field in its {self.method} config ({first_line(error)}): "
                "use the config that was saved with these weights"
            ) from None

    def _under_dynamic_rules(self, names: Names) -> tuple[str, Settings]:
        """GPTQModel's, for any method: the first rule that fits, and the settings under it. "-:" ones come first."""
        rules = self._settings.get("dynamic") or {}
        for rule in sorted(rules, key=lambda rule: not rule.startswith("-:")):
            if matches(["re:" + re.sub(r"^[-+]:", "", rule)], names):
                return rule, {**self._settings, **(rules[rule] or {})}
        return "", self._settings

    def _is_left_out(self, settings: Settings, names: Names) -> bool:
        # Where ModelOpt quantized only the experts again, what it left out is still in FP8.
        lists = _FLOAT_LISTS if settings.get("moe_quant_algo") else (*_FLOAT_LISTS, *MODELOPT_LISTS)
        if any(matches(settings.get(field) or (), names) for field in lists):
            return True
        match self.method:
            case "compressed-tensors" | "quark":
                return False
            case "gptq" | "awq" if settings.get("bits") in (16, 32):
                return True
            case "modelopt":  # a config with no list at all has the default one, which holds the head
                return is_head(names) and not any(map(settings.get, (*MODELOPT_LISTS, "quantized_layers")))
            case "auto-round":
                blocks = settings.get("block_name_to_quantize") or ["layers"]
                is_in_a_block = matches(blocks.split(",") if isinstance(blocks, str) else blocks, names)
                return not is_in_a_block and auto_round_entry(settings, names) is None
        if is_head(names):
            return not settings.get("lm_head")
        listed = [module for group in settings.get("modules_in_block_to_quantize") or () for module in group]
        return bool(listed) and not matches(listed, names)
