"""What each kind of record adds to its times. Their fields are keys of its extra_info."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from quantbench.files.schema import Bounds, Number, Positive
from quantbench.phrases import setting_words

# Of a model that may have broken, and whose run must still open.
AnyNumber = Annotated[int | Annotated[float, Bounds(allow_inf_nan=True)], Bounds(custom_error_type="float_type")]


@dataclass
class CaseFacts:
    """Which kernel case it is, whether it was timed or counted."""

    target: str
    model: str
    tp: int
    shape: str
    site: str
    format: str
    variant: str
    kernel: str
    backend: str
    M: int
    params: dict = field(default_factory=dict, kw_only=True)

    @property
    def kernel_key(self) -> str:
        """Its settings and its name, as they end a case's id."""
        return "-".join([*setting_words(self.params), self.kernel])


@dataclass
class KernelResult(CaseFacts):
    """What a kernel case adds, whatever its operation. docs/reference/reports.md explains each field."""

    weights: str
    model_sites: dict[str, int]
    bits_per_weight: float
    calls_per_step: Number
    routing_estimated: bool
    rel_error: float
    format_error: float | None
    gbps: float
    tflops: float
    ceiling_gbps: float
    bandwidth_share: float
    paro_role: str | None = None
    noise: float | None = None
    copies: int | None = None
    flushed: bool | None = None  # too small for copies, so the cache was flushed before each call
    bare_read_seconds: float | None = None  # of a launch that only reads the same bytes
    phase: str = "decode"  # or "prefill"
    compute_type: str | None = None  # that `ceiling_tflops` was measured in
    ceiling_tflops: float | None = None
    roofline_share: float | None = None

    def set_ceilings(self, gbps: float, tflops: float | None) -> None:
        """The roofline is the time that memory or arithmetic needs, whichever is longer."""
        self.ceiling_gbps, self.ceiling_tflops = gbps, tflops
        self.bandwidth_share = self.gbps / gbps
        self.roofline_share = max(self.bandwidth_share, self.tflops / tflops) if tflops else None


@dataclass(frozen=True)
class RanksResult:
    """What an MLP on real ranks adds."""

    model: str
    tp: int
    format: str
    kernel: str
    M: int
    backend: str  # torch.distributed's
    compute_seconds: float
    all_reduce_seconds: float
    shares_cores: bool
    rel_error: float


@dataclass(frozen=True)
class CallableResult:
    """What a callable that `checked_benchmark` timed adds."""

    rel_error: float


@dataclass(frozen=True)
class ModelResult:
    """What one variant of a whole model adds."""

    method: str  # that quantized it
    model: str
    label: str
    is_float: bool
    size_bytes: Number
    accuracy: dict[str, AnyNumber]  # against the float model, by measure
    accuracy_samples: int
    failures: list[str] | None = None
    # Of an ONNX file.
    setting: str | None = None
    quantized_nodes: int | None = None
    inputs: str | None = None
    sha256: str | None = None
    onnxruntime: str | None = None
    # Of a torch model: its inputs, and the parts of a request.
    inputs_sha256: str | None = None
    calibration_batches: int | None = None
    selection_batches: int | None = None
    calibration_samples: int | None = None
    sample_tokens: int | None = None
    selection_tokens: int | None = None
    prefill_seconds: float | None = None
    step_seconds: float | None = None
    source_bytes: int | None = None  # of the float one, as it is stored
    # Of a quantized torch model.
    shares: dict[str, float] | None = None  # of its linear weights, by format
    budget: AnyNumber | None = None
    loss: AnyNumber | None = None
    loss_standard_error: AnyNumber | None = None
    within_budget: bool | None = None
    backend: str | None = None
    kernels: list[str] | None = None
    pinned_fp8: list[str] | None = None
    untied_head_bytes: int | None = None
    tensors_left_out: int | None = None


@dataclass(frozen=True)
class LatencyLimits:
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    percentile: int = 90

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name, limit in (("ttft", self.ttft_ms), ("tpot", self.tpot_ms)) if limit is not None}

    @property
    def words(self) -> str:
        limits = (f"{name.upper()} {limit:g} ms" for name, limit in self.given.items())
        return f"p{self.percentile} {' and '.join(limits)}"


@dataclass(frozen=True)
class ServerInfo:
    version: str | None = None
    port: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class ServingResult:
    """What a server adds, under one load."""

    label: str
    concurrency: Annotated[int, Bounds(gt=0)]  # its clients; with a request rate, the most requests in flight
    metrics: dict[str, Annotated[float, Bounds(ge=0)] | None]  # as `vllm bench serve` defines them
    engine: str = ""
    model: str = ""
    server: ServerInfo = ServerInfo()
    input_len: int | None = None
    output_len: int | None = None
    # Counts of requests.
    completed: int = 0
    failed: int = 0
    short: int = 0
    cached: int = 0
    length_mean: float = 0.0  # of a reply, in tokens or else in chunks
    client_cpu_share: float = 0.0
    is_client_bound: bool = False
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    latency_limits: LatencyLimits | None = None
    within_limits: bool | None = None
    # Of an open loop.
    request_rate: Positive | None = None
    arrival_seed: int | None = None

    @property
    def load(self) -> float:
        return self.request_rate or self.concurrency
