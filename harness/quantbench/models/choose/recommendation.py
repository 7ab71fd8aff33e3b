"""From the rows to one recommendation, with its reason."""

from collections.abc import Sequence

from quantbench.models.choose.result import AccuracyCost, Recommendation, Row
from quantbench.phrases import counted, duration, percent

TIE = 0.05  # steps that differ by less count as equally fast, since two timings of one kernel can


def withheld(kv: str, obstacle: str) -> Recommendation:
    return Recommendation(
        None,
        f"No recommendation, since the cost of the {kv} KV cache cannot be measured: {obstacle}. "
        "The perplexities are with a float cache. Choose another --kv or --engine.",
    )


def recommend(rows: Sequence[Row], budget: float, device: str, kv: str | None = None) -> Recommendation:
    """The fastest row that the engine starts, fits the card and is within the budget. With no times, the smallest.

    `kv` names a quantized cache that every row was measured with.
    """
    if not (starting := [row for row in rows if row.starts]):
        start = _float(rows).start
        assert start
        return Recommendation(
            None,
            f"No recommendation, since {start.engine} is not known to start any row on {device}: {start.obstacle}. "
            "Choose another --engine or --kv.",
        )
    name, reason = _recommend(starting, _float(rows), budget, device)
    eligible = [row for row in rows if row.within_budget and row.capacity.fits]
    better = _best(eligible) if eligible else next((row for row in rows if row.capacity.fits), None)
    if better and better.start and better.start.obstacle:
        reason += (
            f" That is among the rows that {better.start.engine} is known to start, "
            f"which leaves out {better.name}: {better.start.obstacle}."
        )
    if kv and (cost := _float(rows).cost):
        reason += f" The {kv} KV cache alone costs {cost.rise.value:+.1%}."
    return Recommendation(name, reason)


def _recommend(rows: Sequence[Row], base: Row, budget: float, device: str) -> tuple[str | None, str]:
    """The row's name, if there is one to serve, and the reason."""
    fitting = [row for row in rows if row.capacity.fits]
    if not fitting:
        return None, (
            f"Nothing fits on {device}. Even {min(rows, key=_size).name} leaves no room for one request: "
            "use more memory, a larger --tp or a shorter --context-len."
        )
    if all(row.within_budget is None for row in rows):
        best = min(_timed(fitting), key=_seconds, default=None) or min(fitting, key=_size)
        return None, (
            "No recommendation, since no accuracy was measured and so nothing can be held to the budget. "
            f"The {'fastest timed' if best.step_seconds else 'smallest'} row that fits on {device} is {best.name}."
        )
    eligible = [row for row in fitting if row.within_budget]
    nothing = f"Nothing is within the budget of {percent(budget)}"
    if not eligible:
        return None, f"{nothing} and fits on {device}.{_nearest(fitting)}"
    if not any(row.within_budget for row in rows if row.source != "float"):
        name = eligible[0].name
        return name, f"{nothing} but the float model, so serve {name} on {device}.{_nearest(fitting)}"
    best = _best(eligible)
    sentences = [f"Serve {best.name} on {device}.", _why(best, eligible, budget), _gain(best, base)]
    sentences += _caveats(best, eligible, budget)
    return best.name, " ".join(filter(None, sentences))


def _best(rows: Sequence[Row]) -> Row:
    if not (timed := _timed(rows)):
        return min(rows, key=lambda row: (_size(row), _cost(row).kl.value))
    least = min(map(_seconds, timed))
    return min((row for row in timed if _seconds(row) <= least * (1 + TIE)), key=lambda row: _cost(row).kl.value)


def _why(best: Row, eligible: Sequence[Row], budget: float) -> str:
    among = f"that fits and is within the budget of {percent(budget)}"
    if not best.step_seconds:
        return f"With no times to go by, it is the smallest row {among}."
    fastest = min(_timed(eligible), key=_seconds)
    if fastest is best:
        return f"It is the fastest {'row' if len(_timed(eligible)) == len(eligible) else 'timed row'} {among}."
    return f"The fastest row {among} is {fastest.name}, but by under {percent(TIE)}, and {best.name} is more accurate."


def _gain(best: Row, base: Row) -> str:
    if best.source == "float":
        return ""
    rise = _cost(best).rise
    gains = [f"Perplexity changes by {rise.value:+.1%} ({rise.low:+.1%} to {rise.high:+.1%})."]
    if best.step_seconds:
        versus = f", against {_step(base)} in {base.name}" if base.step_seconds else ""
        gains.append(f"A decode step takes {_step(best)}{versus}.")
        if best.start:
            gains.append(
                f"{best.start.engine} runs it with {best.start.kernel}: measure that with `quantbench latency`."
            )
    if best.capacity.requests is not None and base.capacity.requests is not None:
        room, before = int(best.capacity.requests), int(base.capacity.requests)
        versus = "" if room == before else f", against {before}"
        gains.append(f"There is room for {counted(room, 'request')}{versus}.")
    return " ".join(gains)


def _step(row: Row) -> str:
    makers = f" with kernels by {' and '.join(row.kernel_makers)}" if row.kernel_makers else ""
    return duration(_seconds(row)) + makers


def _caveats(best: Row, eligible: Sequence[Row], budget: float) -> list[str]:
    caveats = []
    if _cost(best).rise.high > budget:
        sure = [row for row in eligible if _cost(row).rise.high <= budget]
        other = f", or take {_best(sure).name}, whose interval does not" if sure else ""
        caveats.append(f"Its interval reaches past the budget: measure on more --tokens{other}.")
    untimed = [row for row in eligible if not row.step_seconds and _size(row) < _size(best)]
    if best.step_seconds and untimed:
        caveats.append(f"{min(untimed, key=_size).name} is smaller and also within the budget, but has no time.")
    return caveats


def _nearest(rows: Sequence[Row]) -> str:
    measured = [row for row in rows if row.cost and row.source != "float"]
    nearest = min(measured, key=lambda row: _cost(row).rise.value, default=None)
    return f" The nearest is {nearest.name}, at {_cost(nearest).rise.value:+.2%}." if nearest else ""


def _float(rows: Sequence[Row]) -> Row:
    return next(row for row in rows if row.source == "float")


def _timed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.step_seconds]


def _seconds(row: Row) -> float:
    assert row.step_seconds
    return row.step_seconds


def _size(row: Row) -> int:
    return row.capacity.weights_bytes


def _cost(row: Row) -> AccuracyCost:
    assert row.cost
    return row.cost
