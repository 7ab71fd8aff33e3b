"""Models that were quantized elsewhere: a checkpoint, or a GGUF file, put into the float model's architecture.

Every tensor is taken from the file, not only the quantized ones: AWQ and SmoothQuant move scales into the norms.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from torch import Tensor

from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.checkpoints.gguf.weights import weight_decoders
from quantbench.checkpoints.model import Model
from quantbench.formats.dense import DenseWeight
from quantbench.formats.linear import Linear
from quantbench.models.choose.float_tensors import FloatTensors
from quantbench.models.choose.recipes import Recipe, model_of
from quantbench.models.choose.simulation import LayerPosition, ModelVariant


def gguf_variant(name: str, source: str, recipe: Recipe) -> ModelVariant:
    decoders = weight_decoders(source)

    def read(names: Collection[str]) -> dict[str, Tensor]:
        return {name: decoders[name]() for name in names if name in decoders}

    if not any(method.activations for method in recipe.values()):
        return ModelVariant(name, source, read)
    return ModelVariant(name, source, read, partial(_stored_linear, model_of(recipe)), recipe)


def checkpoint_variant(name: str, recipe: Recipe, layer_prefix: str, converted: FloatTensors) -> ModelVariant:
    """`layer_prefix` is transformers'. `converted` has what a family stores under other names, or in parts."""
    model = model_of(recipe)

    def read(names: Collection[str]) -> dict[str, Tensor]:
        assert model.checkpoint
        found = dict(_read(model.checkpoint, names, layer_prefix, model.layer_prefix))
        return found | converted.read([name for name in names if name not in found])

    return ModelVariant(name, model.source, read, partial(_stored_linear, model), recipe)


def _stored_linear(model: Model, position: LayerPosition) -> Linear:
    assert model.checkpoint
    return model.checkpoint.linear(*position.stored_names(model))


def _read(checkpoint: Checkpoint, names: Iterable[str], prefix: str, its_prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Those that the checkpoint has. One that is quantized, such as a head, is decoded."""
    root, its_root = prefix.removesuffix("layers."), its_prefix.removesuffix("layers.")
    for name in names:
        own = its_root + name.removeprefix(root) if name.startswith(root) else name
        for spelling in (own, own.replace(".mlp.", ".block_sparse_moe."), f"language_model.{own}"):
            module, info = spelling.removesuffix(".weight"), checkpoint.store.tensors.get(spelling)
            is_matrix = module != spelling and (info is None or len(info.shape) == 2)
            if is_matrix and checkpoint.describe(module):
                (part,) = checkpoint.linear(module).parts
                # A float one stays in its own type, in which a head takes half of the memory.
                values = part.weight.values if isinstance(part.weight, DenseWeight) else part.weight.decode()
                yield name, part.rotation.undo_on_weight(values) if part.rotation else values
                break
            if info:
                yield name, checkpoint.store.load(spelling)
                break
