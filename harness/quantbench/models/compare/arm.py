"""An arm: one variant of a model, timed in one way. Made from a saved record, or from a row of the user's own."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantbench.errors import InputError
from quantbench.files.schema import WrongField, read_as
from quantbench.models.compare.scores import Score, model_score
from quantbench.models.latency.engines import ENGINES, engine_name
from quantbench.models.latency.search import LatencyLimits
from quantbench.phrases import printable
from quantbench.results.record import Record

SERVING, MODEL = "serving", "model"
TIMES = ("ttft_p50_ms", "tpot_mean_ms", "e2e_p50_ms", "output_tok_per_s")
# How far the input and the output tokens may differ. Tokenizers differ on a prompt, but a reply's length is its time.
SAME_LENGTH = (0.05, 0.01)

_BLANKS = ("", "-", "n/a", "na", "none", "null", "nan")


@dataclass
class Arm:
    kind: str
    label: str
    engine: str  # for a whole model, the method that quantized it
    model: str
    source: str  # the file's name
    times: dict[str, float | None]
    concurrency: int | None = None
    lengths: tuple[float | None, float | None] = (None, None)  # input and output, as asked for
    counted: tuple[float | None, float | None] = (None, None)  # the same, as the server counted them
    is_plain: bool = False
    caveats: list[str] = field(default_factory=list)
    port: int | None = None
    has_unknown_length: bool = False  # the server counted no tokens, and its chunks do not show the length asked for
    is_client_bound: bool = False
    limits: LatencyLimits | None = None
    is_within_limits: bool = False
    # Of a whole model only.
    workload: str = ""
    is_float: bool = False
    size_bytes: float | None = None
    score: Score | None = None
    shares: dict[str, float] = field(default_factory=dict)  # of its linear weights, by format


@dataclass(frozen=True)
class _SavedArm:
    """What a report reads of a model's or a server's record, beyond text and times."""

    metrics: dict = field(default_factory=dict)
    server: dict = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    failed: int = 0
    short: int = 0
    length_mean: float = 0.0
    is_client_bound: bool = False
    latency_limits: LatencyLimits | None = None
    within_limits: bool = False
    accuracy: dict = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    within_budget: bool = True
    loss: Any = None  # infinite, if the model broke
    budget: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)


def arm_of_record(record: Record, source: str) -> Arm:
    info, where = record.details, f"{source}, {printable(record.name)}"
    try:
        saved = read_as(_SavedArm, info)
    except (WrongField, InputError) as error:
        raise InputError(f"{where}: the record is damaged ({error}): mend that field, or measure again") from None
    label = _label(info, where)
    if record.kind == SERVING:
        arm = _serving_arm({**info, **saved.metrics}, label, _text(info.get("engine")), source, where)
        arm.counted = (
            _number(saved.metrics, "input_tokens_mean", where),
            _number(saved.metrics, "output_tokens_mean", where),
        )
        arm.port = int(_number(saved.server, "port", where) or 0)
        arm.caveats = list(map(_text, saved.warnings))
        if arm.counted[1] is None and (asked := arm.lengths[1]):
            arm.has_unknown_length = bool(saved.short) or abs(saved.length_mean - asked) > SAME_LENGTH[1] * asked
        arm.is_client_bound = saved.is_client_bound
        arm.limits, arm.is_within_limits = saved.latency_limits, saved.within_limits
        if saved.failed:
            arm.caveats.insert(0, f"{saved.failed} requests failed, and are in none of its latencies")
        return arm
    times = dict.fromkeys(TIMES) | {"e2e_p50_ms": record.seconds * 1e3}
    arm = Arm(MODEL, label, _text(info.get("method")), _text(info.get("model")), source, times)
    arm.workload, arm.is_float = _text(record.conditions.workload), bool(info.get("is_float"))
    arm.size_bytes, arm.score = _number(info, "size_bytes", where), model_score(info, source)
    arm.caveats, arm.shares = list(map(_text, saved.failures)), saved.shares
    if not saved.within_budget:
        loss = f" of {saved.loss:.1%}" if isinstance(saved.loss, float) else ""
        arm.caveats.append(f"its loss{loss} is past the budget of {saved.budget:.1%}")
    if len(saved.shares) > 1:
        parts = (f"{share:.0%} {_text(name)}" for name, share in saved.shares.items())
        arm.caveats.append(f"its linear weights are {', '.join(parts)}")
    return arm


def arm_of_row(row: Mapping[str, Any], source: str, where: str) -> Arm:
    fields = {column_name(name): value for name, value in row.items()}
    arm = _serving_arm(fields, _label(fields, where), _text(fields.get("engine")), source, where)
    if not any(arm.times.values()):
        raise InputError(f"{where}: {arm.label} has no time: give it one of {', '.join(TIMES)}")
    arm.is_plain = True
    return arm


def column_name(spelling: str) -> str:
    return re.sub(r"[\W_]+", "_", spelling.lower()).strip("_")


def _serving_arm(fields: Mapping[str, Any], label: str, engine: str, source: str, where: str) -> Arm:
    # A TPOT is 0 where a whole reply came as one chunk.
    times = {name: _number(fields, name, where, may_be_zero=name == "tpot_mean_ms") for name in TIMES}
    concurrency = _number(fields, "concurrency", where)
    if concurrency and not concurrency.is_integer():
        raise InputError(f"{where}: concurrency is {concurrency}: make it a whole number")
    lengths = _number(fields, "input_len", where), _number(fields, "output_len", where)
    model = _text(fields.get("model"))
    engine = engine_name(engine) if engine_name(engine) in ENGINES else engine
    return Arm(SERVING, label, engine, model, source, times, int(concurrency or 0) or None, lengths)


def _text(value: object) -> str:
    return "" if value is None else " ".join(printable(unicodedata.normalize("NFC", str(value))).split())


def _label(fields: Mapping[str, Any], where: str) -> str:
    if not (label := _text(fields.get("label"))):
        raise InputError(f"{where} has no label: give every row one")
    return label


def _number(fields: Mapping[str, Any], name: str, where: str, may_be_zero: bool = False) -> float | None:
    text = _text(fields.get(name))
    if text.lower() in _BLANKS:
        return None
    text = text.removesuffix("ms").rstrip() if name.endswith("_ms") else text
    if re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", text):  # with three digits, the comma could be either
        text = text.replace(",", ".")
    elif re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", text):
        text = text.replace(",", "")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (1e-9 < value < 1e15 or (may_be_zero and value == 0)):
        raise InputError(
            f"{where}: {name} is {text[:40]!r}: write a number above 0 with no separator of thousands, such as 1234.5"
        )
    return value
