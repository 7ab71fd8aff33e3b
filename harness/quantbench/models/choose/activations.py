"""How x is quantized: as a device's native instruction needs it, or, on every device, as a checkpoint declares."""

from functools import lru_cache

from quantbench.checkpoints.model import Model, Site
from quantbench.formats.schemes import Scheme

# The formats whose weights one matrix instruction takes as stored, with the way in which it needs x.
# Any other format is widened inside the kernel, which saves only bytes.
_16_BIT: dict[str, str | None] = {"dense": None}
_INT8 = _16_BIT | {"int8": "int8/token"}
_FP8 = _INT8 | {"fp8": "e4m3/token"}
_FP4 = _FP8 | {"mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_NATIVE = {
    "cpu": _INT8,
    "sm70": _16_BIT,
    "sm80": _INT8,
    "sm89": _FP8,
    "sm90": _FP8,
    "sm100": _FP4,
    "sm120": _FP4,
    "gfx1201": _FP8,
}


def is_native(target: str, scheme: Scheme) -> bool:
    return scheme.base in _NATIVE[target]


def native_activations(target: str | None, scheme: Scheme) -> str | None:
    return _NATIVE.get(target or "", {}).get(scheme.base)


def declares_activations(model: Model) -> bool:
    """A GGUF file does not: llama.cpp's kernels choose."""
    return model.checkpoint is not None and model.checkpoint.quant_method not in ("", "gguf")


@lru_cache(maxsize=256)
def declared_activations(model: Model, site: Site) -> dict[int, list[str | None]]:
    """The number of each layer -> the distinct ways of its projections. None is float."""
    assert model.checkpoint
    declared = {}
    for layer in site.layers:
        projections = (model.checkpoint.describe(f"{model.layer_prefix}{layer}.{name}") for name in site.projections)
        declared[layer] = list(dict.fromkeys(stored.activations for stored in projections if stored))
    return declared


def may_take_x_as(model: Model, site: Site, activations: str | None) -> bool:
    """Whether a kernel with those activations can serve any layer of the site."""
    if declares_activations(model):
        return [activations] in declared_activations(model, site).values()
    return not str(activations).endswith("/static")  # a calibrated scale comes only with a checkpoint
