"""What all charts share: their style, their panels, and becoming inline SVG."""

import io
import math
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 11.0  # inches
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
PALETTE = ("#332288", "#88ccee", "#117733", "#cc6677", "#ddcc77", "#44aa99", "#882255", "#aa4499", "#999933", "#777777")
ALARM = "#cc2211"
STYLE: dict[Any, Any] = {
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


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str

    @classmethod
    def of(cls, title: str, caption: str, figure: Figure) -> "Chart":
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return cls(title, caption, buffer.getvalue()[buffer.getvalue().index("<svg") :])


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
