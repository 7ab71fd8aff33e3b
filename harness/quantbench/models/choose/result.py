"""What `quantbench choose` found, as plain data, and the file that it is saved as."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

from quantbench.files.schema import Positive, read_as
from quantbench.files.versioned import FileFormat
from quantbench.models.capacity.starting import FLOAT_NAMES, StartUp

RECIPE_FILE = "gptq_recipe.py"  # in an export

RowSource = Literal["float", "rounded", "checkpoint", "gguf", "mixed"]
TimesOrigin = Literal["measured", "saved runs"]


@dataclass(frozen=True)
class Interval:
    """A mean, with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class AccuracyCost:
    """Against the float model with a float KV cache, on held-out text."""

    perplexity: float
    rise: Interval  # of the perplexity, as a fraction
    kl: Interval  # nats a token
    top1_agreement: float


@dataclass(frozen=True)
class Capacity:
    """Of one card."""

    weights_bytes: int
    requests: float | None  # None where the size of the KV cache is not known
    fits: bool  # one request does, or, where that is not known, the weights do


@dataclass
class Row:
    name: str
    source: RowSource
    capacity: Capacity
    native: Literal["yes", "no", "partly"] | None = None
    activations: list[str] = field(default_factory=list)  # the quantizers of x; none leaves it in float
    kernels: list[str] = field(default_factory=list)
    step_seconds: Positive | None = None
    cost: AccuracyCost | None = None
    within_budget: bool | None = None  # False with no cost: its output was not finite
    shares: dict[str, float] = field(default_factory=dict)  # of the linear weights, by format
    spared_layers: list[str] = field(default_factory=list)  # of a mixed row: those in its second format
    kernel_makers: list[str] = field(default_factory=list)  # whose `kernels` are
    start: StartUp | None = None  # None: no engine was asked about

    @property
    def starts(self) -> bool:
        return not (self.start and self.start.obstacle)


@dataclass(frozen=True)
class Recommendation:
    row: str | None
    reason: str


@dataclass(frozen=True)
class Export:
    row: str
    folder: str
    serve: str | None  # the command; None if the engine is not known to start that row
    recipe: list[str]  # the lines of a program for llm-compressor; none for the float row
    notes: list[str]


@dataclass
class Choice:
    model: str
    device: str
    target: str | None
    times_from: TimesOrigin | None
    budget: float
    vram_gib: float
    tp: int
    context_len: int
    kv: str
    batch: int
    rows: list[Row]
    recommendation: Recommendation
    engine: str | None = None  # whose rules sized the cache
    tokens: int = 0  # that the accuracy was measured on
    inputs_sha256: str | None = None  # two choices' accuracies can be compared if these agree
    notes: list[str] = field(default_factory=list)
    timed_models: list[str] = field(default_factory=list)  # those of the saved runs that gave the times
    is_kv_in_costs: bool = False  # `kv` is quantized, and every row was measured with it
    export: Export | None = None

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError("it has no rows")

    def as_stored(self) -> dict[str, Any]:
        return CHOICE_FILE.stamped({"kind": "choice", **asdict(self)})


def _from_version_1(choice: dict[str, Any]) -> dict[str, Any]:
    """Its accuracies were all measured with a float cache, whichever it was sized for."""
    if not choice.get("tokens") or choice["kv"] in FLOAT_NAMES:
        return choice
    reason = (
        f"No recommendation, since this choice was saved without the cost of its {choice['kv']} KV cache: "
        f"make it again. It said: {choice['recommendation']['reason']}"
    )
    return choice | {"recommendation": {"row": None, "reason": reason}}


def _from_version_2(choice: dict[str, Any]) -> dict[str, Any]:
    """It asked no engine, and did not say whose its kernels were."""
    return choice | {"export": None, "rows": [row | {"kernel_makers": [], "start": None} for row in choice["rows"]]}


CHOICE_FILE: FileFormat[Choice] = FileFormat(
    partial(read_as, Choice),
    "is a damaged choice",
    "make it again with `quantbench choose --save`",
    [_from_version_1, _from_version_2],
)
