"""Matching the names and patterns in a quantization config against a module."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import lru_cache
from typing import Any

Names = tuple[str, ...]  # all that one module is called


def matches(patterns: Iterable[str], names: Names) -> bool:
    """ "re:" starts a regular expression and "*" is a wildcard. A plain name is whole parts: gate is not gate_proj."""
    plain, expressions = _compiled((patterns,) if isinstance(patterns, str) else tuple(patterns))
    return not plain.isdisjoint(_runs_of_parts(names)) or any(e.match(name) for e in expressions for name in names)


def nearest_entry(by_module: Mapping[str, Any], names: Names) -> Any:
    """That of the module, or else of the nearest one that holds it."""
    listed = [run for run in _runs_of_parts(names) if run in by_module]
    return by_module[max(listed, key=lambda run: (len(run), run))] if listed else None


def is_expert(names: Names) -> bool:
    return ".experts." in names[0]


def is_head(names: Names) -> bool:
    return names[0].rpartition(".")[2] in ("lm_head", "head")


@lru_cache(maxsize=1024)
def _compiled(patterns: tuple[str, ...]) -> tuple[set[str], list[re.Pattern[str]]]:
    expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
    if globs := [pattern for pattern in patterns if "*" in pattern and not pattern.startswith("re:")]:
        expressions.append(re.compile("|".join(translate(glob + tail) for glob in globs for tail in ("", ".*"))))
    return {pattern.removesuffix(".weight").strip(".") for pattern in patterns}, expressions


@lru_cache(maxsize=16)
def _runs_of_parts(names: Names) -> frozenset[str]:
    parts = [name.split(".") for name in names]
    return frozenset(".".join(p[start:end]) for p in parts for end in range(len(p) + 1) for start in range(end))
