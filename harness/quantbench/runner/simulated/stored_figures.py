"""The compiler figures that are stored with the baselines, and how they have changed."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

from quantbench.files.saving import write_atomically
from quantbench.files.schema import read_as
from quantbench.files.versioned import VERSION_FIELD, Fields, FileFormat
from quantbench.kernels.registry import Declaration
from quantbench.results.run import CompilerChange
from quantbench.results.saved_run import COMPILER
from quantbench.simulator.compiler_figures import Figures, worst_by_function


def _figures_in(stored: Fields) -> dict[str, list[Figures]]:
    cases = read_as(dict[str, list[tuple[str, int, int, int, str]]], stored.get("cases"), "cases")
    return {case: [Figures(*launch) for launch in launches] for case, launches in cases.items()}


FIGURES_FILE = FileFormat(_figures_in, "is damaged")


def compiler_changes(
    cases: Iterable[tuple[str, Declaration, Sequence[Figures], Sequence[Figures]]],
) -> list[CompilerChange]:
    """From each case's target and kernel, and its figures before and after."""
    counts: Counter[tuple[str, str, str, tuple[int, ...], tuple[int, ...]]] = Counter()
    for target, declared, before, after in cases:
        old = worst_by_function(before)
        for function, usage in worst_by_function(after).items():
            if usage != (earlier := old.get(function, (0, 0, 0))):
                counts[target, declared.key, function, earlier, usage] += 1
    changes = []
    for (target, kernel, function, earlier, usage), count in counts.items():
        registers, spills, shared = map(list, zip(earlier, usage, strict=True))
        changes.append(CompilerChange(target, kernel, function, registers, spills, shared, count))
    return changes


def figures_path(storage: Path, target: str, version: str, compiler: str = "Triton") -> Path:
    return storage / COMPILER / f"{target}-{compiler.lower()}-{version}.json"


def read_figures(path: Path) -> dict[str, list[Figures]]:
    """Case id -> its launches. Empty if none were stored."""
    return FIGURES_FILE.read(path) if path.exists() else {}


def update_figures(path: Path, cases: Mapping[str, Sequence[Figures]]) -> None:
    """Cases that this run left out keep their figures."""
    merged = {**read_figures(path), **cases}
    # One line for each case, so that a change reads well in a diff.
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(list(map(astuple, merged[case])))}" for case in sorted(merged))
    write_atomically(path, f'{{"{VERSION_FIELD}": {FIGURES_FILE.version}, "cases": {{\n{lines}\n}}}}\n')
