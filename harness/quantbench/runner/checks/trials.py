"""The inputs that a kernel is checked on, each with its right answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from quantbench.operations.inputs import KINDS, Draw
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Arithmetic, Trial

RAGGED_SIZES = (2, 3, 17, 65)

_RAGGED_PERIOD = 7  # longer ones repeat their rows, at a distance that divides no tile
_TIMED = KINDS.index("outliers")


def draw_trials(
    operands: Operands, arithmetic: Arithmetic, sizes: Sequence[int], ragged: Sequence[int] = ()
) -> dict[int, list[Trial]]:
    """For each of `sizes`, two trials for before timing and the rest for after. For each of `ragged`, one."""
    draws = {
        rows: [Draw(min(rows, _RAGGED_PERIOD) if operands.can_repeat_rows else rows, "plain", rows)] for rows in ragged
    }
    for rows in sizes:
        # Outliers expose the channels they are in, and hide the others.
        draws[rows] = [Draw(operands.distinct_rows(kind, rows), kind) for kind in KINDS]
        if rows == 1:  # its one row is then the padding
            draws[rows].insert(-1, Draw(rows, "plain", 1))
    # Sizes that repeat the same few rows share their reference.
    inputs = {draw: operands.draw(draw, arithmetic) for draw in dict.fromkeys(chain(*draws.values()))}
    varied = {rows: operands.variations(inputs[draws[rows][_TIMED]]) for rows in sizes}
    drawn = iter(operands.trials(list(chain(inputs.values(), *varied.values())), arithmetic))
    answered = {draw: next(drawn) for draw in inputs}
    trials = {rows: [answered[draw] for draw in draws[rows]] for rows in draws}
    for rows in varied:
        trials[rows][_TIMED] = replace(trials[rows][_TIMED], variations=tuple(next(drawn) for _ in varied[rows]))
        plain, timed, massive, *others = (
            trial.shuffled(rows, replace(draw, rows=rows).generator()) if trial.rows < rows else trial
            for trial, draw in zip(trials[rows], draws[rows], strict=True)
        )
        if not massive.can_be_held:
            massive = plain
        trials[rows] = [plain, timed, massive, *others]
    return trials | {rows: [trials[rows][0].repeated(rows)] for rows in ragged}
