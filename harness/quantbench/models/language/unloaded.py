"""MTP heads and the like: tensors of a checkpoint that transformers does not load, and an export must not lose."""

import re
from collections.abc import Iterable

from torch import nn

from quantbench.models.language.layers import linear_from, matches, with_layers
from quantbench.models.language.study import Study

_ONE_EXPERT = re.compile(r"\.experts\.\d+\..*")


def with_unloaded(study: Study, patterns: Iterable[str]) -> nn.Module:
    """The study's model, with those of the checkpoint's other tensors that match. Its forward never calls them."""
    model = with_layers(study.model, {})
    if study.checkpoint is None:
        return model
    store, device = study.checkpoint.store, next(model.parameters()).device
    loaded = set(map(_without_wrappers, model.state_dict()))
    for name in sorted(store.tensors, key=lambda name: not name.endswith(".weight")):
        path, _, leaf = name.rpartition(".")
        # transformers loads experts under other names, as one stack.
        if not matches(path, patterns) or _without_wrappers(_ONE_EXPERT.sub(".experts.down_proj", name)) in loaded:
            continue
        tensor = store.load(name).to(device)
        if leaf == "weight" and tensor.ndim == 2 and "embed" not in path:
            parent, _, child = path.rpartition(".")
            _module_at(model, parent).add_module(child, linear_from(tensor))
        else:
            setattr(_module_at(model, path), leaf, nn.Parameter(tensor, requires_grad=False))
    return model


def _without_wrappers(name: str) -> str:
    """transformers adds or drops these as it loads."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _module_at(module: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module
