"""Seeded inputs of valid shapes and ranges, for a model that comes without test vectors."""

import math
import re
from collections.abc import Mapping
from itertools import product

import numpy as np

from . import InputError
from .outline import Outline
from .session import CannotRun, Input, Session
from .vectors import VectorCase

CASES = 16
MAX_ELEMENTS = 2**26  # of one case
NOTE = "The inputs were generated (seeded noise and random ids), so the errors on real data may differ: pass --vectors."
_LENGTHS = (32, 8, 1, 224)  # for the open dimensions other than the batch, tried until the model runs
_KEEP_VALUES = re.compile("Cast|Clip|Concat|Expand|Flatten|Identity|Reshape|Slice|Squeeze|Transpose|Unsqueeze|Where")
_TABLE_OF_IDS = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4}}


def generate_cases(session: Session, dimensions: Mapping[str, int]) -> list[VectorCase]:
    limits = {wanted.name: _table_rows(session.outline, wanted.name) for wanted in session.inputs}
    failures = []
    for length in _LENGTHS:
        shapes = _shapes(session.inputs, dimensions, length)
        if sum(map(math.prod, shapes.values())) > MAX_ELEMENTS:
            failures.append(f"one case would have over {MAX_ELEMENTS} elements")
            continue
        random = np.random.default_rng(0)
        cases = [VectorCase(str(number), {}) for number in range(1, CASES + 1)]
        for case, wanted in product(cases, session.inputs):
            case.inputs[wanted.name] = _values(wanted, shapes[wanted.name], limits[wanted.name], length, random)
        try:
            session.run(cases[0].inputs)
            return cases
        except CannotRun as error:
            failures.append(str(error))
    names = _dimension_names(session.inputs)
    sizing = f", or size {', '.join(names)} with --dim NAME=N" if names else ""
    raise InputError(f"generated inputs did not work: {failures[0]}: pass --vectors{sizing}")


def require_known_dimensions(dimensions: Mapping[str, int], generated: list[Input]) -> None:
    known = _dimension_names(generated)
    for name, size in dimensions.items():
        if name not in known:
            raise InputError(f"no generated input has a dimension {name!r}: the named ones are {known}")
        if size < 1:
            raise InputError(f"the dimension {name} cannot be {size}: use 1 or more")


def _dimension_names(inputs: list[Input]) -> list[str]:
    sizes = [size for wanted in inputs for size in wanted.shape if isinstance(size, str)]
    return sorted({term.strip() for size in sizes for term in re.split("[+*]", size) if not term.strip().isdecimal()})


def _shapes(inputs: list[Input], given: Mapping[str, int], length: int) -> dict[str, list[int]]:
    leading = {wanted.shape[0] for wanted in inputs if wanted.shape}

    def named(name: str) -> int:
        if name in given or name.isdecimal():
            return given.get(name) or int(name)
        if "+" in name:  # exporters write sums, such as "past_length + 1"
            return sum(named(term.strip()) for term in name.split("+"))
        if "*" in name:
            return math.prod(named(factor.strip()) for factor in name.split("*"))
        if "past" in name.lower():
            return 0  # an empty KV cache agrees with a mask that is as long as the new tokens
        return 1 if "batch" in name.lower() or (name in leading and not re.search("(?i)seq|len|time", name)) else length

    def size(entry: object, axis: int) -> int:
        return entry if isinstance(entry, int) else named(entry) if isinstance(entry, str) else length if axis else 1

    return {wanted.name: [size(entry, axis) for axis, entry in enumerate(wanted.shape)] for wanted in inputs}


def _values(wanted: Input, shape: list[int], rows: int | None, length: int, random: np.random.Generator) -> np.ndarray:
    name, kind = wanted.name.lower(), wanted.dtype.kind
    if kind not in "fiub":
        raise InputError(f"text cannot be generated for the input {wanted.name}: pass --vectors")
    values: np.ndarray
    if "mask" in name:
        values = np.ones(shape)
    elif kind == "f":
        values = random.standard_normal(shape)
    elif kind == "b" or "type_id" in name or "segment" in name:
        values = np.zeros(shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
    elif rows is None and re.search(r"len(gth)?s?$", name):
        values = np.full(shape, length)
    else:  # without a table, 0 and 1 are the values most likely to be valid, unless they are pixels
        count = rows or (256 if wanted.dtype == np.uint8 else 2)
        values = random.integers(min(count, np.iinfo(wanted.dtype).max), size=shape)
    return np.array(values, wanted.dtype)


def _table_rows(outline: Outline, name: str) -> int | None:
    """Of the smallest embedding table that this input indexes."""
    carriers, rows = {name}, []
    for node in outline.nodes:
        if _KEEP_VALUES.fullmatch(node.operator) and carriers.intersection(node.inputs):
            carriers.update(node.outputs)
        for ids, table in _TABLE_OF_IDS.get(node.operator, {}).items():
            if node.inputs[ids] in carriers and (shape := outline.shapes.get(node.inputs[table])):
                rows.append(shape[node.axis])
    return min(rows, default=None)
