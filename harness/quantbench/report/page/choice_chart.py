"""Which format to serve, as a picture: each row's cost, step and size, side by side."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from quantbench.models.capacity.plan import GIB
from quantbench.models.choose.result import Choice, Row
from quantbench.phrases import figure as three_digits
from quantbench.phrases import percent, printable
from quantbench.report.choice_table import step_unit
from quantbench.report.page.drawing import ALARM, PALETTE, Chart, legend_below, panels

_COLOURS = {
    "recommended": PALETTE[2],
    "within the budget": PALETTE[1],
    "over the budget": PALETTE[3],
    "does not fit": PALETTE[4],
    "does not start": PALETTE[0],
    "accuracy not measured": PALETTE[-1],
}


def trade_offs(choice: Choice) -> Chart:
    rows, (unit, scale) = choice.rows, step_unit(choice)
    standings = [_standing(row, choice) for row in rows]
    colours = [_COLOURS[standing] for standing in standings]
    bars: dict[str, Sequence[float | None]] = {}
    if any(row.step_seconds for row in rows):
        bars[f"decode step at M={choice.batch}, {unit}"] = [
            row.step_seconds and row.step_seconds * scale for row in rows
        ]
    bars["weights on one card, GiB"] = [row.capacity.weights_bytes / GIB for row in rows]
    has_costs = any(row.cost for row in rows)
    figure, axes = panels(len(bars) + has_costs, 3, 0.3 * len(rows) + 0.7, 1, sharey=True)
    if has_costs:
        _costs(axes[0], choice, colours)
    for axis, (label, values) in zip(axes[has_costs:], bars.items(), strict=True):
        drawn = axis.barh(range(len(rows)), [value or 0 for value in values], color=colours, height=0.65)
        axis.bar_label(drawn, [three_digits(value) if value else "no time" for value in values], padding=3)
        axis.set(xlabel=label, xlim=(0, axis.dataLim.x1 * 1.18))
    axes[0].set_yticks(range(len(rows)), [printable(row.name) for row in rows])
    axes[0].set_ylim(len(rows) - 0.5, -0.8)
    legend_below(figure, {name: Patch(color=colour) for name, colour in _COLOURS.items() if name in standings}, 6)
    makers = dict.fromkeys(maker for row in rows for maker in row.kernel_makers)
    whose = f" Steps are of kernels by {' and '.join(makers)}, as the table says of each." if makers else ""
    if not has_costs:
        return Chart.of("What each format saves", f"Shorter is better. No accuracy was measured.{whose}", figure)
    caption = (
        "Left is better in every panel. Whiskers are 95% intervals, and their axis is logarithmic past the budget."
    )
    return Chart.of("What each format costs and saves", caption + whose, figure)


def _costs(axis: Axes, choice: Choice, colours: Sequence[str]) -> None:
    budget = choice.budget * 100
    for place, (row, colour) in enumerate(zip(choice.rows, colours, strict=True)):
        if row.cost:
            rise = row.cost.rise
            axis.plot([rise.low * 100, rise.high * 100], [place, place], color=colour, linewidth=2)
            axis.plot(rise.value * 100, place, "o", color=colour, markersize=7)
    axis.axvline(budget, color=ALARM, linestyle="--", linewidth=1)
    axis.text(budget, -0.75, f" budget {percent(choice.budget)}", color=ALARM, va="top")
    axis.set_xscale("symlog", linthresh=budget)
    axis.set_xlim(min(axis.dataLim.x0, 0) - budget / 5, max(axis.dataLim.x1, budget * 4) * 1.3)
    steps = (2, 4, 10, 20, 40, 100) if axis.get_xlim()[1] < budget * 150 else (10, 100, 1e3, 1e4, 1e6)
    axis.set_xticks([budget * step for step in (0, 1, *steps) if budget * step < axis.get_xlim()[1]])
    axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_xlabel("rise in perplexity, %")
    axis.grid()


def _standing(row: Row, choice: Choice) -> str:
    if row.name == choice.recommendation.row:
        return "recommended"
    if not row.starts:
        return "does not start"
    if not row.capacity.fits:
        return "does not fit"
    return {True: "within the budget", False: "over the budget", None: "accuracy not measured"}[row.within_budget]
