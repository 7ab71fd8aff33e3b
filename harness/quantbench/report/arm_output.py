"""Rendering: sheets for people, and the unrounded figures for programs."""

from collections.abc import Sequence
from typing import Any

from quantbench.gate.runs import VERSION_FIELD
from quantbench.report.arm_comparison import Compared, Comparison
from quantbench.report.arm_sheets import FILL_IN, Sheet
from quantbench.report.arms import SERVING
from quantbench.report.markup import csv_table, markdown_code, markdown_item, markdown_table, markdown_text, printable
from quantbench.report.text import table, wrapped

FORMAT_VERSION = 1


def as_text(sheets: Sequence[Sheet]) -> str:
    blocks = []
    for sheet in sheets:
        blocks += [
            [printable(sheet.title)],
            table(sheet.headers, sheet.rows) if sheet.rows else [],
            notes_as_text([sheet]),
        ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def notes_as_text(sheets: Sequence[Sheet]) -> list[str]:
    notes = [line for sheet in sheets for note in sheet.notes for line in wrapped(f"- {printable(note)}")]
    return notes + [f"  {printable(command)}" for sheet in sheets for command in sheet.commands]


def as_markdown(sheets: Sequence[Sheet]) -> str:
    blocks = []
    for sheet in sheets:
        blocks.append([f"### {markdown_text(sheet.title)}"])
        blocks.append(markdown_table(sheet.headers, sheet.rows) if sheet.rows else [])
        blocks += [[markdown_item(note) for note in sheet.notes], sheet.commands and markdown_code(sheet.commands)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_csv(comparison: Comparison) -> str:
    rows = [_figures(row, comparison) for row in comparison.rows]
    for row in rows:
        if row["accuracy_command"]:
            row["accuracy"] = FILL_IN
    return csv_table(list(rows[0]), (list(row.values()) for row in rows)).rstrip("\n")


def as_object(comparison: Comparison | None, sheets: Sequence[Sheet]) -> dict[str, Any]:
    rows = [_figures(row, comparison) for row in comparison.rows] if comparison else []
    notes = [note for sheet in sheets for note in sheet.notes]
    return {VERSION_FIELD: FORMAT_VERSION, "kind": "report", "rows": rows, "notes": notes}


def _figures(row: Compared, comparison: Comparison) -> dict[str, Any]:
    arm, score, capacity = row.arm, row.score, row.plan_row
    low, high = (score and score.interval) or (None, None)
    return {
        "label": arm.label,
        "kind": arm.kind,
        "engine": arm.engine or None,
        "model": arm.model or None,
        "concurrency": arm.concurrency,
        "input_len": arm.lengths[0] and round(arm.lengths[0]),
        "output_len": arm.lengths[1] and round(arm.lengths[1]),
        **arm.times,
        "tpot_may_include_prefill": arm.is_plain,
        "size_bytes": arm.size_bytes and round(arm.size_bytes),
        "base": row.base,
        "speedup": row.speedup,
        "accuracy": score and score.value,
        "accuracy_metric": score and score.metric,
        "accuracy_samples": score and score.samples,
        "accuracy_low": low,
        "accuracy_high": high,
        "accuracy_difference": row.difference,
        "difference_within_interval": row.is_within_error,
        "accuracy_command": comparison.commands.get(arm.label) if arm.kind == SERVING else None,
        "plan_row": capacity and f"{capacity['weights']}/{capacity['kv']}",
        "plan_tokens": capacity and capacity["tokens"],
        "plan_concurrency": capacity and capacity["concurrency"],
    }
