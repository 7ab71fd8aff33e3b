"""How a checkpoint says that x is quantized. That holds on every device, whichever kernel is fastest there."""

from functools import lru_cache

from quantbench.checkpoints.model import Model, Site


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
