"""Matching the names and patterns in a quantization config against a module."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import lru_cache
from typing import Any

Names = tuple[str, ...]  # all that one module is called

_STACKED_PATTERN = re.compile(r"experts\\?\.(gate_up|up|down)_proj")
_ONE_EXPERT = re.compile(r"experts\.\d+\.(gate|up|down)_proj$")


def matches(patterns: Iterable[str], names: Names) -> bool:
    """ "re:" starts a regular expression and "*" is a wildcard. A plain name is whole parts: gate is not gate_proj."""
    listed = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    return _any_matches(listed, names) or _any_matches(_of_stacked_experts(listed), _as_stacked(names))


def _any_matches(patterns: tuple[str, ...], names: Names) -> bool:
    plain, expressions = _compiled(patterns)
    if plain and not plain.isdisjoint(_runs_of_parts(names)):
        return True
    return any(expression.match(name) for expression in expressions for name in names)


@lru_cache(maxsize=1024)
def _of_stacked_experts(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Only these are tried on the stacked names, since ".*up_proj" does not mean an expert's gate_proj."""
    return tuple(filter(_STACKED_PATTERN.search, patterns))


@lru_cache(maxsize=16)
def _as_stacked(names: Names) -> Names:
    """transformers keeps all experts in one tensor, with gate and up together."""
    tensors = {"gate": ["gate_up"], "up": ["gate_up", "up"], "down": ["down"]}
    experts = filter(None, map(_ONE_EXPERT.search, names))
    return tuple(f"{e.string[: e.start()]}experts.{tensor}_proj" for e in experts for tensor in tensors[e[1]])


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
