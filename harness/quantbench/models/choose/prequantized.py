"""Models that were quantized elsewhere: a checkpoint, or a GGUF file, put into the float model's architecture.

Every tensor is taken from the file, not only the quantized ones: AWQ and SmoothQuant move scales into the norms.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.checkpoints.gguf.weights import decoded_weights
from quantbench.errors import InputError
from quantbench.models.choose.activations import declares_activations
from quantbench.models.choose.model_files import other_model
from quantbench.models.choose.recipes import Recipe, model_of
from quantbench.models.choose.simulation import LayerPosition, simulated
from quantbench.models.language.experts import is_expert_stack, with_separate_experts
from quantbench.models.language.layers import linear_layers, with_layers


def gguf_network(network: nn.Module, source: str) -> nn.Module:
    return _with_parameters(network, decoded_weights(source), _language_parameters(network), source)


def checkpoint_network(network: nn.Module, positions: dict[str, LayerPosition], recipe: Recipe) -> nn.Module:
    """`network` is as transformers loaded it, with its experts stacked."""
    model = model_of(recipe)
    assert model.checkpoint
    stacks = (name for name, module in network.named_modules() if is_expert_stack(module))
    in_sites = {f"{name}.weight" for name in positions}
    in_sites |= {f"{stack}.{name}" for stack in stacks for name in ("gate_up_proj", "up_proj", "down_proj")}
    wanted = [name for name in _language_parameters(network) if name not in in_sites]
    others = _read(model.checkpoint, wanted, next(iter(positions.values())).prefix, model.layer_prefix)
    return with_stored_layers(_with_parameters(network, others, wanted, model.source), positions, recipe)


def with_stored_layers(network: nn.Module, positions: dict[str, LayerPosition], recipe: Recipe) -> nn.Module:
    model = model_of(recipe)
    assert model.checkpoint
    network = with_separate_experts(network)
    floats, layers = linear_layers(network), {}
    for name, position in positions.items():
        stored = model.checkpoint.linear(*position.stored_names(model)).copy(floats[name].weight.device)
        method = recipe[position.key_in(recipe)]
        # Experts share a method, and each may declare its own.
        activations = stored.activations if declares_activations(model) else method.activations
        layers[name] = simulated(stored, floats[name].bias, activations, method)
    return with_layers(network, layers)


def _language_parameters(network: nn.Module) -> list[str]:
    return [name for name, _ in network.named_parameters(remove_duplicate=False) if not OTHER_TOWERS.search(name)]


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
                values = part.weight.decode()
                yield name, part.rotation.undo_on_weight(values) if part.rotation else values
                break
            if info:
                yield name, checkpoint.store.load(spelling)
                break


def _with_parameters(
    network: nn.Module, tensors: Iterable[tuple[str, Tensor]], wanted: Iterable[str], source: str
) -> nn.Module:
    """A tied head follows the embedding, unless the file has one of its own."""
    originals = dict(network.named_parameters(remove_duplicate=False))
    new: dict[str, nn.Parameter] = {}
    for name, tensor in tensors:
        if (original := originals.get(name)) is None:
            continue
        if tensor.shape != original.shape:
            raise other_model(source, "this model", f"its {name} is {list(tensor.shape)}, not {list(original.shape)}")
        new[name] = nn.Parameter(tensor.to(original.device, original.dtype), requires_grad=False)
    by_original = {id(originals[name]): parameter for name, parameter in new.items()}
    changed = with_layers(network, {})
    for name in wanted:
        if (parameter := new.get(name, by_original.get(id(originals[name])))) is None:
            raise InputError(f"{source} lacks {name}: give a whole quantized copy of the same model")
        owner, _, leaf = name.rpartition(".")
        setattr(changed.get_submodule(owner), leaf, parameter)
    return changed
