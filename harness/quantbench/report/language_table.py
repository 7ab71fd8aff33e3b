"""The table that ends `quantize torch` and `quantize nvfp4`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from quantbench.models.language.result import Quantized
from quantbench.phrases import blend, counted, duration, figure
from quantbench.report.sheet import Sheet
from quantbench.results.record import Record

_WORST_SHOWN = 5


def language_json(result: Quantized) -> dict[str, Any]:
    return {
        "within_budget": result.within_budget,
        "variants": [record.details | {"seconds": record.seconds} for record in result.measured],
        "layers": [asdict(layer) for layer in result.layers],
    }


def language_sheets(result: Quantized) -> list[Sheet]:
    base, info = (record.details for record in result.measured)
    place = "the CPU" if info["device"].startswith("cpu") else "the GPU"
    rows = [_row(record, result.measured[0]) for record in result.measured]
    sentences = [
        _shares(result),
        f"A request is {info['workload']}.",
        *_what_was_measured(base, info),
        _verdict(result, info),
    ]
    table = Sheet(f"{info['model']} on {place} ({info['device']})", list(rows[0]), [list(row.values()) for row in rows])
    return [_worst_layers(result, info), table, Sheet(notes=sentences)]


def _row(record: Record, base: Record) -> dict[str, str]:
    info, seconds = record.details, record.seconds
    row = {"<model": blend(info["label"], info.get("shares", {})), "MB": figure(info["size_bytes"] / 1e6)}
    if "step_seconds" in info:
        row |= {"prefill": duration(info["prefill_seconds"]), "decode step": duration(info["step_seconds"])}
    row |= {"request": duration(seconds), "speed": f"{base.seconds / seconds:.2f}x"}
    accuracy = info["accuracy"]
    if "perplexity" not in accuracy:
        return row | {"relative error": f"{accuracy['relative_error']:.2%}"}
    return row | {
        "perplexity": f"{accuracy['perplexity']:.2f}",
        "change": "" if info["is_float"] else f"{info['loss']:+.1%}",
        "KL": f"{accuracy['kl']:.4f}",
        "top-1 agreement": f"{accuracy['top1_agreement']:.1%}",
    }


def _worst_layers(result: Quantized, info: Mapping[str, Any]) -> Sheet:
    ranked = [layer for layer in result.layers if layer.damage is not None]
    unit = "KL" if "perplexity" in info["accuracy"] else "squared error"
    headers = [
        f"<most sensitive of {counted(len(ranked), 'layer')}",
        f"estimated {unit} in {info['label']}",
        "<saved as",
    ]
    rows = [[layer.name, f"{layer.damage:.5f}", layer.format] for layer in ranked[:_WORST_SHOWN]]
    return Sheet("", headers, rows)


def _shares(result: Quantized) -> str:
    shares = ", ".join(f"{share:.1%} {name}" for name, share in result.shares.items())
    head = next((layer for layer in result.layers if layer.is_head), None)
    return (
        f"The decoder's linear weights: {shares}. {head.name} is {head.format}."
        if head
        else f"Linear weights: {shares}."
    )


def _what_was_measured(base: Mapping[str, Any], info: Mapping[str, Any]) -> list[str]:
    sentences = []
    if base["source_bytes"] != base["size_bytes"]:
        sentences.append(f"The source is {figure(base['source_bytes'] / 1e6)} MB as stored; it ran as {base['label']}.")
    if "selection_tokens" in info:
        sentences.append(
            f"Accuracy is on {info['accuracy_samples']} held-out tokens. Others calibrated "
            f"({info['calibration_samples']} samples of {info['sample_tokens']}) "
            f"and chose the layers ({info['selection_tokens']})."
        )
    if "backend" in info:
        sentences.append(f"INT8 runs on the CPU only, here through {info['backend']}.")
    if "kernels" in info:
        sentences.append(
            "Accuracy is the export's on our reference, with activations in NVFP4 and FP8. Times are the export's "
            f"weights on {' and '.join(info['kernels'])}, which treat activations in their own way; "
            "they say nothing of TensorRT-LLM."
        )
        sentences.append("transformers cannot load this export. It is for an engine such as TensorRT-LLM.")
    if untied := info.get("untied_head_bytes"):
        sentences.append(
            f"The head was tied to the embedding, so its FP8 copy adds {figure(untied / 1e6)} MB. "
            "Keep it in float to avoid that."
        )
    if left_out := info.get("tensors_left_out"):
        sentences.append(f"Not exported: {counted(left_out, 'tensor')} that the text model does not use.")
    return sentences


def _verdict(result: Quantized, info: Mapping[str, Any]) -> str:
    change = f"relative error {result.loss:.2%}"
    if "perplexity" in info["accuracy"]:
        change = f"perplexity {result.loss:+.2%} (standard error {info['loss_standard_error']:.2%})"
    budget = f"the budget of {result.budget * 100:g}%"
    if result.within_budget:
        return f"PASSED: {change} is within {budget}."
    return (
        f"FAILED: {change} is over {budget}. Keep more layers in float, "
        "or choose them on more calibration data, of the kind that accuracy is measured on."
    )
