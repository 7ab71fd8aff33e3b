"""The table that ends `quantize torch` and `quantize nvfp4`."""

from dataclasses import asdict
from typing import Any

from quantbench.models.language.result import Quantized
from quantbench.phrases import blend, counted, duration, figure, percent
from quantbench.report.sheet import Sheet
from quantbench.results.details import ModelResult
from quantbench.results.record import Record

_WORST_SHOWN = 5


def language_json(result: Quantized) -> dict[str, Any]:
    return {
        "within_budget": result.within_budget,
        "variants": [record.extra_info() | {"seconds": record.seconds} for record in result.measured],
        "layers": [asdict(layer) for layer in result.layers],
    }


def language_sheets(result: Quantized) -> list[Sheet]:
    base, variant = (record.model for record in result.measured if record.model)
    conditions = result.measured[-1].conditions
    place = "the CPU" if str(conditions.device).startswith("cpu") else "the GPU"
    rows = [_row(record, result.measured[0]) for record in result.measured]
    sentences = [
        _shares(result),
        f"A request is {conditions.workload}.",
        *_what_was_measured(base, variant),
        _verdict(result, variant),
    ]
    table = Sheet.of_rows(f"{variant.model} on {place} ({conditions.device})", rows)
    return [_worst_layers(result, variant), table, Sheet(notes=sentences)]


def _row(record: Record, base: Record) -> dict[str, str]:
    variant, seconds = record.model, record.seconds
    assert variant
    row = {"<model": blend(variant.label, variant.shares or {}), "MB": figure(variant.size_bytes / 1e6)}
    if variant.prefill_seconds and variant.step_seconds:
        row |= {"prefill": duration(variant.prefill_seconds), "decode step": duration(variant.step_seconds)}
    row |= {"request": duration(seconds), "speed": f"{base.seconds / seconds:.2f}x"}
    accuracy = variant.accuracy
    if "perplexity" not in accuracy:
        return row | {"relative error": f"{accuracy['relative_error']:.2%}"}
    return row | {
        "perplexity": f"{accuracy['perplexity']:.2f}",
        "change": "" if variant.is_float else f"{variant.loss:+.1%}",
        "KL": f"{accuracy['kl']:.4f}",
        "top-1 agreement": f"{accuracy['top1_agreement']:.1%}",
    }


def _worst_layers(result: Quantized, variant: ModelResult) -> Sheet:
    ranked = [layer for layer in result.layers if layer.damage is not None]
    unit = "KL" if "perplexity" in variant.accuracy else "squared error"
    layers = counted(len(ranked), "layer")
    headers = [f"<most sensitive of {layers}", f"estimated {unit} in {variant.label}", "<saved as"]
    rows = [[layer.name, f"{layer.damage:.5f}", layer.format] for layer in ranked[:_WORST_SHOWN]]
    return Sheet("", headers, rows)


def _shares(result: Quantized) -> str:
    shares = ", ".join(f"{share:.1%} {name}" for name, share in result.shares.items())
    if head := next((layer for layer in result.layers if layer.is_head), None):
        return f"The decoder's linear weights: {shares}. {head.name} is {head.format}."
    return f"Linear weights: {shares}."


def _what_was_measured(base: ModelResult, variant: ModelResult) -> list[str]:
    sentences = []
    if base.source_bytes and base.source_bytes != base.size_bytes:
        sentences.append(f"The source is {figure(base.source_bytes / 1e6)} MB as stored; it ran as {base.label}.")
    if variant.selection_tokens is not None:
        sentences.append(
            f"Accuracy is on {variant.accuracy_samples} held-out tokens. Others calibrated "
            f"({variant.calibration_samples} samples of {variant.sample_tokens}) "
            f"and chose the layers ({variant.selection_tokens})."
        )
    if variant.backend:
        sentences.append(f"INT8 runs on the CPU only, here through {variant.backend}.")
    if variant.kernels is not None:
        sentences.append(
            "Accuracy is the export's on our reference, with activations in NVFP4 and FP8. Times are the export's "
            f"weights on {' and '.join(variant.kernels)}, which treat activations in their own way; "
            "they say nothing of TensorRT-LLM."
        )
        sentences.append("transformers cannot load this export. It is for an engine such as TensorRT-LLM.")
    if untied := variant.untied_head_bytes:
        sentences.append(
            f"The head was tied to the embedding, so its FP8 copy adds {figure(untied / 1e6)} MB. "
            "Keep it in float to avoid that."
        )
    if left_out := variant.tensors_left_out:
        sentences.append(f"Not exported: {counted(left_out, 'tensor')} that the text model does not use.")
    return sentences


def _verdict(result: Quantized, variant: ModelResult) -> str:
    change = f"relative error {result.loss:.2%}"
    if "perplexity" in variant.accuracy:
        change = f"perplexity {result.loss:+.2%} (standard error {variant.loss_standard_error:.2%})"
    budget = f"the budget of {percent(result.budget)}"
    if result.within_budget:
        return f"PASSED: {change} is within {budget}."
    return (
        f"FAILED: {change} is over {budget}. Keep more layers in float, "
        "or choose them on more calibration data, of the kind that accuracy is measured on."
    )
