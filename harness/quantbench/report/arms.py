"""An arm: one variant of a model, timed in one way. Made from a saved record, or from a row of the user's own."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantbench.errors import InputError
from quantbench.gate.runs import Record
from quantbench.report.arm_scores import Score, model_score
from quantbench.report.markup import printable
from quantbench.serving.engines import ENGINES, engine_name

SERVING, MODEL = "serving", "model"
TIMES = ("ttft_p50_ms", "tpot_mean_ms", "e2e_p50_ms", "output_tok_per_s")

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
    # Of a whole model only.
    workload: str = ""
    is_float: bool = False
    size_bytes: float | None = None
    score: Score | None = None


def arm_of_record(record: Record, source: str) -> Arm:
    info, where = record["extra_info"], f"{source}, {printable(record['name'])}"
    try:
        names = [_label(info, where), *(_text(info.get(name)) for name in ("engine", "method", "model"))]
        label, engine, method, model = names
        if info["kind"] == MODEL:
            times = dict.fromkeys(TIMES) | {"e2e_p50_ms": record["stats"]["median"] * 1e3}
            arm = Arm(MODEL, label, method, model, source, times, workload=_text(info.get("workload")))
            arm.is_float, arm.size_bytes = bool(info.get("is_float")), _number(info, "size_bytes", where)
            arm.score = model_score(info, source)
            arm.caveats = [_text(failure) for failure in info.get("failures") or []]
            if info.get("within_budget") is False:
                arm.caveats.append(f"its loss of {info['loss']:.1%} is past the budget of {info['budget']:.1%}")
            if len(shares := info.get("shares", {})) > 1:
                parts = (f"{share:.0%} {_text(name)}" for name, share in shares.items())
                arm.caveats.append(f"its linear weights are {', '.join(parts)}")
            return arm
        metrics = info["metrics"]
        arm = _serving_arm({**info, **metrics}, label, engine, source, where)
        arm.counted = _number(metrics, "input_tokens_mean", where), _number(metrics, "output_tokens_mean", where)
        arm.port = int(_number(info.get("server", {}), "port", where) or 0)
        arm.caveats = [_text(warning) for warning in info.get("warnings", [])]
        if info.get("failed"):
            arm.caveats.insert(0, f"{int(info['failed'])} requests failed, and are in none of its latencies")
        return arm
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{where}: the record is damaged: restore the file, or measure again") from None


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
