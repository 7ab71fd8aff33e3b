"""How many tokens of KV cache fit beside the weights. Arithmetic: nothing here is measured."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from quantbench.checkpoints.architectures.kv import KvLayout
from quantbench.errors import InputError
from quantbench.files.schema import read_as
from quantbench.files.versioned import FileFormat
from quantbench.formats.splits import MAX_WORLD
from quantbench.models.capacity import caches
from quantbench.models.capacity.engine_log import LoggedCache
from quantbench.models.capacity.footprint import STORED, Footprint
from quantbench.models.capacity.starting import StartUp, float_name, format_named
from quantbench.models.options import require_within

GIB = 2**30

_WEIGHTS, _KV = ("bf16", "fp8", "int4", "mxfp4", "nvfp4"), ("bf16", "fp8")
_LLAMACPP_KV = ("fp16", "q8_0")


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
        if self.engine not in (None, *caches.RULES):
            raise InputError(
                f"there are no cache rules for --engine {self.engine}: choose from {', '.join(caches.RULES)}"
            )
        if self.batch_tokens is not None:
            require_within("--batch-tokens", self.batch_tokens, 1, 100_000_000)
            if self.engine not in ("vllm", "llamacpp"):
                raise InputError("--batch-tokens counts only under --engine vllm or llamacpp: add one, or drop it")

    @property
    def step_tokens(self) -> int:
        return self.batch_tokens or caches.usual_batch_tokens(self.engine, self.vram_gib)

    def request_bytes(self, layout: KvLayout, kv: str) -> caches.RequestBytes:
        return caches.request_bytes(layout, kv, self.context_len, self.engine, self.step_tokens)

    @property
    def usable_bytes(self) -> int:
        return int((self.vram_gib * self.util - self.overhead_gib) * GIB)


@dataclass
class PlanRow:
    """One format of the weights with one of the KV cache. What is None is not known, since the KV's size is not."""

    weights: str
    kv: str
    weights_bytes: int
    weights_gib: float
    kv_budget_gib: float
    kv_bytes_per_token: float | None
    tokens: int | None
    concurrency: float | None
    fits: bool | None  # one request does
    short_by_gib: float
    is_upper_bound: bool
    ratio_to_bf16: float | None = None  # of the tokens, if both fit. On a target with no bfloat16, to fp16
    start: StartUp | None = None  # on the plan's target

    @property
    def name(self) -> str:
        return f"{self.weights}/{self.kv}"


@dataclass(frozen=True)
class LogComparison(LoggedCache):
    planned_kv_bytes: dict[str, int] = field(kw_only=True)  # by KV format: what this arithmetic gives as many tokens


@dataclass(frozen=True)
class Plan:
    """Every figure is for one card."""

    model: str
    params: int
    params_from: str
    vram_gib: float
    util: float
    tp: int
    overhead_gib: float
    context_len: int
    engine: str | None
    batch_tokens: int | None
    kv_layout: KvLayout
    rows: list[PlanRow]
    engine_log: LogComparison | None
    notes: list[str]
    not_modelled: list[str]
    target: str | None = None

    def as_stored(self) -> dict[str, Any]:
        return PLAN_FILE.stamped({"kind": "plan", "basis": "arithmetic", **asdict(self)})


def _from_version_1(plan: dict[str, Any]) -> dict[str, Any]:
    """The first of those plans knew no engine."""
    layout = plan["kv_layout"]
    is_upper_bound = not plan.get("engine") and bool(layout["sliding_layers"] or layout["state_layers"])
    return {"engine": None, "batch_tokens": None, **plan} | {
        "kv_layout": {"sliding_elements": layout["elements"] if layout["sliding_layers"] else 0, **layout},
        "rows": [{"is_upper_bound": is_upper_bound, **row} for row in plan["rows"]],
    }


def _from_version_2(plan: dict[str, Any]) -> dict[str, Any]:
    """It had no target, and so did not say what starts."""
    return plan | {"target": None, "rows": [row | {"start": None} for row in plan["rows"]]}


PLAN_FILE: FileFormat[Plan] = FileFormat(
    partial(read_as, Plan),
    "is a damaged plan",
    "make it again with `quantbench plan --save`",
    [_from_version_1, _from_version_2],
)


def make_plan(
    model: Footprint,
    deployment: Deployment,
    weights: Sequence[str],
    kv: Sequence[str],
    logged: LoggedCache | None,
    target: str | None = None,
) -> Plan:
    """With no `weights` and no `kv`, the usual pairs."""
    if model.is_gguf and not deployment.engine:
        deployment = replace(deployment, engine="llamacpp")
    usual = [STORED] if model.is_gguf else [STORED, *_WEIGHTS] if model.stored_bytes else list(_WEIGHTS)
    usual_kv = _LLAMACPP_KV if deployment.engine == "llamacpp" else _KV if model.kv.is_known else _KV[:1]
    pairs = [(format_named(w, target), format_named(k, target)) for w in weights or usual for k in kv or usual_kv]
    wide = float_name(target)
    if not weights and not kv:
        pairs = [pair for pair in pairs if pair != (wide, "fp8")]
    rows = [_row(model, deployment, *pair) for pair in dict.fromkeys(pairs)]
    base = _row(model, deployment, wide, wide)
    for row in rows:
        if row.fits and base.fits and row.tokens and base.tokens:
            row.ratio_to_bf16 = row.tokens / base.tokens
    notes = caches.rule_notes(model.kv, deployment.engine, deployment.step_tokens) + model.notes
    if model.kv.is_known and not base.fits:
        notes.append(f"{base.name} does not fit, so there is no ratio to it")
    if logged and deployment.engine not in (None, logged.engine):
        notes.append(f"the log is {logged.engine}'s, and the rules are {deployment.engine}'s")
    return Plan(
        model=model.name,
        params=model.params,
        params_from=model.source,
        **asdict(deployment),
        kv_layout=model.kv,
        rows=rows,
        engine_log=_compare(logged, model.kv, [row.kv for row in rows], deployment) if logged else None,
        notes=list(dict.fromkeys(notes)),
        not_modelled=_not_modelled(model, deployment.engine),
        target=target,
    )


def _row(model: Footprint, deployment: Deployment, weights: str, kv: str) -> PlanRow:
    weight_bytes, length, layout = model.weight_bytes(weights), deployment.context_len, model.kv
    budget = max(deployment.usable_bytes - weight_bytes, 0)
    caches.kv_bits(kv)  # an unknown name is refused even where it is not used
    row = PlanRow(
        weights=weights,
        kv=kv,
        weights_bytes=weight_bytes,
        weights_gib=weight_bytes / GIB,
        kv_budget_gib=budget / GIB,
        kv_bytes_per_token=None,
        tokens=None,
        concurrency=None,
        fits=None if budget else False,
        short_by_gib=max(weight_bytes - deployment.usable_bytes, 0) / GIB,
        is_upper_bound=not deployment.engine and bool(layout.sliding_layers or layout.state_layers),
    )
    if layout.is_known:
        request = deployment.request_bytes(layout, kv)
        per_token = request.attention / length
        row.kv_bytes_per_token = int(per_token) if per_token.is_integer() else per_token
        # As vLLM counts: the requests of full length that fit, times that length.
        row.tokens = int(budget * length // request.total)
        row.concurrency = budget / request.running if request.running > request.total else row.tokens / length
        row.fits = row.concurrency >= 1
        row.short_by_gib = max(weight_bytes + max(request.total, request.running) - deployment.usable_bytes, 0) / GIB
    return row


def _compare(logged: LoggedCache, layout: KvLayout, formats: Sequence[str], deployment: Deployment) -> LogComparison:
    length = logged.context_len or deployment.context_len
    require_within("the log's context length", length, 1, 100_000_000)
    named = [logged.kv] if logged.kv and logged.kv in caches.KV_FORMATS else formats
    planned = {}
    for kv in named if layout.is_known else ():
        request = replace(deployment, context_len=length).request_bytes(layout, kv)
        # SGLang's line gives the size of its KV pool without the states.
        size = request.attention if logged.engine == "sglang" else request.total
        planned[kv] = round(size * logged.tokens / length)
    return LogComparison(**asdict(logged), planned_kv_bytes=planned)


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
