"""How many tokens of KV cache fit beside the weights. Arithmetic: nothing here is measured."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from quantbench.checkpoints.architectures.kv import KvLayout
from quantbench.errors import InputError
from quantbench.formats.splits import MAX_WORLD
from quantbench.models.capacity.caches import (
    KV_FORMATS,
    RULES,
    Cost,
    kv_bits,
    request_cost,
    rule_notes,
    usual_batch_tokens,
)
from quantbench.models.capacity.engine_log import Allocation
from quantbench.models.capacity.footprint import STORED, Footprint
from quantbench.models.options import require_within
from quantbench.results.files import VERSION_FIELD

FORMAT_VERSION = 2
GIB = 2**30

_WEIGHTS, _KV = ("bf16", "fp8", "int4", "mxfp4", "nvfp4"), ("bf16", "fp8")
_LLAMACPP_KV = ("fp16", "q8_0")
_SPELLINGS = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "dense": "bf16"}

Plan = dict[str, Any]  # as --json prints it


@dataclass(frozen=True)
class Deployment:
    vram_gib: float
    util: float
    tp: int
    overhead_gib: float
    context_len: int
    engine: str | None = None  # whose rules size the cache
    batch_tokens: int | None = None  # that the engine computes in one step; None: its default

    def __post_init__(self) -> None:
        require_within("--vram", self.vram_gib, 0.001, 100_000)
        require_within("--util", self.util, 0.001, 1)
        require_within("--tp", self.tp, 1, MAX_WORLD)
        require_within("--overhead-gib", self.overhead_gib, 0, self.vram_gib)
        require_within("--context-len", self.context_len, 1, 100_000_000)
        if self.engine not in (None, *RULES):
            raise InputError(f"there are no cache rules for --engine {self.engine}: choose from {', '.join(RULES)}")
        if self.batch_tokens is not None:
            require_within("--batch-tokens", self.batch_tokens, 1, 100_000_000)
            if self.engine not in ("vllm", "llamacpp"):
                raise InputError("--batch-tokens counts only under --engine vllm or llamacpp: add one, or drop it")

    @property
    def step_tokens(self) -> int:
        return self.batch_tokens or usual_batch_tokens(self.engine, self.vram_gib)

    def cost(self, layout: KvLayout, kv: str) -> Cost:
        return request_cost(layout, kv, self.context_len, self.engine, self.step_tokens)

    @property
    def usable_bytes(self) -> int:
        return int((self.vram_gib * self.util - self.overhead_gib) * GIB)


def make_plan(
    model: Footprint, deployment: Deployment, weights: Sequence[str], kv: Sequence[str], logged: Allocation | None
) -> Plan:
    """Every figure is for one card. With no `weights` and no `kv`, the usual pairs."""
    if model.is_gguf and not deployment.engine:
        deployment = replace(deployment, engine="llamacpp")
    usual = [STORED] if model.is_gguf else [STORED, *_WEIGHTS] if model.stored_bytes else list(_WEIGHTS)
    usual_kv = _LLAMACPP_KV if deployment.engine == "llamacpp" else _KV if model.kv.is_known else _KV[:1]
    pairs = [(_SPELLINGS.get(w, w), _SPELLINGS.get(k, k)) for w in weights or usual for k in kv or usual_kv]
    if not weights and not kv:
        pairs = [pair for pair in pairs if pair != ("bf16", "fp8")]
    rows = [_row(model, deployment, *pair) for pair in dict.fromkeys(pairs)]
    base = _row(model, deployment, "bf16", "bf16")
    for row in rows:
        row["ratio_to_bf16"] = row["tokens"] / base["tokens"] if base["fits"] and row["fits"] else None
    notes = rule_notes(model.kv, deployment.engine, deployment.step_tokens) + model.notes
    if model.kv.is_known and not base["fits"]:
        notes.append("bf16/bf16 does not fit, so there is no ratio to it")
    if logged and deployment.engine not in (None, logged.engine):
        notes.append(f"the log is {logged.engine}'s, and the rules are {deployment.engine}'s")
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
        "engine_log": logged and _beside(logged, model.kv, [row["kv"] for row in rows], deployment),
        "notes": list(dict.fromkeys(notes)),
        "not_modelled": _not_modelled(model, deployment.engine),
    }


def migrated(plan: Plan) -> Plan:
    """A saved plan of any version, as the newest. The first plans of version 1 knew no engine."""
    if plan.get(VERSION_FIELD) == FORMAT_VERSION:
        return plan
    layout = plan.get("kv_layout") or {}
    has_windows, has_states = bool(layout.get("sliding_layers")), bool(layout.get("state_layers"))
    defaults = asdict(KvLayout("", 0, 0, sliding_elements=layout.get("elements", 0) if has_windows else 0))
    is_upper_bound = not plan.get("engine") and (has_windows or has_states)
    return {"engine": None, "batch_tokens": None, **plan} | {
        VERSION_FIELD: FORMAT_VERSION,
        "kv_layout": defaults | layout,
        "rows": [{"is_upper_bound": is_upper_bound, **row} for row in plan["rows"]],
        "engine_log": {"warnings": [], **plan["engine_log"]} if plan.get("engine_log") else None,
    }


def _row(model: Footprint, deployment: Deployment, weights: str, kv: str) -> dict[str, Any]:
    weight_bytes, length, layout = model.weight_bytes(weights), deployment.context_len, model.kv
    budget = max(deployment.usable_bytes - weight_bytes, 0)
    kv_bits(kv)  # an unknown name is refused even where it is not used
    row: dict[str, Any] = {
        "weights": weights,
        "kv": kv,
        "weights_bytes": weight_bytes,
        "weights_gib": weight_bytes / GIB,
        "kv_budget_gib": budget / GIB,
        **dict.fromkeys(["kv_bytes_per_token", "tokens", "concurrency"]),
        "fits": None if budget else False,
        "short_by_gib": max(weight_bytes - deployment.usable_bytes, 0) / GIB,
        "is_upper_bound": not deployment.engine and bool(layout.sliding_layers or layout.state_layers),
    }
    if not layout.is_known:
        return row
    cost = deployment.cost(layout, kv)
    # As vLLM counts: the requests of full length that fit, times that length.
    tokens, per_token = int(budget * length // cost.total), cost.attention / length
    concurrency = budget / cost.running if cost.running > cost.total else tokens / length
    return row | {
        "kv_bytes_per_token": int(per_token) if per_token.is_integer() else per_token,
        "tokens": tokens,
        "concurrency": concurrency,
        "fits": concurrency >= 1,
        "short_by_gib": max(weight_bytes + max(cost.total, cost.running) - deployment.usable_bytes, 0) / GIB,
    }


def _beside(logged: Allocation, layout: KvLayout, formats: Sequence[str], deployment: Deployment) -> dict[str, Any]:
    """The log's figures, and the bytes that this arithmetic gives for as many tokens."""
    length = logged.context_len or deployment.context_len
    require_within("the log's context length", length, 1, 100_000_000)
    named = [logged.kv] if logged.kv and logged.kv in KV_FORMATS else formats
    costs = {kv: replace(deployment, context_len=length).cost(layout, kv) for kv in named if layout.is_known}
    # SGLang's line gives the size of its KV pool without the states.
    sizes = {kv: cost.attention if logged.engine == "sglang" else cost.total for kv, cost in costs.items()}
    return asdict(logged) | {
        "planned_kv_bytes": {kv: round(size * logged.tokens / length) for kv, size in sizes.items()}
    }


def _not_modelled(model: Footprint, engine: str | None) -> list[str]:
    left_out = [
        "activations, CUDA graphs, workspaces and the runtime (put them in --overhead-gib)",
        "prefixes that requests share" if engine else "rounding to KV blocks, and prefixes that requests share",
        "weights that an engine pads, repacks or widens on a card without the format",
        "draft models, adapters, and pipeline, data or expert parallelism",
    ]
    if engine == "llamacpp":
        left_out.append("the input embeddings, which llama.cpp leaves in the host's memory")
    if model.kv.is_latent and not (engine and model.kv.index_layers):
        left_out.append("the wider fp8_ds_mla and nvfp4_ds_mla entries (656 and 352 bytes a layer)")
    return left_out
