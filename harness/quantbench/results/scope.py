"""What a run of the suite could have run, and what it was asked for. It tells a case that is gone from a slice."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class RunScope:
    """It is saved with the run, and gate/gone.py reads it."""

    # What there was, selected or not.
    kernels: dict[str, dict[str, list[str]]]  # target -> the key of each installed kernel -> its formats
    sites: dict[str, list[str]]  # "OPERATION MODEL" -> its sites
    # What was selected.
    layers: list[str]  # the cases' names, up to their M
    batches: list[int]
    # The kernels that run only on request.
    files: dict[str, list[str]] = field(default_factory=dict)  # each --kernel-file's name -> its kernels
    opt_in_backends: list[str] = field(default_factory=list)
    named: list[str] = field(default_factory=list)  # the slow and opt-in kernels that -k brought in
    # The options, as they were given. Empty means no limit.
    operations: list[str] = field(default_factory=list)  # --op
    shapes: list[str] = field(default_factory=list)  # --shape
    formats: list[str] = field(default_factory=list)  # --format
    keyword: str = ""  # -k
    node_names: list[str] = field(default_factory=list)  # after the "::" of pytest's arguments
    deselected: list[str] = field(default_factory=list)  # likewise, of --deselect


def names_opt_in(keyword: str, backend: str, kernel: str) -> bool:
    """Whether -k asks for an opt-in back end's kernel. A word that it shares with a format or an operation does not."""
    own_word = backend.rpartition("_")[2]  # "gemlite", or "overlapped"
    return any(own_word in word and word in kernel for word in re.findall(r"\w+", keyword.lower()))


def matches_expression(expression: str, has: Callable[[str], bool]) -> bool:
    """Of an expression as -k and -m take it."""
    from _pytest.mark.expression import Expression  # pytest's public interface selects only among cases that exist

    return not expression.strip() or Expression.compile(expression).evaluate(lambda word, /, **_: has(word))
