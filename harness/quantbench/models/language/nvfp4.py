"""Post-training quantization to NVFP4 with ModelOpt, measured on the checkpoint that it exports."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantbench.checkpoints.checkpoint import open_checkpoint
from quantbench.errors import InputError
from quantbench.formats.schemes import NVFP4
from quantbench.models.language import settings
from quantbench.models.language.exported import as_exported, on_kernels, preview, read_export
from quantbench.models.language.layers import Group, linear_layers, matches, require_matched, with_layers
from quantbench.models.language.modelopt_calls import Calibrated, left_alone
from quantbench.models.language.output import Manifest, replacing, require_replaceable, write_manifest
from quantbench.models.language.placement import model_device
from quantbench.models.language.result import Quantized, TimedModel
from quantbench.models.language.sensitivity import rank_and_spare
from quantbench.models.language.study import Sizes, Study, open_study
from quantbench.models.language.unloaded import with_unloaded
from quantbench.models.options import one_of, one_or_many

HEAD_PATTERNS = ("*lm_head*", "*mtp*")


@dataclass(frozen=True)
class _Assignment:
    ranked: list[Group]  # NVFP4 unless they prove sensitive
    pinned: list[str]  # FP8
    unreached: list[str]  # FP8 too, with no calibration, since the model's forward never calls them


@torch.inference_mode(False)
@torch.no_grad()
def quantize_nvfp4(
    model: nn.Module | str | Path,
    inputs: Any = None,
    *,
    out: str | Path,
    calibration: Any = None,
    tokenizer: Any = None,
    budget: float | str = settings.BUDGET,
    fp8: Iterable[str] = (),
    keep: Iterable[str] = (),
    fallback: str = "fp8",
    device: str = "auto",
    tokens: int = settings.EVALUATION_TOKENS,
    samples: int = settings.NVFP4_SAMPLES,
    sample_tokens: int | None = None,
) -> Quantized:
    """Export a copy of `model` to the folder `out` in ModelOpt's layout, and measure that export.

    `model`, `inputs`, `calibration`, `tokenizer` and `keep` are as in `quantize_torch`, but calibration is required.
    Layers that match a pattern in `fp8` are FP8. The head, MTP heads and the sensitive layers take `fallback`, which
    is "fp8" or "float". The result's `model` is the export on our reference: exact, and slow.
    """
    budget, fallback = settings.parse_budget(budget), one_of("fallback", fallback, settings.FALLBACKS)
    settings.require_extra("modelopt", "nvfp4")
    place = model_device(one_of("device", device, settings.DEVICES))
    sizes = Sizes(tokens, samples, settings.SAMPLE_TOKENS[place.type] if sample_tokens is None else sample_tokens)
    require_replaceable(out := Path(out).expanduser())
    study = open_study(model, inputs, calibration, tokenizer, sizes, place)
    if not study.calibration:
        raise InputError("NVFP4 takes its activation scales from calibration: give calibration batches")

    fp8, keep = one_or_many(fp8), one_or_many(keep)
    whole = with_unloaded(study, [*HEAD_PATTERNS, *fp8, *keep])
    assignment = _assign_formats(study, whole, fp8, keep, fallback)
    _require_kernels(study, place)
    candidates = [name for group in assignment.ranked for name in group]
    calibrated = Calibrated(study, whole, candidates + assignment.pinned, assignment.unreached)

    def formats_sparing(spared: Collection[str]) -> dict[str, str]:
        in_fp8 = [*assignment.pinned, *(spared if fallback == "fp8" else ())]
        return {name: "nvfp4" for name in candidates if name not in spared} | dict.fromkeys(in_fp8, "fp8")

    @cache
    def previewed(name: str, format_name: str) -> nn.Module:
        return preview(floats[name], format_name, calibrated.input_amax(name))

    def build(spared: Collection[str]) -> nn.Module:
        return with_layers(study.model, {n: previewed(n, kind) for n, kind in formats_sparing(spared).items()})

    floats = linear_layers(study.model)
    damage, spared = rank_and_spare(
        study, assignment.ranked, {name: previewed(name, "nvfp4") for name in candidates}, build, budget
    )
    formats = formats_sparing(spared) | dict.fromkeys(assignment.unreached, "fp8")
    previewed.cache_clear()

    with replacing(out) as folder:
        stored_names = calibrated.export(formats, assignment.ranked, folder)
        export = open_checkpoint(folder)
        exported = read_export(export, stored_names, formats)
        layers = {
            name: as_exported(exported[name].copy(place), layer.bias)
            for name, layer in floats.items()
            if name in exported
        }
        reference, timed = with_layers(study.model, layers).eval(), on_kernels(layers, place)
        # Such as a vision tower, which a causal language model does not load.
        left_out = set(study.checkpoint.store.tensors if study.checkpoint else ()) - export.store.tensors.keys()
        notes = {
            "kernels": sorted({layer.kernel for layer in timed.values()}),
            "pinned_fp8": [*assignment.pinned, *assignment.unreached],
            "untied_head_bytes": _untied_head_bytes(study, formats),
            "tensors_left_out": len(left_out),
        }
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        variant = TimedModel("nvfp4", size, with_layers(study.model, timed).eval(), notes)
        result = Quantized(study, "nvfp4", reference, variant, formats, damage, budget)
        write_manifest(folder, _manifest(study, result))
    return result


def _assign_formats(study: Study, whole: nn.Module, fp8: list[str], keep: list[str], fallback: str) -> _Assignment:
    layers = linear_layers(whole)
    if not layers:
        raise InputError(f"{study.name} has no nn.Linear layer to quantize: give a model that has")
    require_matched([*fp8, *keep], layers)
    asked = {name for name in layers if matches(name, fp8)}
    kept = {name for name in layers if matches(name, keep)}
    # No NVFP4 block may be partial.
    unfit = {name for name, layer in layers.items() if layer.in_features % NVFP4.block[1]}
    special = unfit | {name for name in layers if name == study.head or matches(name, HEAD_PATTERNS)}
    if clash := sorted(asked & kept):
        raise InputError(f"{clash[0]} matches both a pattern for FP8 and one for float: narrow one of them")
    alone = left_alone(layers) - asked - {study.head}

    assignment = _Assignment([], [], [])
    groups = study.groups(name for name in linear_layers(study.model) if name not in alone)
    for group in groups:
        if kept.intersection(group) and asked.intersection(group):
            raise InputError(f"engines merge {', '.join(group)}, so they need one format: name them all alike")
        if asked.intersection(group) or (special.intersection(group) and fallback == "fp8" and kept.isdisjoint(group)):
            assignment.pinned.extend(group)
        elif kept.isdisjoint(group) and special.isdisjoint(group):
            assignment.ranked.append(group)
    heads = {name for name in layers if matches(name, HEAD_PATTERNS) and fallback == "fp8"} - alone - kept
    assignment.unreached.extend(sorted((asked | heads).difference(*groups)))
    if not assignment.ranked:
        raise InputError(
            f"{study.name} has no layer left for NVFP4: it takes nn.Linear layers whose inputs are a multiple of 16 "
            "wide and that no pattern names"
        )
    return assignment


def _require_kernels(study: Study, place: torch.device) -> None:
    """Find out now, not after calibrating, that there is no compiler."""
    small, amax = nn.Linear(128, 128, device="meta").to_empty(device=place), torch.ones((), device=place)
    small.weight.fill_(1)
    on_kernels({name: preview(small, name, amax) for name in ("nvfp4", "fp8")}, place)


def _untied_head_bytes(study: Study, quantized: Collection[str]) -> int:
    if study.head is None or study.head not in quantized:
        return 0
    weight = study.model.get_parameter(f"{study.head}.weight")
    owners = sum(parameter is weight for _, parameter in study.model.named_parameters(remove_duplicate=False))
    return weight.numel() if owners > 1 else 0


def _manifest(study: Study, result: Quantized) -> Manifest:
    manifest = Manifest("nvfp4", model=study.name, shares=result.shares)
    if study.tokenizer is not None:
        window = study.evaluation[0][:1]
        best = study.metric.run(result.model, window).log_softmax(1).max(1)
        manifest.tokens = window[0, :-1].tolist()
        manifest.predictions, manifest.logprobs = best.indices.tolist(), best.values.tolist()
    return manifest
