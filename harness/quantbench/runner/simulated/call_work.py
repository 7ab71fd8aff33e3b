"""In the worker's process: from what the simulated GPU counted to what is stored of it."""

import linecache
import re
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantbench.operations.operation import Operands
from quantbench.results.work import CallWork, LineWork, OperatorWork, WorkTotals
from quantbench.simulator.counting import CountedWork, bytes_of, note_operator

_LAUNCHES_NOTHING = re.compile(r"(new_)?empty.*|_unsafe_view|resize_|set_|is_set_to|record_stream")
_MOST_CHARACTERS = 160


class NotingOperators(TorchDispatchMode):
    """For the thin front, where torch's operators do not pass through the simulated GPU."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        results = operator(*args, **kwargs or {})
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not (is_view or _LAUNCHES_NOTHING.fullmatch(operator._opname)):
            note_operator(operator._opname, bytes_of(tree_leaves((args, kwargs, results))))
        return results


def call_work(
    counted: CountedWork, operands: Operands, rows: int, compilers: dict[str, str], is_autotuned: bool, torch_build: str
) -> CallWork:
    total, operand_bytes = counted.total, operands.bytes_read(rows)
    lines = [
        LineWork(Path(line.file).name, line.number, linecache.getline(*line).strip()[:_MOST_CHARACTERS], *counts[:3])
        for line, counts in sorted(counted.by_line.items())
    ]
    return CallWork(
        work=WorkTotals(total.instructions, total.global_bytes, total.shared_wavefronts, counted.launches),
        fewest_wavefronts=total.fewest_wavefronts,
        weight_count=round(8 * operand_bytes / operands.bits_per_weight) if operands.bits_per_weight else 0,
        operand_bytes=operand_bytes,
        compilers=compilers,
        is_autotuned=is_autotuned,
        torch_operators={name: OperatorWork(len(sizes), sum(sizes)) for name, sizes in counted.operators.items()},
        torch_build=torch_build,
        lines=lines,
    )
