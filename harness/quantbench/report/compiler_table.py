"""What was compiled and interpreted, and how the compiler's figures differ from the stored ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantbench.offline.figures import Figures
from quantbench.phrases import counted
from quantbench.report.sheet import Sheet


@dataclass(frozen=True)
class Compiled:
    id: str
    kernel: str
    rows: int
    launches: list[Figures]
    passed: bool


def compiler_sheet(title: str, compiled: Sequence[Compiled], notes: list[str]) -> Sheet:
    """A row for each function of each kernel, with the range of its figures over all shapes and M."""
    by_function: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for each in compiled:
        for launch in each.launches:
            by_function[each.kernel][launch.function].append(launch)
    rows = []
    for kernel, functions in by_function.items():
        for index, (function, launches) in enumerate(functions.items()):
            usage = zip(*((each.registers, each.spill_bytes, each.shared_bytes) for each in launches), strict=True)
            instructions = dict.fromkeys(_short(name) for each in launches for name in each.mma.split())
            rows.append(["" if index else kernel, function, *map(_range, usage), " ".join(instructions) or "-"])
    return Sheet(title, ["<kernel", "<launch", "registers", "spills", "shared bytes", "<MMA"], rows, notes)


def _range(values: Sequence[int]) -> str:
    return f"{min(values)}-{max(values)}" if min(values) < max(values) else str(values[0])


def _short(instruction: str) -> str:
    noise = ("sync", "aligned", "row", "col", "mma_async", "cta_group::1", "block_scale", "f32", "s32", "satfinite")
    return ".".join(word for word in instruction.split(".") if word not in noise and "scale_vec" not in word)


def changes(compiled: Sequence[Compiled], stored: Mapping[str, list[Figures]], file_name: str) -> list[str]:
    changed: dict[tuple[str, str, str], list[Compiled]] = defaultdict(list)
    for each in compiled:
        if (before := stored.get(each.id, each.launches)) != each.launches:
            old = ", ".join(str(launch) for launch in before if launch not in each.launches)
            new = ", ".join(str(launch) for launch in each.launches if launch not in before)
            changed[each.kernel, old or "nothing", new or "nothing"].append(each)
    new_count = sum(each.id not in stored for each in compiled)
    changed_count = sum(map(len, changed.values()))
    advice = ". --benchmark-save=NAME stores them" if new_count or changed_count else ""
    counts = f"{len(compiled) - new_count - changed_count} unchanged, {changed_count} changed, {new_count} new"
    lines = [f"Against {file_name}: {counts}{advice}"]
    for (kernel, old, new), cases in changed.items():
        batches = ", ".join(map(str, dict.fromkeys(each.rows for each in cases)))
        lines.append(f"{kernel}, {counted(len(cases), 'case')} at M={batches}: {old} became {new}")
    return lines


def interpreter_sheet(title: str, errors: Sequence[tuple[str, str, float]]) -> Sheet:
    """From the kernel, format and relative error of each shape that passed."""
    by_kernel: dict[tuple[str, str], list[float]] = defaultdict(list)
    for kernel, request, error in errors:
        by_kernel[kernel, request].append(error)
    rows = [[*names, str(len(own)), f"{max(own):.0e}"] for names, own in by_kernel.items()]
    return Sheet(title, ["<kernel", "<format", "shapes passed", "kernel error"], rows)
