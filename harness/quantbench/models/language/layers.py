"""Finding a model's linear layers, and making copies of it with some of them replaced."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from itertools import chain

import torch
from torch import Tensor, nn

from quantbench.errors import InputError

Group = tuple[str, ...]  # layers that read the same input; an engine merges them, so they share a format


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Not a subclass with a forward of its own, whose behaviour a replacement would lose."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
    }


def converted_copy(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy for inference that shares nothing. It takes no memory on the device that the model is on."""
    memo: dict[int, object] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise InputError("the model has weights that are offloaded or not yet made: load all of it first")
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        memo[id(tensor)] = nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved
    copied = copy.deepcopy(model, memo)
    # Layers are ranked and saved by name, and a bare one has none.
    return (nn.Sequential(copied) if isinstance(copied, nn.Linear) else copied).eval()


def with_layers(model: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    """A model of new modules, which shares the tensors of the old one."""
    memo: dict[int, object] = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    memo |= {id(model.get_submodule(name)): layer for name, layer in replacements.items()}
    changed = copy.deepcopy(model, memo)
    for module in changed.modules() if replacements else ():
        # torch's fused encoder path reads its layers' float weights, and never calls the layers.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return changed


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """`weight` is [N, K]."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


@contextmanager
def watching(
    model: nn.Module, names: Iterable[str], watch: Callable[[str, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Calls `watch(name, x, y)` after each of these layers. What it returns replaces y."""
    with ExitStack() as hooks:
        for name in names:

            def hook(_: nn.Module, args: tuple, kwargs: dict, y: Tensor, name: str = name) -> Tensor | None:
                return watch(name, args[0] if args else kwargs["input"], y)

            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        yield


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern names a layer, the end of a layer's name, or a module that holds layers."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def require_matched(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if names and not any(matches(name, [pattern]) for name in names):
            raise InputError(f"the pattern {pattern!r} matches no linear layer: names look like {next(iter(names))}")


def shares_by_format(layers: Iterable[tuple[str, int]]) -> dict[str, float]:
    """From each layer's format and its number of weights. The largest share comes first."""
    counts: Counter[str] = Counter()
    for format_name, weights in layers:
        counts[format_name] += weights
    return {name: count / counts.total() for name, count in counts.most_common()}
