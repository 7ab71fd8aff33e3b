"""Saving an INT8 model as safetensors, and loading it again. Either back end reads what the other wrote."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from quantbench.checkpoints.safetensors_file import read_header
from quantbench.errors import InputError
from quantbench.models.language.int8_backends import choose_backend
from quantbench.models.language.int8_layer import Int8Linear, with_plain_linears
from quantbench.models.language.layers import converted_copy, linear_layers, with_layers
from quantbench.models.language.loading import build_from_config
from quantbench.models.language.output import Manifest, read_manifest, replacing, write_manifest

# Not model.safetensors, which transformers would open, filling the quantized layers with random weights.
WEIGHTS = "int8.safetensors"


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tied tensor appears once, under its first name."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: t.detach() for name, t in state.items() if first_names.setdefault(id(t), name) == name}


def save_int8(model: Any, tokenizer: Any, out: Path) -> None:
    with replacing(out) as folder:
        tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in stored_tensors(model).items()}
        save_file(tensors, folder / WEIGHTS)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
            model.config.save_pretrained(folder)
            model.generation_config.to_json_file(folder / "generation_config.json")
        write_manifest(folder, Manifest("torch"))


def load_quantized_torch(folder: str | Path, model: nn.Module | None = None, *, backend: str = "auto") -> nn.Module:
    """Load what `quantize_torch` saved, for the CPU.

    A language model is built from its saved config. For any other module, give a float `model` of the same
    architecture; its weights do not matter, and it is left unchanged.
    """
    folder, matmul = Path(folder).expanduser(), choose_backend(backend)
    read_manifest(folder, "torch")
    read_header(folder / WEIGHTS)  # explains a missing or truncated file
    if model is None and not (folder / "config.json").exists():
        raise InputError(f"{folder} is not a language model: also give a float module of the same architecture")
    floats = build_from_config(folder) if model is None else converted_copy(model, torch.device("cpu"), torch.float32)
    floats, saved = with_plain_linears(floats), load_file(folder / WEIGHTS)

    def read(name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in saved or (saved[name].shape, saved[name].dtype) != (shape, dtype):
            raise InputError(f"{folder} has no {name} of shape {list(shape)}: give the architecture that was saved")
        return saved[name]

    replacements = {}
    for name, layer in linear_layers(floats).items():
        if f"{name}.codes" in saved:
            n, k = layer.weight.shape
            codes = read(f"{name}.codes", (n, k), torch.int8)
            scales, smoothing = read(f"{name}.scales", (n,)), read(f"{name}.smoothing", (k,))
            replacements[name] = Int8Linear(codes, scales, smoothing, layer.bias, matmul)
    loaded = with_layers(floats, replacements).eval()
    wanted = stored_tensors(loaded)
    for name, tensor in wanted.items():
        tensor.copy_(read(name, tuple(tensor.shape), tensor.dtype))
    if extra := sorted(saved.keys() - wanted.keys()):
        raise InputError(f"{folder} holds {extra[0]}, which the model lacks: give the architecture that was saved")
    return loaded
