"""A saved run of each older format, as one of the next. No other code knows what the older ones lacked."""

from dataclasses import dataclass
from typing import Any

from quantbench.files.schema import read_as
from quantbench.files.versioned import Fields

_BACKENDS = {"ort": "onnxruntime", "trtllm": "tensorrt_llm"}
_PARO_ROLES = {
    "paro_int4": "paro_int4",
    "paro_mxfp4_two_pass": "two-pass",
    "paro_mxfp4_fused": "fused",
    "paro_mxfp4_single": "single",
}


@dataclass(frozen=True)
class _LinearCase:
    kernel: str
    K: float
    N: float
    rows: float
    gbps: float
    bits_per_weight: float
    dtype: str


def from_1_to_2(run: Fields) -> Fields:
    """In format 1, every kernel case was a linear layer that accumulated in float32."""
    run.setdefault("untimed_checks", [name for name in run.get("failures", ()) if not name.startswith("test_linear[")])
    for entry in run["benchmarks"]:
        info = entry["extra_info"]
        if "model_sites" in info:
            info |= _added_to(read_as(_LinearCase, info))
        elif info.get("kind") == "ranks":
            info["unknown_conditions"] = ["dtype", "activations", "accumulate", "zero_points"]
    return run


def from_2_to_3(run: Fields) -> Fields:
    """In format 2, only its back end told that a kernel's calls overlapped."""
    for entry in run["benchmarks"]:
        info = entry["extra_info"]
        if "model_sites" in info:
            info.setdefault("overlaps", info["backend"] == "cuda_overlapped")
    return run


def from_3_to_4(run: Fields) -> Fields:
    """Nothing is missing. But a reader of format 3 would take a server's request rate for a number of clients."""
    return run


def backend_of(kernel: str) -> str:
    """In format 1, its name was all that told of a kernel's back end."""
    prefix = kernel.partition("_")[0]
    return _BACKENDS.get(prefix, prefix)


def _added_to(case: _LinearCase) -> dict[str, Any]:
    moved_bytes = case.K * case.N * case.bits_per_weight / 8
    moved_bytes += case.rows * (case.K + case.N) * (4 if case.dtype == "float32" else 2)
    return {
        "op": "linear",
        "accumulate": "float32",
        "zero_points": "exact",
        "backend": backend_of(case.kernel),
        "paro_role": _PARO_ROLES.get(case.kernel.partition("_")[2]),
        "tflops": 2 * case.rows * case.K * case.N * case.gbps / (moved_bytes or 1) / 1e3,
    }
