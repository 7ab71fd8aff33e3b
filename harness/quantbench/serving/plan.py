"""How many tokens of KV cache fit beside the weights. Arithmetic: nothing here is measured."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from quantbench.architectures.kv import KvLayout
from quantbench.formats.splits import MAX_WORLD
from quantbench.records.files import VERSION_FIELD
from quantbench.serving.engine_log import Allocation
from quantbench.serving.footprint import KV_FORMATS, STORED, Footprint, kv_bits
from quantbench.serving.limits import require_within

FORMAT_VERSION = 1
GIB = 2**30

_WEIGHTS, _KV = ("bf16", "fp8", "int4", "mxfp4", "nvfp4"), ("bf16", "fp8")
_SPELLINGS = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "dense": "bf16"}

Plan = dict[str, Any]  # as --json prints it


@dataclass(frozen=True)
class Deployment:
    vram_gib: float
    util: float
    tp: int
    overhead_gib: float
    context_len: int

    def __post_init__(self) -> None:
        require_within("--vram", self.vram_gib, 0.001, 100_000)
        require_within("--util", self.util, 0.001, 1)
        require_within("--tp", self.tp, 1, MAX_WORLD)
        require_within("--overhead-gib", self.overhead_gib, 0, self.vram_gib)
        require_within("--context-len", self.context_len, 1, 100_000_000)

    @property
    def usable_bytes(self) -> int:
        return int((self.vram_gib * self.util - self.overhead_gib) * GIB)


def make_plan(
    model: Footprint, deployment: Deployment, weights: Sequence[str], kv: Sequence[str], logged: Allocation | None
) -> Plan:
    """Every figure is for one card. With no `weights` and no `kv`, the usual pairs."""
    usual = [STORED, *_WEIGHTS] if model.stored_bytes else list(_WEIGHTS)
    pairs = [(_SPELLINGS.get(w, w), _SPELLINGS.get(k, k)) for w in weights or usual for k in kv or _KV]
    if not weights and not kv:
        pairs.remove(("bf16", "fp8"))
    rows = [_row(model, deployment, *pair) for pair in dict.fromkeys(pairs)]
    base = _row(model, deployment, "bf16", "bf16")
    for row in rows:
        row["ratio_to_bf16"] = row["tokens"] / base["tokens"] if base["fits"] and row["fits"] else None
    notes = model.notes + ([] if base["fits"] else ["bf16/bf16 does not fit, so there is no ratio to it"])
    return {
        VERSION_FIELD: FORMAT_VERSION,
        "kind": "plan",
        "basis": "arithmetic",
        "model": model.name,
        "params": model.params,
        "params_from": model.source,
        **asdict(deployment),
        "kv_layout": asdict(model.kv),
        "rows": rows,
        "engine_log": logged and _beside(logged, model.kv, [row["kv"] for row in rows], deployment.context_len),
        "notes": list(dict.fromkeys(notes)),
        "not_modelled": _not_modelled(model),
    }


def _request_bytes(layout: KvLayout, kv: str, length: int) -> float:
    return layout.request_elements(length) * kv_bits(kv) / 8 + layout.state_bytes


def _row(model: Footprint, deployment: Deployment, weights: str, kv: str) -> dict[str, Any]:
    weight_bytes, length = model.weight_bytes(weights), deployment.context_len
    budget, request = max(deployment.usable_bytes - weight_bytes, 0), _request_bytes(model.kv, kv, length)
    # As vLLM counts: the requests of full length that fit, times that length.
    tokens = int(budget * length // request)
    per_token = (request - model.kv.state_bytes) / length
    return {
        "weights": weights,
        "kv": kv,
        "weights_bytes": weight_bytes,
        "weights_gib": weight_bytes / GIB,
        "kv_budget_gib": budget / GIB,
        "kv_bytes_per_token": int(per_token) if per_token.is_integer() else per_token,
        "tokens": tokens,
        "concurrency": tokens / length,
        "fits": tokens >= length,
        "short_by_gib": max(weight_bytes + request - deployment.usable_bytes, 0) / GIB,
    }


def _beside(logged: Allocation, layout: KvLayout, formats: Sequence[str], context_len: int) -> dict[str, Any]:
    """The log's figures, and the bytes that this arithmetic gives for as many tokens."""
    length = logged.context_len or context_len
    planned = {
        kv: round(_request_bytes(layout, kv, length) * logged.tokens / length)
        for kv in ([logged.kv] if logged.kv and logged.kv in KV_FORMATS else formats)
    }
    return asdict(logged) | {"planned_kv_bytes": planned}


def _not_modelled(model: Footprint) -> list[str]:
    left_out = [
        "activations, CUDA graphs, workspaces and the runtime (put them in --overhead-gib)",
        "rounding to KV blocks, and prefixes that requests share",
        "weights that an engine pads, repacks or widens on a card without the format",
        "draft models, adapters, and pipeline, data or expert parallelism",
    ]
    if model.kv.sliding_layers:
        left_out.append("tokens in flight beyond a window, and engines that keep whole sequences in sliding layers")
    if model.kv.state_layers:
        left_out.append("page alignment of the GDN state, and its further copies under prefix caching")
    if "MLA" in model.kv.heads:
        left_out.append("the wider fp8_ds_mla and nvfp4_ds_mla entries (656 and 352 bytes a layer)")
    return left_out
