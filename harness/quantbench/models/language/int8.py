"""Dynamic INT8 of a model's linear layers, for the CPU."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantbench.errors import InputError
from quantbench.models.language import settings
from quantbench.models.language.int8_backends import choose_backend
from quantbench.models.language.int8_files import save_int8, stored_tensors
from quantbench.models.language.int8_layer import Int8Linear, measure_input_sizes, with_plain_linears
from quantbench.models.language.layers import linear_layers, matches, require_matched, with_layers
from quantbench.models.language.output import require_replaceable
from quantbench.models.language.result import Quantized, TimedModel
from quantbench.models.language.sensitivity import rank_and_spare
from quantbench.models.language.study import Sizes, open_study
from quantbench.models.options import one_or_many


@torch.inference_mode(False)
@torch.no_grad()
def quantize_torch(
    model: nn.Module | str | Path,
    inputs: Any = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    out: str | Path | None = None,
    budget: float | str = settings.BUDGET,
    keep: Iterable[str] = (),
    backend: str = "auto",
    tokens: int = settings.EVALUATION_TOKENS,
    samples: int = settings.INT8_SAMPLES,
    sample_tokens: int | None = None,
) -> Quantized:
    """Quantize a copy of `model` to INT8, and measure it against a float32 copy. Both run on the CPU.

    A language model is a folder, a hub id, or a module with its `tokenizer`; `inputs` and `calibration` are then
    text files, by default the bundled ones. For any other module they are batches; with no `calibration`, every
    layer is quantized, unranked. Layers that match a pattern in `keep` stay in float.
    """
    budget, matmul = settings.parse_budget(budget), choose_backend(backend)
    sizes = Sizes(tokens, samples, settings.SAMPLE_TOKENS["cpu"] if sample_tokens is None else sample_tokens)
    if out is not None:
        require_replaceable(out := Path(out).expanduser())
    study = open_study(model, inputs, calibration, tokenizer, sizes, torch.device("cpu"))
    study = replace(study, model=with_plain_linears(study.model))

    floats, kept = linear_layers(study.model), one_or_many(keep)
    require_matched(kept, floats)
    names = [name for group in study.groups(n for n in floats if not matches(n, kept)) for name in group]
    if not names:
        raise InputError(f"{study.name} calls no nn.Linear layer that is left to quantize: check it and its patterns")
    input_sizes = measure_input_sizes(study, names)
    layers = {name: Int8Linear.from_float(floats[name], input_sizes.get(name), matmul) for name in names}

    def build(spared: Collection[str]) -> nn.Module:
        return with_layers(study.model, {name: layer for name, layer in layers.items() if name not in spared})

    groups = [(name,) for name in names]
    damage, spared = rank_and_spare(study, groups, layers, build, budget) if study.selection else ({}, set())
    quantized = build(spared).eval()

    size = sum(tensor.nbytes for tensor in stored_tensors(quantized).values())
    formats = {name: "int8" for name in names if name not in spared}
    variant = TimedModel("int8", size, quantized, {"backend": matmul.name})
    result = Quantized(study, "torch", quantized, variant, formats, damage, budget)
    if out is not None:
        save_int8(quantized, study.tokenizer, out)
    return result
