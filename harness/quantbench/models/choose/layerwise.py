"""A model that holds the weights of one decoder layer at a time.

transformers' own forward runs on a skeleton that has no weights, so masks, rotary tables and whatever one layer hands
to the next are its own. A layer is read when it is called, takes all windows of the pass, and is dropped.

    ids -> the embedding's rows -> layer 0 -> ... -> the last norm -> hidden states -> the head, a few rows at a time
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.models.choose.float_tensors import FloatTensors
from quantbench.models.choose.head import Head
from quantbench.models.choose.heap import release_freed_memory
from quantbench.models.choose.model_files import other_model
from quantbench.models.choose.recipes import Recipe
from quantbench.models.choose.simulation import ModelVariant, find_positions
from quantbench.models.language.experts import is_expert_stack, with_separate_experts
from quantbench.models.language.layers import watching, with_layers
from quantbench.models.language.loading import explaining_failure
from quantbench.progress import tracked

# (a linear layer's name, x, y, its bias) -> what replaces y
Watch = Callable[[str, Tensor, Tensor, Tensor | None], Tensor | None]

_STACKED = ("gate_up_proj", "up_proj", "down_proj")


def stored_dtype(model: Model) -> torch.dtype:
    """What transformers and the engines load it in: its config's type, or else that of its first tensor."""
    assert model.checkpoint
    fields, tensors = model.checkpoint.config.fields, model.checkpoint.store.tensors
    types = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
    stored = (types.get(tensors[name].dtype) for name in sorted(tensors))
    named = fields.get("dtype"), fields.get("torch_dtype"), *stored
    return getattr(torch, next(str(name) for name in named if name in types.values()))


def build_skeleton(model: Model) -> tuple[Any, Any]:
    """The model with its parameters on the meta device and its buffers real, and its tokenizer."""
    assert model.checkpoint

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with explaining_failure(origin := model.checkpoint.origin):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
        config = AutoConfig.from_pretrained(origin, trust_remote_code=False)
        with nn.modules.module.register_module_parameter_registration_hook(emptied):
            skeleton = AutoModelForCausalLM.from_config(config, dtype=stored_dtype(model), trust_remote_code=False)
    return skeleton.eval().requires_grad_(False), tokenizer


class LayerwiseModel:
    """It computes in float32 on every device."""

    def __init__(self, model: Model, skeleton: Any, float_recipe: Recipe, device: torch.device) -> None:
        assert model.checkpoint
        self.device, self._skeleton = device, skeleton
        self._floats = FloatTensors(skeleton, model.checkpoint)
        self._floats.require_whole()
        self.float_variant = ModelVariant("the float model", model.source, self._floats.read)
        self.positions = find_positions(with_separate_experts(skeleton), model, float_recipe)
        self.layer_prefix = next(iter(self.positions.values())).prefix
        self._body = self.layer_prefix.partition(".")[0]
        self._parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        stacks = [name for name, module in skeleton.named_modules() if is_expert_stack(module)]
        self._linear_weights = {f"{name}.weight" for name in self.positions}
        self._linear_weights |= {f"{stack}.{name}" for stack in stacks for name in _STACKED}

    def hidden_states(self, variant: ModelVariant, windows: Tensor, doing: str, watch: Watch | None = None) -> Tensor:
        """Ids [B, T] -> [B * (T - 1), H], on the device: what the head takes to predict each next token.

        Under autograd, each layer is read and run again in the backward pass.
        """
        body = self._filled(self._body, variant, self._is_read_later)
        for name, module in body.named_modules(prefix=self._body):
            if isinstance(module, nn.Embedding) and not name.startswith(self.layer_prefix):
                self._read_rows_when_called(module, f"{name}.weight", variant)
        layers: Any = body.get_submodule(self.layer_prefix.removeprefix(f"{self._body}.").rstrip("."))
        steps = tracked(range(len(layers) * (1 + torch.is_grad_enabled())), doing)
        for number, layer in enumerate(layers):
            run = partial(self._run_layer, f"{self.layer_prefix}{number}", variant, watch, steps)
            layer.forward = partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
        cache = variant.cache.new_cache(self._skeleton.config) if variant.cache else None
        output = body(input_ids=windows[:, :-1].to(self.device), past_key_values=cache, use_cache=cache is not None)
        if not torch.is_grad_enabled():
            next(steps, None)  # which ends the bar
        return output.last_hidden_state.flatten(0, 1)

    def head(self, variant: ModelVariant) -> Head:
        release_freed_memory()
        layer = self._skeleton.get_output_embeddings()
        name = next(name for name, module in self._skeleton.named_modules() if module is layer)
        tensors = self._read([name for name, _ in layer.named_parameters(name)], variant)
        weight, bias = tensors[f"{name}.weight"].to(self.device), tensors.get(f"{name}.bias")
        return Head(self._skeleton, self._body, name, weight, bias if bias is None else self._widened(bias))

    def _run_layer(
        self,
        name: str,
        variant: ModelVariant,
        watch: Watch | None,
        steps: Iterator[int],
        *arguments: Any,
        **options: Any,
    ) -> Any:
        next(steps, None)
        release_freed_memory()
        layer = self._filled(name, variant, self._linear_weights.__contains__ if variant.linear else lambda _: False)
        own = {path.removeprefix(f"{name}."): path for path in self.positions if path.startswith(f"{name}.")}
        if variant.linear or watch:
            layer = with_separate_experts(layer)
        for module, path in own.items() if variant.linear else ():
            bias: Any = layer.get_submodule(module).bias
            layer.set_submodule(module, variant.module(self.positions[path], bias, self.device))
        if variant.cache:  # a new one, or the pass would keep every layer's keys, values and states
            cache = variant.cache.new_cache(self._skeleton.config)
            options = {key: cache if hasattr(value, "rounding") else value for key, value in options.items()}
        if watch is None:
            return layer(*arguments, **options)
        biases: dict[str, Any] = {module: layer.get_submodule(module).bias for module in own}
        with watching(layer, own, lambda module, x, y: watch(own[module], x, y, biases[module])):
            return layer(*arguments, **options)

    def _is_read_later(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        is_table = leaf == "weight" and isinstance(self._skeleton.get_submodule(owner), nn.Embedding)
        return is_table or name.startswith(self.layer_prefix) or bool(OTHER_TOWERS.search(name))

    def _filled(self, path: str, variant: ModelVariant, stays_empty: Callable[[str], bool]) -> nn.Module:
        """A copy of one of the skeleton's modules. A buffer, such as a router's bias, is always the float model's."""
        module = with_layers(self._skeleton.get_submodule(path), {})

        def put(name: str, tensor: Tensor) -> None:
            owner, _, leaf = name.removeprefix(f"{path}.").rpartition(".")
            setattr(module.get_submodule(owner), leaf, tensor)

        names = [name for name, _ in module.named_parameters(path, remove_duplicate=False) if not stays_empty(name)]
        tensors = self._read(names, variant)
        for name in names:
            put(name, nn.Parameter(self._widened(tensors.pop(name)), requires_grad=False))
        buffers = {
            name: own for name, own in module.named_buffers(path, remove_duplicate=False) if not stays_empty(name)
        }
        for name, tensor in (buffers | self._floats.read(buffers)).items():
            put(name, self._widened(tensor))
        return module

    def _read(self, names: Collection[str], variant: ModelVariant) -> dict[str, Tensor]:
        """A tied head follows the embedding, unless the file has one of its own."""
        tensors = variant.read(names)
        for name in names:
            empty = self._parameters[name]
            if name not in tensors:
                tied = [other for other, parameter in self._parameters.items() if parameter is empty]
                if not (found := variant.read(tied)):
                    raise InputError(f"{variant.source} lacks {name}: give a whole quantized copy of the same model")
                tensors[name] = next(iter(found.values()))
            if (shape := tensors[name].shape) != empty.shape:
                raise other_model(variant.source, "this model", f"its {name} is {list(shape)}, not {list(empty.shape)}")
        return tensors

    def _read_rows_when_called(self, embedding: nn.Embedding, name: str, variant: ModelVariant) -> None:
        """Only the rows that the ids name are kept, and widened."""

        def look_up(module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            rows, places = arguments[0].unique(return_inverse=True)
            table = self._read([name], variant)[name]
            module.weight = nn.Parameter(self._widened(table[rows.cpu()]), requires_grad=False)
            return places

        def forget(module: nn.Module, *_: object) -> None:
            # Some models ask it for its device, or for a row that only an image needs. Any other use would show.
            unread = torch.full((1, 1), torch.nan, device=self.device).expand(self._parameters[name].shape)
            module.weight = nn.Parameter(unread, requires_grad=False)

        embedding.padding_idx = None
        embedding.register_forward_pre_hook(look_up)
        embedding.register_forward_hook(forget)
        forget(embedding)

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else tensor.dtype)
