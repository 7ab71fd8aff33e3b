"""An arm: one variant of a model, timed in one way. Made from a saved record, or from a row of the user's own."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from quantbench.errors import InputError
from quantbench.files.schema import Bounds, WrongField, read_as
from quantbench.models.compare.scores import Score, model_score
from quantbench.models.latency.engines import ENGINES, engine_name
from quantbench.models.latency.search import held_back_by_client
from quantbench.models.perplexity.result import ServedPerplexity
from quantbench.phrases import printable
from quantbench.results.details import LatencyLimits, ModelResult, ServingResult
from quantbench.results.record import Record

SERVING, MODEL = "serving", "model"
TIMES = ("ttft_p50_ms", "tpot_mean_ms", "e2e_p50_ms", "output_tok_per_s")
# How far the input and the output tokens may differ. Tokenizers differ on a prompt, but a reply's length is its time.
SAME_LENGTH = (0.05, 0.01)

NUMERIC_COLUMNS = (*TIMES, "concurrency", "request_rate", "input_len", "output_len")

Amount = Annotated[float, Bounds(gt=1e-9, lt=1e15)]

_BLANKS = ("", "-", "n/a", "na", "none", "null", "nan")


@dataclass
class Arm:
    kind: str
    label: str
    engine: str  # for a whole model, the method that quantized it
    model: str
    source: str  # the file's name
    times: dict[str, float | None]
    concurrency: int | None = None  # clients. Beside a rate, a cap on the requests in flight
    request_rate: float | None = None
    lengths: tuple[float | None, float | None] = (None, None)  # input and output, as asked for
    counted: tuple[float | None, float | None] = (None, None)  # the same, as the server counted them
    is_plain: bool = False
    caveats: list[str] = field(default_factory=list)
    port: int | None = None
    has_unknown_length: bool = False  # the server counted no tokens, and its chunks do not show the length asked for
    is_client_bound: bool = False
    limits: LatencyLimits | None = None
    is_within_limits: bool = False
    workload: str = ""  # what else must agree for a speed-up
    # Of a whole model only.
    is_float: bool = False
    size_bytes: float | None = None
    score: Score | None = None
    shares: dict[str, float] = field(default_factory=dict)  # of its linear weights, by format

    @property
    def load(self) -> tuple[float, int]:
        """(requests a second, clients), with 0 for one that is not set. Speed is compared under the same load."""
        return self.request_rate or 0, self.concurrency or (0 if self.request_rate else 1)

    @property
    def is_timed(self) -> bool:
        return any(time is not None for time in self.times.values())


@dataclass(frozen=True)
class _PlainRow:
    """The numbers in a row of the user's own."""

    ttft_p50_ms: Amount | None
    tpot_mean_ms: Annotated[float, Bounds(ge=0, lt=1e15)] | None  # 0 where a whole reply came as one chunk
    e2e_p50_ms: Amount | None
    output_tok_per_s: Amount | None
    concurrency: Annotated[Amount, Bounds(multiple_of=1)] | None
    request_rate: Amount | None
    input_len: Amount | None
    output_len: Amount | None


def arm_of_record(record: Record, source: str) -> Arm | None:
    """None, unless it timed a server or a whole model."""
    if record.serving:
        return _served_arm(record.serving, source)
    return _model_arm(record, record.model, source) if record.model else None


def _served_arm(result: ServingResult, source: str) -> Arm:
    times = {name: result.metrics.get(name) for name in TIMES}
    arm = Arm(SERVING, plain_text(result.label), _engine(result.engine), plain_text(result.model), source, times)
    arm.concurrency = None if result.request_rate else result.concurrency
    arm.request_rate, arm.lengths = result.request_rate, (result.input_len, result.output_len)
    output_tokens = result.metrics.get("output_tokens_mean")
    arm.counted = result.metrics.get("input_tokens_mean"), output_tokens
    if output_tokens is None and (asked := result.output_len):
        arm.has_unknown_length = bool(result.short) or abs(result.length_mean - asked) > SAME_LENGTH[1] * asked
    arm.port, arm.is_client_bound = result.server.port, held_back_by_client(result)
    arm.limits, arm.is_within_limits = result.latency_limits, bool(result.within_limits)
    arm.caveats = list(map(plain_text, result.warnings))
    if result.failed:
        arm.caveats.insert(0, f"{result.failed} requests failed, and are in none of its latencies")
    return arm


def untimed_arm(label: str, measured: ServedPerplexity) -> Arm:
    """Of a server that has a perplexity, and no latency."""
    engine, model = _engine(measured.engine), plain_text(measured.model)
    return Arm(SERVING, label, engine, model, "", dict.fromkeys(TIMES), port=measured.server.port)


def _model_arm(record: Record, result: ModelResult, source: str) -> Arm:
    times = dict.fromkeys(TIMES) | {"e2e_p50_ms": record.seconds * 1e3}
    arm = Arm(MODEL, plain_text(result.label), plain_text(result.method), plain_text(result.model), source, times)
    arm.workload, arm.is_float = plain_text(record.conditions.workload), result.is_float
    arm.size_bytes, arm.score = result.size_bytes, model_score(result, source)
    arm.caveats, arm.shares = list(map(plain_text, result.failures or ())), result.shares or {}
    if result.within_budget is False:
        loss = "" if result.loss is None else f" of {result.loss:.1%}"
        arm.caveats.append(f"its loss{loss} is past the budget of {result.budget or 0:.1%}")
    if len(arm.shares) > 1:
        parts = (f"{share:.0%} {plain_text(name)}" for name, share in arm.shares.items())
        arm.caveats.append(f"its linear weights are {', '.join(parts)}")
    return arm


def arm_of_row(row: Mapping[str, Any], source: str, where: str) -> Arm:
    cells = {column_name(name): plain_text(value) for name, value in row.items()}
    if not (label := cells.get("label")):
        raise InputError(f"{where} has no label: give every row one")
    try:
        numbers = read_as(_PlainRow, {name: _number(name, cells.get(name, "")) for name in NUMERIC_COLUMNS})
    except WrongField as error:
        raise InputError(
            f"{where}: {error}: write a number above 0 with no separator of thousands, such as 1234.5"
        ) from None
    times = {name: getattr(numbers, name) for name in TIMES}
    if not any(times.values()):
        raise InputError(f"{where}: {label} has no time: give it one of {', '.join(TIMES)}")
    arm = Arm(SERVING, label, _engine(cells.get("engine", "")), cells.get("model", ""), source, times, is_plain=True)
    arm.concurrency, arm.lengths = int(numbers.concurrency or 0) or None, (numbers.input_len, numbers.output_len)
    arm.request_rate = numbers.request_rate
    return arm


def column_name(spelling: str) -> str:
    return re.sub(r"[\W_]+", "_", spelling.lower()).strip("_")


def _engine(spelling: str) -> str:
    return engine_name(spelling) if engine_name(spelling) in ENGINES else plain_text(spelling)


def plain_text(value: object) -> str:
    return "" if value is None else " ".join(printable(unicodedata.normalize("NFC", str(value))).split())


def _number(column: str, cell: str) -> float | str | None:
    """As people write one. Other text is left as it is."""
    if cell.lower() in _BLANKS:
        return None
    text = cell.removesuffix("ms").rstrip() if column.endswith("_ms") else cell
    if re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", text):  # with three digits, the comma could be either
        text = text.replace(",", ".")
    elif re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", text):
        text = text.replace(",", "")
    with suppress(ValueError):
        return float(text)
    return text
