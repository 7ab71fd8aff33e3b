"""Reading format 1, in which every kernel case was a linear layer that accumulated in float32."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from quantbench.files.schema import read_as

TIMED_TEST = "test_linear["
DIMENSIONS = ("K", "N")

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


def upgraded(info: Mapping[str, Any]) -> Mapping[str, Any]:
    """One record's extra_info, with the fields that format 2 added."""
    if isinstance(info.get("dimensions"), dict):
        return info
    added: dict[str, Any] = {"dimensions": {name: info[name] for name in DIMENSIONS if name in info}}
    if "model_sites" in info:
        case = read_as(_LinearCase, info)
        moved_bytes = case.K * case.N * case.bits_per_weight / 8
        moved_bytes += case.rows * (case.K + case.N) * (4 if case.dtype == "float32" else 2)
        added |= {
            "op": "linear",
            "accumulate": "float32",
            "zero_points": "exact",
            "backend": backend_of(case.kernel),
            "paro_role": _PARO_ROLES.get(case.kernel.partition("_")[2]),
            "tflops": 2 * case.rows * case.K * case.N * case.gbps / (moved_bytes or 1) / 1e3,
        }
    return {**info, **added}


def backend_of(kernel: str) -> str:
    """Its name was all that told of a kernel's back end."""
    prefix = kernel.partition("_")[0]
    return _BACKENDS.get(prefix, prefix)


def untimed_checks(failures: Iterable[str]) -> list[str]:
    return [name for name in failures if not name.startswith(TIMED_TEST)]
