"""What all charts share: their style, their panels, and becoming inline SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps
from itertools import cycle
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from quantbench.formats.schemes import FORMATS
from quantbench.phrases import printable
from quantbench.results.record import Record

WIDTH = 11.0  # inches
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
PALETTE = ("#332288", "#88ccee", "#117733", "#cc6677", "#ddcc77", "#44aa99", "#882255", "#aa4499", "#999933", "#777777")
ALARM = "#cc2211"
_FORMAT_COLOURS = dict(zip(FORMATS, ("#777777", *PALETTE), strict=False))
_STROKES = (("o", "-"), ("s", "--"), ("^", ":"), ("D", "-."), ("v", "-"), ("P", "--"))
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a dollar sign in a name is text
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4.5,
}

Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str


def chart(draw: Callable[Parameters, tuple[str, str, Figure]]) -> Callable[Parameters, Chart]:
    @wraps(draw)
    def drawn(*arguments: Parameters.args, **named: Parameters.kwargs) -> Chart:
        with matplotlib.rc_context(_STYLE):
            title, caption, figure = draw(*arguments, **named)
            buffer = io.StringIO()
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return Chart(title, caption, buffer.getvalue()[buffer.getvalue().index("<svg") :])

    return drawn


def panels(count: int, columns: int, height: float, legend_rows: int = 0, **shared: Any) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, rows * height + 0.2 * legend_rows + 0.2), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def legend_below(figure: Figure, handles: dict[str, Any], columns: int) -> None:
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=columns)


def plain_log_ticks(axis: Axis, unit: str = "") -> None:
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 6 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())


def label_of(record: Record) -> str:
    return printable(f"{record.result.variant}: {record.kernel_label}")


def strokes(records: Iterable[Record]) -> dict[str, dict[str, Any]]:
    """A colour for each format, and a line for each of its kernels."""
    turns: dict[str, Iterator[tuple[str, str]]] = defaultdict(lambda: cycle(_STROKES))
    found: dict[str, dict[str, Any]] = {}
    for record in records:
        if label_of(record) not in found:
            marker, line = next(turns[record.result.format])
            colour = _FORMAT_COLOURS.get(record.result.format, PALETTE[-2])
            found[label_of(record)] = {"color": colour, "marker": marker, "linestyle": line}
    return found
