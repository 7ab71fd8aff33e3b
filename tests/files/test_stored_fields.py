"""Typed fields from JSON, and files that carry a version."""

import json
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import pytest

from quantbench import InputError
from quantbench.files.schema import Number, Positive, WrongField, as_plain, read_as
from quantbench.files.versioned import FileFormat


@dataclass(frozen=True)
class Span:
    low: int
    high: int

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low is above high")


@dataclass(frozen=True)
class Sample:
    seconds: Positive
    calls: Number | None = None
    phase: Literal["decode", "prefill"] = "decode"
    shape: tuple[int, int] = (1, 1)
    spans: dict[str, Span] = field(default_factory=dict)


def test_a_value_comes_back_as_it_was_saved():
    sample = Sample(0.5, 3, "prefill", (2, 4), {"a": Span(1, 2)})
    again = read_as(Sample, json.loads(json.dumps(as_plain(sample))) | {"unknown": math.nan})
    assert (again, type(again.calls)) == (sample, int)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seconds": "1"}, "seconds is '1', not a finite number"),
        ({"seconds": True}, "seconds is True, not a finite number"),
        ({"seconds": math.nan}, "seconds is nan, not a finite number"),
        ({"seconds": 0}, "seconds is 0, not greater than 0"),
        ({"calls": math.inf}, "calls is inf, not a finite number"),
        ({"calls": "x"}, "calls is 'x', not a finite number"),
        ({"phase": "other"}, "phase is 'other', not 'decode' or 'prefill'"),
        ({"shape": [1]}, "shape lacks an item"),
        ({"shape": [1, 2, 3]}, "shape is [1, 2, 3]: Tuple should have at most 2 items"),
        ({"spans": {"a": {"low": 1}}}, "high is missing"),
        ({"spans": {"a": {"low": 1.5, "high": 2}}}, "low is 1.5, not a whole number"),
        ({"spans": {"a": {"low": 2, "high": 1}}}, "low is above high"),
        ({"spans": {"a\nb": 1}}, "a b is 1, not an object"),
        ({"phase": "\ud800"}, "it holds text that is not Unicode"),
    ],
)
def test_a_wrong_field_is_named_in_one_line(change, message):
    with pytest.raises(WrongField) as raised:
        read_as(Sample, {"seconds": 1} | change)
    assert str(raised.value).startswith(message)


SPAN_FILE = FileFormat(
    partial(read_as, Span),
    "is a damaged span",
    migrations=[lambda old: old | {"length": old["last"] + 1}, lambda old: old | {"high": old["low"] + old["length"]}],
)


@pytest.mark.parametrize(
    "stored",
    [
        {"quantbench_format": 1, "low": 2, "last": 2},
        {"quantbench_format": 2, "low": 2, "length": 3},
        SPAN_FILE.stamped({"low": 2, "high": 5}),
    ],
)
def test_a_file_takes_the_migrations_after_its_version(tmp_path, stored):
    (tmp_path / "span").write_text(json.dumps(stored))
    assert SPAN_FILE.read(tmp_path / "span") == Span(2, 5)


@pytest.mark.parametrize(
    ("version", "fields", "message"),
    [
        *((version, {}, "not saved by quantbench") for version in (None, True, "1", 0)),
        (4, {}, "has format 4, and this release reads up to 3: upgrade"),
        (3, {"low": 1}, r"is a damaged span \(high is missing\): mend"),
        (1, {"low": 1}, r"is a damaged span \(last is missing\)"),
        (1, {"last": None}, "not laid out as format 1 was"),
    ],
)
def test_a_file_that_cannot_be_opened_gets_one_line(tmp_path, version, fields, message):
    with pytest.raises(InputError, match=message):
        SPAN_FILE.open(tmp_path / "span", {"quantbench_format": version, **fields})
