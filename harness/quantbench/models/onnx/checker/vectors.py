"""Test vectors: JSON, JSON Lines or .npz, as a list of cases or as stacked arrays."""

import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import InputError, staging_beside
from .limits import require_positive
from .session import Arrays, Input, Session

FORMAT_VERSION = 1
VERSION_FIELD = "quantbench_format"
MAX_JSON_BYTES = 256 * 2**20
MAX_NPZ_BYTES = 4 * 2**30
_INPUTS = re.compile(r"(?i)inputs?|feeds?|x|arr_0")
_PROBABILITIES = re.compile(r"(?i)((expected|reference|ref)[_ ]?)?prob(s|a|ability|abilities)?")
_EXPECTED = re.compile(r"(?i)expected|((expected|reference|ref)[_ ]?)?outputs?")
_LOGITS = re.compile(r"(?i)((expected|reference|ref)[_ ]?)?logits")


@dataclass
class VectorCase:
    name: str
    inputs: Arrays
    outputs: Arrays = field(default_factory=dict)  # expected, as the model returns them, by the output's name
    probabilities: np.ndarray | None = None  # expected, after any temperature
    logits: np.ndarray | None = None  # expected of the main output, whatever that is called
    unnamed: np.ndarray | None = None  # expected of the main output: probabilities if they look it


def read_vectors(path: Path, session: Session) -> tuple[list[VectorCase], float | None]:
    """The cases, and the temperature if the file states one."""
    content = _parse(path)
    header = content if isinstance(content, dict) else {}
    if (version := str(header.get(VERSION_FIELD, FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}: upgrade")
    listed = next((value for value in (content, *header.values()) if _is_list_of_cases(value)), None)
    if not content or header.get("cases") == []:
        raise InputError(f"{path} holds no cases, so nothing would be compared: add some")
    try:
        require_positive("the temperature", temperature := header.get("temperature"))
        entries = [_flattened(entry, session) for entry in listed] if listed else _unstacked(content, session)
        cases = [_case(entry, number, session) for number, entry in enumerate(entries, 1)]
        return cases, temperature and float(temperature)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def write_vectors(path: Path, cases: list[VectorCase], temperature: float | None = None) -> None:
    arrays: dict[str, Any] = {VERSION_FIELD: FORMAT_VERSION} | ({"temperature": temperature} if temperature else {})
    for number, case in enumerate(cases, 1):
        arrays[f"{number}/name"] = case.name
        for group, named in (("inputs", case.inputs), ("outputs", case.outputs)):
            arrays.update({f"{number}/{group}/{name}": array for name, array in named.items()})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging_beside(path) as staging:
            np.savez_compressed(staging / "new.npz", **arrays)
            (staging / "new.npz").replace(path)
    except OSError as error:
        raise InputError(f"could not save {path} ({error.strerror}): free space or choose another place") from None


def _parse(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npz":
            return _parse_npz(path)
        with path.open("rb") as file:  # as quantbench.files.userfile does, which a copy of this folder cannot import
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise InputError(f"{path} is over the {MAX_JSON_BYTES >> 20} MiB limit for JSON: use .npz")
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            lines = enumerate(content.decode("utf-8-sig").split("\n"), 1)
            return [_parse_line(path, number, line) for number, line in lines if line.strip()]
        return json.loads(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): name a .json, .jsonl or .npz file") from None
    except (ValueError, RecursionError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(f"{path} holds pickled objects, which are never loaded: save plain arrays") from None
        raise InputError(f"{path} is not valid ({error}): vectors are .json, .jsonl (a case a line) or .npz") from None


def _parse_line(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"line {number} of {path} is not JSON ({error.msg}): write a whole case a line") from None


def _parse_npz(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():  # zipfile would read a device to its end
        raise InputError(f"{path} is no regular file: name a saved .npz file")
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
            raise InputError(f"{path} unpacks to over the {MAX_NPZ_BYTES >> 30} GiB limit: keep fewer cases")
    content: dict[str, Any] = {}
    cases: dict[int, dict[str, Any]] = {}
    with np.load(path, allow_pickle=False) as arrays:
        for key in arrays.files:
            number, path_in_case = re.fullmatch(r"(?s)(?:(\d+)/)?(.*)", key).groups()  # type: ignore[union-attr]
            holder = cases.setdefault(int(number), {}) if number else content
            group, _, name = path_in_case.partition("/")
            if group in ("inputs", "outputs") and name:
                holder.setdefault(group, {})[name] = arrays[key]
            else:
                holder[path_in_case] = np.asarray(arrays[key])[()]  # a scalar, if it is one
    return {**content, "cases": [cases[number] for number in sorted(cases)]} if cases else content


def _is_list_of_cases(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)


def _flattened(entry: Any, session: Session) -> dict[tuple[str, str], Any]:
    """One case, or a stack of them, keyed by (role, tensor's name). Other keys are the user's own, and are ignored."""
    inputs = [wanted.name for wanted in session.inputs]
    found: dict[tuple[str, str], Any] = {}

    def take(items: Mapping[str, Any], inside: str = "") -> None:
        for key, value in items.items():
            is_nested = isinstance(value, dict)
            if key in inputs and not is_nested and inside != "outputs":
                found["input", key] = value
            elif _INPUTS.fullmatch(key) and is_nested:
                take(value, "inputs")
            elif _INPUTS.fullmatch(key) and len(inputs) == 1:
                found.setdefault(("input", inputs[0]), value)
            elif inside == "inputs":
                continue
            elif _PROBABILITIES.fullmatch(key) and not (inside and key in session.outputs):
                found["probabilities", ""] = value
            elif key in session.outputs and not is_nested:
                found["output", key] = value
            elif _LOGITS.fullmatch(key):
                found["logits", ""] = value
            elif _EXPECTED.fullmatch(key) and is_nested:
                take(value, "outputs")
            elif _EXPECTED.fullmatch(key):
                found["unnamed", ""] = value
            elif key in ("name", "id", "text") and not inside:
                found.setdefault(("name", ""), value)
            elif inside and np.ndim(np.array(value, object)):
                raise InputError(f"{session.name} has no output {key!r}: it has {', '.join(session.outputs)}")

    take(entry if isinstance(entry, dict) else {"inputs": entry})
    if missing := [name for name in inputs if ("input", name) not in found]:
        raise InputError(f'a case lacks {", ".join(missing)}, which {session.name} takes: add it under "inputs"')
    return found


def _unstacked(content: Any, session: Session) -> list[dict[tuple[str, str], Any]]:
    """Rows run one at a time, since dynamic INT8 lets the rows of a batch disturb one another."""
    stack = _flattened(content, session)
    first = max(session.inputs, key=lambda wanted: len(wanted.shape))
    rows, leading = stack["input", first.name], first.shape[0] if first.shape else None
    extra_axes = _rank(rows) - len(first.shape)
    step = leading if isinstance(leading, int) and extra_axes == 0 else 1
    is_sequence = extra_axes == 0 and re.search("(?i)seq|len|time", str(leading))
    if extra_axes < 0 or is_sequence or not _rank(rows) or len(rows) <= step:
        return [stack]
    for (role, name), value in stack.items():
        if role != "name" and _rank(value) and len(value) != len(rows):
            raise InputError(f"{name or role} has {len(value)} rows and {first.name} has {len(rows)}: make them agree")

    def part(value: Any, start: int) -> Any:
        if not _rank(value) or len(value) != len(rows):
            return value
        return value[start] if step == 1 else value[start : start + step]

    return [{key: part(value, start) for key, value in stack.items()} for start in range(0, len(rows), step)]


def _rank(value: Any) -> int:
    """Of lists that may be ragged."""
    return 1 + (_rank(value[0]) if value else 0) if isinstance(value, list) else getattr(value, "ndim", 0)


def _case(entry: dict[tuple[str, str], Any], number: int, session: Session) -> VectorCase:
    try:
        inputs = {wanted.name: _as_input(entry["input", wanted.name], wanted) for wanted in session.inputs}
        expected = {
            (role, name): _numbers(value, name or "what is expected")
            for (role, name), value in entry.items()
            if role not in ("input", "name")
        }
    except InputError as error:
        raise InputError(f"in case {number}, {error}") from None
    outputs = {name: value for (role, name), value in expected.items() if role == "output"}
    name = str(entry.get(("name", ""), number))
    of_main_output = {role: value for (role, _), value in expected.items() if role != "output"}
    return VectorCase(name, inputs, outputs, **of_main_output)


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths: pad them, or make each a case") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} is not an array of numbers: write it as nested lists, in the model's order")
    return array


def _as_input(value: Any, wanted: Input) -> np.ndarray:
    given = np.asarray(value, str) if wanted.dtype.kind == "U" else _numbers(value, wanted.name)
    with np.errstate(all="ignore"):
        array = given.astype(wanted.dtype)
    if np.isnan(array).any() if wanted.dtype.kind == "f" else (array != given).any():
        raise InputError(f"{wanted.name} holds NaN, or values that {wanted.dtype} cannot: correct them")
    if not wanted.shape:  # a scalar, or a rank that the model does not state
        return array
    if array.ndim == len(wanted.shape) - 1:
        array = array[None]
    elif array.ndim == len(wanted.shape) + 1 and len(array) == 1:
        array = array[0]
    fits = (not isinstance(size, int) or size == found for size, found in zip(wanted.shape, array.shape, strict=False))
    if array.ndim != len(wanted.shape) or not all(fits):
        raise InputError(f"{wanted.name} has the shape {list(given.shape)}: the model takes {wanted.shape}")
    return array
