"""What the compiler made of one launch, the faults that shows, and the stored figures it is set against."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from quantbench.cases.case import Case
from quantbench.errors import InputError
from quantbench.jsonfile import read_object
from quantbench.operations.operation import Tiling
from quantbench.records.files import COMPILER, VERSION_FIELD, require_known_version
from quantbench.records.run import CompilerChange
from quantbench.saving import write_atomically
from quantbench.schema import WrongField, read_as

FIGURES_FORMAT = 1

# The most that one program may ask for.
SHARED_LIMITS = {
    "sm70": 96 * 1024,
    "sm80": 163 * 1024,
    "sm89": 99 * 1024,
    "sm90": 227 * 1024,
    "sm100": 227 * 1024,
    "sm120": 99 * 1024,
    "gfx1201": 64 * 1024,
}


@dataclass(frozen=True)
class Figures:
    function: str
    registers: int
    spill_bytes: int  # per thread
    shared_bytes: int
    mma: str  # the tensor-core instructions, or ""

    def __str__(self) -> str:
        usage = f"{self.registers} registers, {self.spill_bytes} spilled, {self.shared_bytes} shared"
        return f"{self.function} ({usage}, {self.mma or 'no MMA'})"


@dataclass(frozen=True)
class Launch:
    figures: Figures
    tiling: Tiling
    largest_tensor: int  # in bytes. It tells the product from its prologue
    config: dict[str, str]  # its autotune settings, if it has any


@dataclass(frozen=True)
class Compiled:
    launches: list[Launch]
    dropped_configs: int
    compiler: str  # "Triton", or "NVRTC" if any launch is CUDA C++
    version: str

    @property
    def figures(self) -> list[Figures]:
        return list(dict.fromkeys(launch.figures for launch in self.launches))


def worst_by_function(launches: Sequence[Figures]) -> dict[str, tuple[int, ...]]:
    """The most registers, spilled bytes and shared bytes."""
    usage: dict[str, tuple[int, ...]] = {}
    for each in launches:
        own = each.registers, each.spill_bytes, each.shared_bytes
        usage[each.function] = tuple(map(max, own, usage.get(each.function, own)))
    return usage


def compiler_changes(cases: Iterable[tuple[Case, Sequence[Figures], Sequence[Figures]]]) -> list[CompilerChange]:
    """From each case's figures before and after."""
    counts: Counter[tuple[str, str, str, tuple[int, ...], tuple[int, ...]]] = Counter()
    for case, before, after in cases:
        old = worst_by_function(before)
        for function, usage in worst_by_function(after).items():
            if usage != (earlier := old.get(function, (0, 0, 0))):
                counts[case.target, case.kernel.key, function, earlier, usage] += 1
    changes = []
    for (target, kernel, function, earlier, usage), count in counts.items():
        registers, spills, shared = map(list, zip(earlier, usage, strict=True))
        changes.append(CompilerChange(target, kernel, function, registers, spills, shared, count))
    return changes


def spill_faults(launches: Sequence[Figures], accepted: Sequence[Figures]) -> list[str]:
    """A function may spill as much as it does in `accepted`."""
    allowed = worst_by_function(accepted)
    found = []
    for function, (_, spilled, _) in worst_by_function(launches).items():
        if spilled > (most := allowed.get(function, (0, 0, 0))[1]):
            advice = ": use smaller tiles or more warps"
            if accepted:
                advice = f", and {most} are stored: use smaller tiles, or accept it with --benchmark-save=NAME"
            found.append(f"{function} spills {spilled} bytes a thread{advice}")
    return found


def faults(launches: Sequence[Figures], target: str, declared_mma: str | None) -> list[str]:
    found = []
    for launch in launches:
        if launch.shared_bytes > SHARED_LIMITS[target]:
            found.append(
                f"{launch.function} needs {launch.shared_bytes} bytes of shared memory, and {target} has "
                f"{SHARED_LIMITS[target]}: use smaller tiles or fewer stages"
            )
    if declared_mma and not any(piece in launch.mma for piece in declared_mma.split("|") for launch in launches):
        used = ", ".join(dict.fromkeys(launch.mma for launch in launches if launch.mma)) or "no tensor cores"
        found.append(f"it declares the instruction {declared_mma!r}, and compiles to {used}")
    return found


def figures_path(storage: Path, target: str, version: str, compiler: str = "Triton") -> Path:
    return storage / COMPILER / f"{target}-{compiler.lower()}-{version}.json"


def read_figures(path: Path) -> dict[str, list[Figures]]:
    """Case id -> its launches. Empty if none were stored."""
    if not path.exists():
        return {}
    stored = read_object(path)
    require_known_version(path, stored, FIGURES_FORMAT)
    names = [field.name for field in fields(Figures)]
    try:
        return {
            case: [read_as(Figures, dict(zip(names, launch, strict=False))) for launch in launches]
            for case, launches in read_as(dict[str, list[list]], stored.get("cases"), "cases").items()
        }
    except WrongField as error:
        raise InputError(f"{path} is damaged ({error}): mend that field, or delete the file") from None


def update_figures(path: Path, cases: Mapping[str, Sequence[Figures]]) -> None:
    """Cases that this run left out keep their figures."""
    merged = {**read_figures(path), **cases}
    # One line for each case, so that a change reads well in a diff.
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(list(map(astuple, merged[case])))}" for case in sorted(merged))
    write_atomically(path, f'{{"{VERSION_FIELD}": {FIGURES_FORMAT}, "cases": {{\n{lines}\n}}}}\n')
