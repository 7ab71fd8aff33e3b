"""What was compiled, and how the compiler's figures differ from the stored ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantbench.kernels.registry import Declaration
from quantbench.phrases import counted
from quantbench.report.sheet import Sheet
from quantbench.results.record import grouped
from quantbench.simulator.compiler_figures import Figures


@dataclass(frozen=True)
class CompiledCase:
    id: str
    kernel: Declaration
    rows: int
    target: str
    version: str
    compiler: str
    launches: list[Figures]
    dropped_configs: int
    passed: bool
    is_sound: bool  # it passed, or it only spills more than is stored


def compiler_sheet(
    title: str, compiled: Sequence[CompiledCase], stored: Mapping[str, list[Figures]], file: str
) -> Sheet:
    """A row for each function of each kernel, with the range of its figures over all shapes and M."""
    rows = []
    for kernel, results in grouped(compiled, lambda result: result.kernel.label).items():
        launched = (launch for result in results for launch in result.launches)
        for index, (function, launches) in enumerate(grouped(launched, lambda launch: launch.function).items()):
            figures = ((launch.registers, launch.spill_bytes, launch.shared_bytes) for launch in launches)
            usage = zip(*figures, strict=True)
            instructions = dict.fromkeys(_short(name) for launch in launches for name in launch.mma.split())
            rows.append(["" if index else kernel, function, *map(_range, usage), " ".join(instructions) or "-"])
    headers = ["<kernel", "<launch", "registers", "spills", "shared bytes", "<MMA"]
    return Sheet(title, headers, rows, _remarks(compiled) + _changes(compiled, stored, file))


def _range(values: Sequence[int]) -> str:
    return f"{min(values)}-{max(values)}" if min(values) < max(values) else str(values[0])


def _short(instruction: str) -> str:
    noise = ("sync", "aligned", "row", "col", "mma_async", "cta_group::1", "block_scale", "f32", "s32", "satfinite")
    return ".".join(word for word in instruction.split(".") if word not in noise and "scale_vec" not in word)


def _remarks(compiled: Sequence[CompiledCase]) -> list[str]:
    spilling = (result for result in compiled if any(launch.spill_bytes for launch in result.launches))
    lines = [
        f"{kernel} spills. That fails only once it is more than --benchmark-save has stored"
        for kernel in dict.fromkeys(result.kernel.key for result in spilling if result.passed)
    ]
    by_most = sorted(compiled, key=lambda result: result.dropped_configs)
    most_dropped = {result.kernel.key: result.dropped_configs for result in by_most if result.dropped_configs}
    for kernel, count in most_dropped.items():
        lines.append(f"{kernel}: up to {counted(count, 'autotune config')} left out, as Triton would, for not fitting")
    return lines


def _changes(compiled: Sequence[CompiledCase], stored: Mapping[str, list[Figures]], file: str) -> list[str]:
    changed: dict[tuple[str, str, str], list[CompiledCase]] = defaultdict(list)
    for result in compiled:
        if (before := stored.get(result.id, result.launches)) != result.launches:
            old = ", ".join(str(launch) for launch in before if launch not in result.launches)
            new = ", ".join(str(launch) for launch in result.launches if launch not in before)
            changed[result.kernel.key, old or "nothing", new or "nothing"].append(result)
    new_count = sum(result.id not in stored for result in compiled)
    changed_count = sum(map(len, changed.values()))
    advice = ". --benchmark-save=NAME stores them" if new_count or changed_count else ""
    counts = f"{len(compiled) - new_count - changed_count} unchanged, {changed_count} changed, {new_count} new"
    lines = [f"Against {file}: {counts}{advice}"]
    for (kernel, old, new), cases in changed.items():
        batches = ", ".join(map(str, dict.fromkeys(case.rows for case in cases)))
        lines.append(f"{kernel}, {counted(len(cases), 'case')} at M={batches}: {old} became {new}")
    return lines
