"""The page's charts. Each returns its title, its caption and its figure."""

import math
from collections.abc import Sequence
from itertools import cycle
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from quantbench.gate.runs import Record
from quantbench.report.arm_comparison import Comparison
from quantbench.report.markup import printable
from quantbench.report.page.drawing import (
    ALARM,
    PALETTE,
    Chart,
    chart,
    label_of,
    legend_below,
    panels,
    plain_log_ticks,
    strokes,
)
from quantbench.report.results import Result, grouped, missing_sites, step_seconds
from quantbench.report.saved_runs import Point
from quantbench.report.text import figure as three_digits

Drawn = tuple[str, str, Figure]


def of_kernels(results: list[Result]) -> list[Chart]:
    return [draw(results) for draw in (_time_against_batch, _bandwidth_shares, _decode_step, _error_against_speed)]


def of_arms(comparison: Comparison) -> list[Chart]:
    return [_speed_ups(comparison)] if any(row.speedup for row in comparison.rows) else []


@chart
def _time_against_batch(results: list[Result]) -> Drawn:
    sites, styles = grouped(results, itemgetter("site")), strokes(results)
    figure, axes = panels(len(sites), 4 if len(sites) in (4, 7, 8) else 3, 2.9, math.ceil(len(styles) / 3), sharey=True)
    handles, batches = {}, sorted({each["M"] for each in results})
    for axis, (site, own) in zip(axes, sites.items(), strict=True):
        for label, line in grouped(sorted(own, key=itemgetter("M")), label_of).items():
            (handles[label],) = axis.plot([r["M"] for r in line], [r["seconds"] * 1e3 for r in line], **styles[label])
        axis.set(xscale="log", yscale="log", xlabel="M", title=printable(f"{site}, {own[0]['K']} x {own[0]['N']}"))
        axis.set_xticks(batches, list(map(str, batches)))
        axis.set_xticks([], minor=True)
        axis.grid()
    plain_log_ticks(axes[0].yaxis, " ms")
    legend_below(figure, handles, 3)
    return (
        "Time against M",
        "The median time of one call, for each shape class and its K x N. Both axes are logarithmic.",
        figure,
    )


@chart
def _bandwidth_shares(results: list[Result]) -> Drawn:
    labels, sites = list(strokes(results)), grouped(results, itemgetter("site"))
    batches = sorted({each["M"] for each in results})
    figure, axes = panels(len(sites), 6 if len(batches) <= 4 else 2, 0.25 * len(labels) + 0.8, sharey=True)
    for axis, (site, own) in zip(axes, sites.items(), strict=True):
        shares = np.full((len(labels), len(batches)), np.nan)
        for result in own:
            row, column, share = labels.index(label_of(result)), batches.index(result["M"]), result["bandwidth_share"]
            shares[row, column] = share
            axis.text(column, row, f"{share * 100:.0f}", ha="center", va="center", color="w" if share > 0.6 else "k")
        axis.pcolormesh(
            np.arange(len(batches) + 1) - 0.5, np.arange(len(labels) + 1) - 0.5, shares, cmap="Blues", vmin=0, vmax=1
        )
        axis.set(title=printable(site), xlabel="M", ylim=(len(labels) - 0.5, -0.5), frame_on=False)
        axis.set_xticks(range(len(batches)), list(map(str, batches)))
        axis.set_yticks(range(len(labels)), labels)
        axis.tick_params(length=0)
    ceilings = dict.fromkeys(map(three_digits, sorted(each["ceiling_gbps"] for each in results)))
    caption = (
        f"Percent of the measured {' or '.join(ceilings)} GB/s. A low share at large M means that compute is the limit."
    )
    return "Share of the bandwidth ceiling", caption, figure


@chart
def _decode_step(results: list[Result]) -> Drawn:
    batches, labels = grouped(sorted(results, key=itemgetter("M")), itemgetter("M")), list(strokes(results))
    colours = dict(zip(grouped(results, itemgetter("site")), cycle(PALETTE), strict=False))
    figure, axes = panels(len(batches), 2, 0.21 * len(labels) + 0.8, 1, sharey=True)
    handles = {}
    for axis, (batch, own) in zip(axes, batches.items(), strict=True):
        for label, step in grouped(own, label_of).items():
            row, left = labels.index(label), 0.0
            for result in step:
                width = step_seconds([result]) * 1e3
                handles[printable(result["site"])] = axis.barh(row, width, left=left, color=colours[result["site"]])
                left += width
            axis.text(
                left, row, f"\N{NO-BREAK SPACE}{three_digits(left)}{' *' * bool(missing_sites(step))}", va="center"
            )
        axis.set(title=f"M={batch}", xlabel="ms", ylim=(len(labels) - 0.5, -0.5), xlim=(0, axis.dataLim.x1 * 1.15))
        axis.set_yticks(range(len(labels)), labels)
    legend_below(figure, handles, 6)
    caption = "Time x calls per step, in linear layers only. A star marks a sum that lacks a shape class."
    return "One decode step, by shape class", caption, figure


@chart
def _error_against_speed(results: list[Result]) -> Drawn:
    known = [each for each in results if each["format_error"] is not None]
    measure, scale, name = (
        ("format_error", 100, "format error, %") if known else ("bits_per_weight", 1, "bits per weight")
    )
    shown, styles, handles = known or results, strokes(results), {}
    ends = dict.fromkeys(extreme(each["M"] for each in shown) for extreme in (min, max))
    figure, axes = panels(len(ends), 2, 3.0, math.ceil(len(styles) / 3), sharey=True)
    for axis, batch in zip(axes, ends, strict=True):
        steps = grouped((each for each in shown if each["M"] == batch), label_of)
        most_sites = max(map(len, steps.values()))  # sums over different layers cannot share an axis
        lacking = missing_sites(max(steps.values(), key=len))
        for label, step in (each for each in steps.items() if len(each[1]) == most_sites):
            weights = [each["K"] * each["N"] * each["calls_per_step"] for each in step]
            cost = np.average([each[measure] * scale for each in step], weights=weights)
            style: dict[str, Any] = styles[label] | {"linestyle": "", "markersize": 8, "alpha": 0.85, "clip_on": False}
            (handles[label],) = axis.plot(step_seconds(step) * 1e3, cost, **style)
        axis.set(title=f"M={batch}", xscale="log", ylabel=name)
        axis.set_xlabel(
            f"ms in {most_sites} of a step's {most_sites + len(lacking)} shape classes"
            if lacking
            else "ms per decode step"
        )
        plain_log_ticks(axis.xaxis)
        axis.grid()
    axes[0].set_ylim(0, max(axis.dataLim.y1 for axis in axes) * 1.1 or 1)
    legend_below(figure, handles, 3)
    if known:
        return (
            "Format error against speed",
            "Relative L2 distance from the float weights. Lower left is better.",
            figure,
        )
    caption = (
        "Format error needs the float weights, so run with --model=FLOAT_CHECKPOINT to see it here in place of size."
    )
    return "Format size against speed", caption, figure


@chart
def history(histories: Sequence[tuple[Record, list[Point]]], dates: Sequence[str]) -> Drawn:
    kernels: dict[str, list[list[Point]]] = {}
    for record, points in histories:
        kernels.setdefault(printable(str(record["extra_info"].get("kernel", "other cases"))), []).append(points)
    figure, axes = panels(len(kernels), 3, 2.3, sharey=True)
    for axis, (kernel, cases) in zip(axes, kernels.items(), strict=True):
        for points in cases:
            marked = [point for point in points if point.is_regression]
            colour, alpha = (ALARM, 0.8) if marked else (PALETTE[0], 0.3)
            axis.plot([p.run + 1 for p in points], [p.ratio for p in points], color=colour, alpha=alpha, linewidth=1)
            axis.plot([p.run + 1 for p in marked], [p.ratio for p in marked], "X", color=ALARM, markersize=8)
        axis.set(title=kernel, xlabel="run", yscale="log")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.grid()
    axes[0].set_ylim(min(0.8, *axes[0].get_ylim()), max(1.25, *axes[0].get_ylim()))
    plain_log_ticks(axes[0].yaxis, "x")
    caption = (
        f"From {dates[0][:10]} to {dates[-1][:10]}. One line for each case: its time over that of its first run, with "
        "the machine's state taken out. A red cross is a regression."
    )
    return "Time over runs", caption, figure


@chart
def _speed_ups(comparison: Comparison) -> Drawn:
    rows = [row for row in comparison.rows if row.speedup]
    figure, (axis,) = panels(1, 1, 0.25 * len(rows) + 0.6)
    bars = axis.barh(range(len(rows)), [row.speedup or 0 for row in rows], color=PALETTE[5])
    axis.bar_label(bars, fmt="{:.2f}x", padding=3)
    clients = [f", concurrency {row.arm.concurrency}" if row.arm.concurrency else "" for row in rows]
    labels = [
        f"{row.arm.model} {row.arm.engine} {row.arm.label}{more}".strip()
        for row, more in zip(rows, clients, strict=True)
    ]
    axis.set_yticks(range(len(rows)), labels)
    axis.axvline(1, color="k", linewidth=0.8)
    axis.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, axis.dataLim.x1 * 1.1))
    return "Speed-up", "Each arm's median latency against that of its base arm.", figure
