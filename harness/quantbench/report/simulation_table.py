"""What ran on the simulated GPU, and which lines of source did not. It shows no time, since there is none."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from quantbench.report.sheet import Sheet
from quantbench.results.run import SimulatedOutcome
from quantbench.simulator.coverage import SourceLines


@dataclass
class SimulatedCase:
    name: str  # its test's
    target: str
    kernel: str
    label: str  # the kernel, with what it declares
    format: str
    is_small: bool
    outcome: SimulatedOutcome = "failed"
    rel_error: float = 0
    lines: SourceLines = field(default_factory=SourceLines)


def simulation_sheets(target: str, cases: Sequence[SimulatedCase], here: Path) -> list[Sheet]:
    by_kernel: dict[tuple[str, str], list[SimulatedCase]] = defaultdict(list)
    lines = SourceLines()
    for case in cases:
        by_kernel[case.label, case.format].append(case)
        lines.merge(case.lines)
    rows = [[*names, *_counts(own)] for names, own in by_kernel.items()]
    headers = ["<kernel", "<format", "real size", "small", "refused", "not run", "kernel error"]
    sheets = [Sheet(f"Cases that passed on a simulated {target}", headers, rows)] if rows else []
    unreached = [
        f"{Path(file).relative_to(here) if Path(file).is_relative_to(here) else file}: {_as_ranges(numbers)}"
        for file, numbers in lines.unreached().items()
    ]
    return sheets + ([Sheet("Lines that no passing case reached", notes=unreached)] if unreached else [])


def _counts(cases: Sequence[SimulatedCase]) -> list[object]:
    by_size = ([case.outcome for case in cases if case.is_small == is_small] for is_small in (False, True))
    passed = [f"{outcomes.count('passed')} of {len(outcomes)}" if outcomes else "-" for outcomes in by_size]
    counts = Counter(case.outcome for case in cases)
    error = f"{max(case.rel_error for case in cases):.0e}" if counts["passed"] else "-"
    return [*passed, counts["refused"] or "-", counts["not run"] or "-", "FAILED" if counts["failed"] else error]


def _as_ranges(numbers: Sequence[int]) -> str:
    """Such as "3, 7-9"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
