"""The tables of `quantize onnx` and `check`."""

from collections.abc import Callable, Mapping

from quantbench.models.onnx.checker.check import CheckResult
from quantbench.models.onnx.results import QuantizationResult, Variant
from quantbench.phrases import counted, duration, figure
from quantbench.report.sheet import Sheet

_MOST_NAMED = 8
_FIGURES: dict[str, tuple[str, str, Callable[[float], str]]] = {  # key -> heading, name in full, format
    "max_probability_error": ("max prob err", "largest probability error", "{:.3g}".format),
    "relative_error": ("max rel err", "largest relative error", "{:.3g}".format),
    "mean_error": ("mean err", "mean of each case's error", "{:.3g}".format),
    "argmax_changes": ("argmax changes", "argmax changes", str),
    "top1_agreement": ("top-1", "top-1 agreement", "{:.1%}".format),
}


def quantization_sheets(result: QuantizationResult) -> list[Sheet]:
    written = [f"wrote {variant.path} ({variant.setting})" for variant in result.variants[1:] if variant.path]
    return [variant_sheet(result), Sheet(notes=written + _conclusion(result))]


def variant_sheet(result: QuantizationResult) -> Sheet:
    original, *quantized = result.variants
    shown = [key for key in _FIGURES if key in original.accuracy]
    if original.accuracy.get("max_probability_error") is not None and all(
        variant.accuracy.get("error") == variant.accuracy.get("max_probability_error") for variant in quantized
    ):
        shown.remove("relative_error")  # that of logits decides nothing
    headers = ["<variant", "nodes", "size", "smaller", "latency", "faster", *(_FIGURES[key][0] for key in shown), "<"]
    rows = [
        [
            f"{variant.label} *" if variant.pareto else variant.label,
            f"{variant.quantized_nodes}/{result.weighted_nodes}",
            _size(variant.size_bytes),
            f"{original.size_bytes / variant.size_bytes:.2f}x",
            duration(variant.seconds),
            f"{original.seconds / variant.seconds:.2f}x",
            *("" if variant.is_float else _figure(variant.accuracy, key) for key in shown),
            _verdict(result, variant),
        ]
        for variant in result.variants
    ]
    inputs = "with generated inputs" if result.inputs == "generated" else f"of {result.inputs}"
    sentences = [
        f"nodes: quantized, of those with a weight. Latency is the median on the CPU at {result.workload}.",
        *(["* is on the Pareto front of size, latency and error."] if result.search else []),
        *result.notes,
    ]
    title = f"{result.model} against its float model, on {counted(result.cases, 'case')} {inputs}"
    return Sheet(title, headers, rows, sentences)


def _verdict(result: QuantizationResult, variant: Variant) -> str:
    if variant.failures:
        return "over" if variant.accuracy else "broken"
    return "picked" if variant.label == result.picked else "ok" if result.limits and not variant.is_float else ""


def _conclusion(result: QuantizationResult) -> list[str]:
    budget = _budget(result.limits)
    if result.picked:
        original, picked = result.variants[0], result.variant(result.picked)
        worse = " It is slower than the float model." if picked.seconds > original.seconds else ""
        return [f"PASSED: {result.picked} is the {result.search} within the budget ({budget}).{worse}"]
    if result.search:
        return [f"FAILED: no setting is within the budget ({budget}), so nothing was written."]
    if not result.passed:
        failed = (variant for variant in result.variants if variant.failures)
        return [f"FAILED: {variant.label}: {'; '.join(variant.failures)}" for variant in failed]
    if not budget:
        return ["Accuracy was not judged: set --max-error for that."]
    return [f"PASSED: within the budget ({budget})."]


def check_sheet(result: CheckResult) -> Sheet:
    comparison, accuracy = result.comparison, result.comparison.accuracy
    expected = f"what {result.reference} computes" if result.reference else "what they expect"
    rows = [
        ("file", result.model),
        ("bytes", f"{result.size_bytes}{' (with external data)' if result.data_sha256 else ''}"),
        ("sha256", result.sha256),
        *(("sha256 of data", f"{digest} {name}") for name, digest in result.data_sha256.items()),
        ("ONNX Runtime", result.onnxruntime),
        ("cases", f"{result.cases} ({result.inputs}), against {expected}"),
        ("outputs", _some([f"{name} ({kind})" for name, kind in comparison.kinds.items()], ", ")),
        *([("temperature", f"{result.temperature:g}")] if comparison.fewest_classes else []),
    ]
    for key in filter(accuracy.__contains__, _FIGURES):
        cases = f" of {comparison.predictions}{_in_cases(comparison.changed)}" if key == "argmax_changes" else ""
        rows.append((_FIGURES[key][1], _figure(accuracy, key) + cases))
    if "threshold_crossings" in accuracy:
        crossings = f"{accuracy['threshold_crossings']}{_in_cases(comparison.crossed)}"
        rows.append((f"crossings of {result.threshold:g}", crossings))
    if comparison.broken:
        rows.append(("not comparable", f"{len(comparison.broken)}{_in_cases(comparison.broken)}"))

    budget = _budget({name: limit for name, limit in result.limits.items() if name in accuracy})
    verdict = f"PASSED: {budget}" if result.passed else f"FAILED: {'; '.join(result.failures)}"
    sentences = [*(f"WARNING: {warning}" for warning in result.warnings), verdict]
    return Sheet("", ["<", "<"], rows, sentences)


def _figure(accuracy: Mapping[str, float], key: str) -> str:
    return _FIGURES[key][2](accuracy[key]) if key in accuracy else "-"


def _budget(limits: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} at most {limit:g}" for name, limit in limits.items())


def _in_cases(names: list[str]) -> str:
    return f", in: {_some(names, ' | ')}" if names else ""


def _some(names: list[str], between: str) -> str:
    more = [f"and {len(names) - _MOST_NAMED} more (see --json)"] if len(names) > _MOST_NAMED else []
    return between.join(names[:_MOST_NAMED] + more)


def _size(size_bytes: int) -> str:
    return f"{figure(size_bytes / 1e6)} MB" if size_bytes >= 1e6 else f"{figure(size_bytes / 1e3)} kB"
