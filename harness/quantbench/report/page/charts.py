"""The page's charts of kernels, of history and of arms."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from quantbench.formats.schemes import FORMATS
from quantbench.kernels.targets import CPU
from quantbench.models.compare.comparison import ArmComparison
from quantbench.models.latency.workload import load_words
from quantbench.phrases import figure as three_digits
from quantbench.phrases import printable
from quantbench.report.conclusion import one_kernel_a_format
from quantbench.report.page.drawing import ALARM, PALETTE, Chart, legend_below, panels
from quantbench.results.gate.timeline import Point
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped
from quantbench.results.steps import Step, by_batch, by_site, of_layers

_FORMAT_COLOURS = dict(zip(FORMATS, ("#777777", *PALETTE), strict=False))
_STROKES = (("o", "-"), ("s", "--"), ("^", ":"), ("D", "-."), ("v", "-"), ("P", "--"))


def of_kernels(records: list[Record]) -> tuple[list[Chart], list[Chart]]:
    """Those of each format's best kernel, and those of every kernel, which are folded away."""
    records = levelled(records)
    best = one_kernel_a_format(records)
    layers = of_layers(best)
    shown = [_time_against_batch(best), *([_decode_step(layers), _error_against_speed(layers)] if layers else [])]
    if len(best) == len(records):
        return [*shown, _bandwidth_shares(records)], []
    shown[0] = replace(shown[0], caption=f"The best kernel of each format. {shown[0].caption}")
    every = [_time_against_batch(records), *([_decode_step(of_layers(records))] if layers else [])]
    every.append(_bandwidth_shares(records))
    return shown, [replace(drawn, title=f"{drawn.title}, for every kernel") for drawn in every]


def of_arms(comparison: ArmComparison) -> list[Chart]:
    return [_speed_ups(comparison)] if any(row.speedup for row in comparison.rows) else []


def _time_against_batch(records: list[Record]) -> Chart:
    sites, styles = by_site(records), _strokes(records)
    figure, axes = panels(len(sites), 4 if len(sites) in (4, 7, 8) else 3, 2.9, math.ceil(len(styles) / 3), sharey=True)
    handles, batches = {}, sorted(by_batch(records))
    unit, scale = ("ms", 1e3) if records[0].result.target == CPU else ("\N{MICRO SIGN}s", 1e6)
    for axis, (site, own) in zip(axes, sites.items(), strict=True):
        for label, line in grouped(sorted(own, key=lambda record: record.result.M), _label_of).items():
            (handles[label],) = axis.plot(
                [record.result.M for record in line], [record.seconds * scale for record in line], **styles[label]
            )
        sizes = " x ".join(map(str, own[0].conditions.dimensions.values()))
        axis.set(xscale="log", yscale="log", xlabel="M", title=printable(f"{site}, {sizes}"))
        axis.set_xticks(batches, list(map(str, batches)))
        axis.set_xticks([], minor=True)
        axis.grid()
    _plain_log_ticks(axes[0].yaxis, f" {unit}")
    legend_below(figure, handles, 3)
    caption = "The median time of one call, for each shape class and its sizes. Both axes are logarithmic."
    return Chart.of("Time against M", caption, figure)


def _bandwidth_shares(records: list[Record]) -> Chart:
    labels, sites = list(_strokes(records)), by_site(records)
    batches, is_prefill = sorted(by_batch(records)), records[0].result.phase == "prefill"
    figure, axes = panels(len(sites), 6 if len(batches) <= 4 else 2, 0.25 * len(labels) + 0.8, sharey=True)
    for axis, (site, own) in zip(axes, sites.items(), strict=True):
        shares = np.full((len(labels), len(batches)), np.nan)
        for record in own:
            row, column = labels.index(_label_of(record)), batches.index(record.result.M)
            share = (record.result.roofline_share or 0) if is_prefill else record.result.bandwidth_share
            shares[row, column] = share
            axis.text(column, row, f"{share * 100:.0f}", ha="center", va="center", color="w" if share > 0.6 else "k")
        axis.pcolormesh(
            np.arange(len(batches) + 1) - 0.5, np.arange(len(labels) + 1) - 0.5, shares, cmap="Blues", vmin=0, vmax=1
        )
        axis.set(title=printable(site), xlabel="M", ylim=(len(labels) - 0.5, -0.5), frame_on=False)
        axis.set_xticks(range(len(batches)), list(map(str, batches)))
        axis.set_yticks(range(len(labels)), labels)
        axis.tick_params(length=0)
    if is_prefill:
        caption = "Percent of the measured rate for each kernel's type of arithmetic."
        return Chart.of("Share of the roofline", caption, figure)
    ceilings = " or ".join(dict.fromkeys(map(three_digits, sorted(record.result.ceiling_gbps for record in records))))
    caption = f"Percent of the measured {ceilings} GB/s. A low share at large M means that compute is the limit."
    return Chart.of("Share of the bandwidth ceiling", caption, figure)


def _decode_step(records: list[Record]) -> Chart:
    batches, labels = dict(sorted(by_batch(records).items())), list(_strokes(records))
    colours = dict(zip(by_site(records), cycle(PALETTE), strict=False))
    figure, axes = panels(len(batches), 2, 0.21 * len(labels) + 0.8, 1, sharey=True)
    handles = {}
    for axis, (batch, own) in zip(axes, batches.items(), strict=True):
        for label, step in grouped(own, _label_of).items():
            row, left = labels.index(label), 0.0
            for record in step:
                site, width = record.result.site, Step([record]).seconds * 1e3
                handles[printable(site)] = axis.barh(row, width, left=left, color=colours[site])
                left += width
            total = three_digits(left) + (" *" if Step(step).lacking else "")
            axis.text(left, row, f"\N{NO-BREAK SPACE}{total}", va="center")
        axis.set(title=f"M={batch}", xlabel="ms", ylim=(len(labels) - 0.5, -0.5), xlim=(0, axis.dataLim.x1 * 1.15))
        axis.set_yticks(range(len(labels)), labels)
    legend_below(figure, handles, 6)
    caption = "Time x calls per step, in these layers only. A star marks a sum that lacks a shape class."
    return Chart.of(f"One {records[0].result.phase} step, by shape class", caption, figure)


def _error_against_speed(records: list[Record]) -> Chart:
    known = [record for record in records if record.result.format_error is not None]
    measure, scale, name = (
        ("format_error", 100, "format error, %") if known else ("bits_per_weight", 1, "bits per weight")
    )
    shown, styles, handles = known or records, _strokes(records), {}
    ends = dict.fromkeys(extreme(record.result.M for record in shown) for extreme in (min, max))
    figure, axes = panels(len(ends), 2, 3.0, math.ceil(len(styles) / 3), sharey=True)
    for axis, batch in zip(axes, ends, strict=True):
        steps = grouped(by_batch(shown)[batch], _label_of)
        most_sites = max(map(len, steps.values()))  # sums over different layers cannot share an axis
        lacking = Step(max(steps.values(), key=len)).lacking
        for label, step in (pair for pair in steps.items() if len(pair[1]) == most_sites):
            weights = [record.result.tflops * record.seconds * record.result.calls_per_step for record in step]  # FLOP
            costs = [getattr(record.result, measure) * scale for record in step]
            cost = np.average(costs, weights=weights if any(weights) else None)
            style: dict[str, Any] = styles[label] | {"linestyle": "", "markersize": 8, "alpha": 0.85, "clip_on": False}
            (handles[label],) = axis.plot(Step(step).seconds * 1e3, cost, **style)
        partial_step = f"ms in {most_sites} of a step's {most_sites + len(lacking)} shape classes"
        axis.set_xlabel(partial_step if lacking else f"ms per {records[0].result.phase} step")
        axis.set(title=f"M={batch}", xscale="log", ylabel=name)
        _plain_log_ticks(axis.xaxis)
        axis.grid()
    axes[0].set_ylim(0, max(axis.dataLim.y1 for axis in axes) * 1.1 or 1)
    legend_below(figure, handles, 3)
    if known:
        caption = "Relative L2 distance from the float weights. Lower left is better."
        return Chart.of("Format error against speed", caption, figure)
    caption = (
        "Format error needs the float weights, so run with --model=FLOAT_CHECKPOINT to see it here in place of size."
    )
    return Chart.of("Format size against speed", caption, figure)


def history(histories: Sequence[tuple[Record, list[Point]]], dates: Sequence[str]) -> Chart:
    kernels = grouped(histories, lambda pair: printable(pair[0].kernel.kernel if pair[0].kernel else "other cases"))
    figure, axes = panels(len(kernels), 3, 2.3, sharey=True)
    for axis, (kernel, own) in zip(axes, kernels.items(), strict=True):
        cases = [points for _, points in own]
        lines = [[(point.run + 1, point.ratio) for point in points] for points in cases]
        regressed = [any(point.regression for point in points) for points in cases]
        colours = [to_rgba(ALARM, 0.8) if has_regressed else to_rgba(PALETTE[0], 0.3) for has_regressed in regressed]
        axis.add_collection(LineCollection(lines, colors=colours, linewidths=1))
        marked = [point for points in cases for point in points if point.regression]
        runs, ratios = [point.run + 1 for point in marked], [point.ratio for point in marked]
        axis.plot(runs, ratios, "X", color=ALARM, markersize=8)
        axis.set(title=kernel, xlabel="run", yscale="log", xlim=(0.7, len(dates) + 0.3))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.grid()
    ratios = [point.ratio for _, points in histories for point in points]
    axes[0].set_ylim(min(0.8, min(ratios) / 1.05), max(1.25, max(ratios) * 1.05))
    _plain_log_ticks(axes[0].yaxis, "x")
    caption = (
        f"From {dates[0][:10]} to {dates[-1][:10]}. One line for each case: its time over that of its first run, with "
        "the machine's state taken out. A red cross is a regression."
    )
    return Chart.of("Time over runs", caption, figure)


def _speed_ups(comparison: ArmComparison) -> Chart:
    rows = [row for row in comparison.rows if row.speedup]
    figure, (axis,) = panels(1, 1, 0.25 * len(rows) + 0.6)
    bars = axis.barh(range(len(rows)), [row.speedup or 0 for row in rows], color=PALETTE[5])
    axis.bar_label(bars, fmt="{:.2f}x", padding=3)
    loads = [(row.arm.concurrency, row.arm.request_rate) for row in rows]
    clients = [f", {load_words(*load)}" if any(load) else "" for load in loads]
    labels = [
        f"{row.arm.model} {row.arm.engine} {row.arm.label}{more}".strip()
        for row, more in zip(rows, clients, strict=True)
    ]
    axis.set_yticks(range(len(rows)), labels)
    axis.axvline(1, color="k", linewidth=0.8)
    axis.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, axis.dataLim.x1 * 1.1))
    return Chart.of("Speed-up", "Each arm's median latency against that of its base arm.", figure)


def _plain_log_ticks(axis: Axis, unit: str = "") -> None:
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 6 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())


def _label_of(record: Record) -> str:
    return printable(f"{record.result.variant}: {record.kernel_label}")


def _strokes(records: Iterable[Record]) -> dict[str, dict[str, Any]]:
    """A colour for each format, and a line for each of its kernels."""
    turns: dict[str, Iterator[tuple[str, str]]] = defaultdict(lambda: cycle(_STROKES))
    found: dict[str, dict[str, Any]] = {}
    for record in records:
        if _label_of(record) not in found:
            marker, line = next(turns[record.result.format])
            colour = _FORMAT_COLOURS.get(record.result.format, PALETTE[-2])
            found[_label_of(record)] = {"color": colour, "marker": marker, "linestyle": line}
    return found
