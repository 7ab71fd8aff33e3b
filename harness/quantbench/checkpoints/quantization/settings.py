"""Finding a checkpoint's quantization config, wherever its writer put it."""

from collections.abc import Mapping
from typing import Any

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.locations import Location
from quantbench.checkpoints.quantization.writers import OWN_INT8
from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object

# Other names of a quant_method, and what each name also says.
_ALIASES: dict[str, dict[str, str]] = {
    **{name: {"quant_method": "auto-round"} for name in ("auto_round", "intel/auto-round", "inc")},
    **{name: {"quant_method": "compressed-tensors"} for name in ("compressed_tensors", "sparseml")},
    "awq_marlin": {"quant_method": "awq"},
    "gptq_marlin": {"quant_method": "gptq"},
    "modelopt_fp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "modelopt_fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt_mxfp8": {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    "modelopt_mixed": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
}
# Files beside config.json, each with the quant_method that it stands for if it names none.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def quantization_settings(config: Config, location: Location | None = None) -> dict[str, Any]:
    """Flat, with `quant_method` under its usual name. Empty for a float model."""
    settings: dict[str, Any] = {}
    for key in ("compression_config", "quantization_config"):
        if not isinstance(found := config.fields.get(key) or {}, dict):
            raise config.error(f"{key} is not an object: use the config that was saved with the weights")
        settings |= found
    older_method = "compressed-tensors" if config.fields.get("compression_config") else ""
    settings = _normalized(settings, older_method) if settings else {}
    for filename, method in _SIDE_FILES.items():
        if location and filename in location.files:
            # transformers drops from config.json the fields that it does not know, and the side file keeps them.
            side = _normalized(read_object(location.fetch(filename)), method)
            if settings.get("quant_method") in (None, "", side["quant_method"]):
                settings = {**side, **settings, "quant_method": side["quant_method"]}
    if location and not settings and {"quantbench.json", "int8.safetensors"} <= set(location.files):
        if read_object(location.fetch("quantbench.json")).get("quantbench_format") != 1:
            raise InputError(f"{location.name} is in a format that this quantbench does not know: upgrade quantbench")
        return {"quant_method": OWN_INT8}
    return settings


def _normalized(fields: Mapping[str, Any], default_method: str) -> dict[str, Any]:
    settings = dict(fields)
    for key in ("quantization", "quantization_config"):  # ModelOpt's, and that of the first compressed-tensors
        if isinstance(settings.get(key), dict):
            settings = settings.pop(key) | settings
    default_method = default_method or ("modelopt" if "quant_algo" in settings else "")
    method = str(settings.get("quant_method") or settings.get("method") or default_method).strip().lower()
    implied = _ALIASES.get(method, {"quant_method": method})
    return implied | settings | {"quant_method": implied["quant_method"]}
