"""Reading the files of a report, whose kind is told by their content."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from quantbench.errors import InputError, first_line
from quantbench.files.jsonfile import MAX_BYTES
from quantbench.files.schema import read_as
from quantbench.files.userfile import read_utf8
from quantbench.files.versioned import VERSION_FIELD, FileFormat
from quantbench.models.capacity.plan import PLAN_FILE, Plan
from quantbench.models.choose.result import CHOICE_FILE, Choice
from quantbench.models.compare.arm import (
    NUMERIC_COLUMNS,
    SERVING,
    TIMES,
    Arm,
    arm_of_record,
    arm_of_row,
    column_name,
    plain_text,
    untimed_arm,
)
from quantbench.models.compare.labels import find_label
from quantbench.models.compare.scores import is_evaluation
from quantbench.models.compare.vllm_bench import arm_of_bench, bench_results
from quantbench.models.perplexity.result import PERPLEXITY_FILE, ServedPerplexity
from quantbench.results.run import Run
from quantbench.results.saved_run import COMPILER, HISTORY, run_in

MAX_ROWS = 2000
MOST_FILES = 1000
# What `report --json` wrote. Its rows are read as a user's own are. Those of format 1 had no request rate.
REPORT_FILE = FileFormat(
    lambda stored: read_as(list[dict], stored.get("rows"), "rows"), "is a damaged report", migrations=[dict]
)

_KINDS = (
    "a saved run, plan, choice or perplexity, the results of lm-eval or `vllm bench serve`, "
    "or rows with a label in JSON, JSON Lines or CSV"
)
_SUMMARY = re.compile(
    r"(?i)((grand|sub) ?)?(totals?|sum|average|avg|mean|median|overall|gesamt|summe|totale|合计|合計)\W*(\(.*\))?"
)
_GROUPED = r"[1-9]\d{0,2}(\.\d{3})+"  # with points between its thousands
_NOT_SPACE = re.compile(r"\S")


@dataclass
class ReportFiles:
    arms: list[Arm] = field(default_factory=list)
    plan: Plan | None = None
    choices: list[Choice] = field(default_factory=list)
    perplexities: dict[str, ServedPerplexity] = field(default_factory=dict)  # by the label of an arm
    evaluations: dict[Path, dict[str, Any]] = field(default_factory=dict)
    kernel_runs: list[Run] = field(default_factory=list)  # the saved runs that hold more than arms
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on the arms


def _expand_folders(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the runs below it."""
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = sorted(file for file in path.rglob("[!.]*.json") if file.parent.name != COMPILER)
        if not found:
            raise InputError(f"there is no saved run under {path}: save one with --benchmark-save=NAME")
        files += found
    if len(files) > MOST_FILES:
        raise InputError(f"{len(files)} files are over the limit of {MOST_FILES}: name the recent ones")
    return files


def read_inputs(paths: Sequence[Path]) -> ReportFiles:
    inputs = ReportFiles()
    for path in dict.fromkeys(_expand_folders(paths)):
        try:
            _add_file(inputs, path)
        except InputError as error:
            if path in paths or path.parent.name != HISTORY:
                raise
            inputs.problems.append(f"left out of the history: {error}")
    _tie_perplexities(inputs)
    return inputs


def _tie_perplexities(inputs: ReportFiles) -> None:
    """Each goes to the arms of its label. With no such arm, it is one."""
    served, measured = {arm.label: arm for arm in inputs.arms if arm.kind == SERVING}, inputs.perplexities
    inputs.perplexities = {}
    for spelling, own in measured.items():
        label = find_label(spelling, served) or spelling
        inputs.perplexities[label], model = own, plain_text(own.model).rpartition("/")[2]
        inputs.notes += [f"{label}: {plain_text(warning)}" for warning in own.warnings]
        if label not in served:
            inputs.arms.append(untimed_arm(label, own))
        elif served[label].model.rpartition("/")[2] not in ("", model):
            inputs.notes.append(f"{label} was timed as the model {served[label].model}, and scored as {model}")


def _add_file(inputs: ReportFiles, path: Path) -> None:
    text = read_utf8(path, MAX_BYTES, "a result")
    content = _parse_json(path, text) if text.lstrip()[:1] in ("{", "[") else None
    fields = content if isinstance(content, dict) else {}
    if "benchmarks" in fields:
        _add_run(inputs, run_in(path, fields))
    elif fields.get("kind") == "plan":
        if inputs.plan:
            raise InputError(f"{path} is a second plan: give one, with a row for every format")
        inputs.plan = PLAN_FILE.open(path, fields)
    elif fields.get("kind") == "choice":
        inputs.choices.append(CHOICE_FILE.open(path, fields))
    elif fields.get("kind") == "perplexity":
        measured = PERPLEXITY_FILE.open(path, fields)
        if find_label(label := plain_text(measured.label), inputs.perplexities):
            raise InputError(
                f"{path} is a second perplexity of {label}: leave one out, or measure it with another --label"
            )
        inputs.perplexities[label] = measured
    elif results := bench_results(content):
        inputs.arms += [arm_of_bench(result, path) for result in results]
    elif is_evaluation(fields):
        inputs.evaluations[path] = fields
    else:
        if fields.get("kind") == "report" and VERSION_FIELD in fields:
            content = [row for row in REPORT_FILE.open(path, fields) if any(map(row.get, TIMES))]
        rows = _csv_rows(path, text) if content is None else _json_rows(path, content)
        inputs.arms += _plain_arms(path, rows, inputs.notes)


def _parse_json(path: Path, text: str) -> Any:
    """One value, or a list of the values that follow each other, as in JSON Lines."""
    values: list[Any] = []
    decoder, position = json.JSONDecoder(), 0
    try:
        while (first := _NOT_SPACE.search(text, position)) and len(values) <= MAX_ROWS:
            value, position = decoder.raw_decode(text, first.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}): repair or restore it") from None
    if len(values) == 1:
        return values[0]
    return [row for value in values for row in (value if isinstance(value, list) else [value])]


def _add_run(inputs: ReportFiles, run: Run) -> None:
    arms = [arm for record in run.records if (arm := arm_of_record(record, run.source))]
    inputs.arms += arms
    has_more_records = len(arms) < len(run.records) or any(record.verdict for record in run.records)
    if has_more_records or run.failures or (run.datetime and not run.records):
        inputs.kernel_runs.append(run)


def _plain_arms(path: Path, rows: Iterator[tuple[str, dict[str, Any]]], notes: list[str]) -> list[Arm]:
    arms = []
    for number, (place, row) in enumerate(rows):
        if number == MAX_ROWS:
            raise InputError(f"{path} has over {MAX_ROWS} rows, which is the limit: give one row for each arm")
        label = next((str(cell or "") for name, cell in row.items() if column_name(name) == "label"), "").strip()
        if summary := _SUMMARY.fullmatch(label or str(next(iter(row.values()), "")).strip()):
            notes.append(f"{path.name}, {place} is left out: {summary[3]!r} sums up the others, and is no arm")
        else:
            arms.append(arm_of_row(row, path.name, f"{path}, {place}"))
    if not arms:
        raise InputError(f"{path} has no rows: give {_KINDS}")
    return arms


def _json_rows(path: Path, content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(content, dict) and "label" in map(column_name, content):
        content = [content]
    elif isinstance(content, dict):
        content = next((content[name] for name in ("rows", "arms", "results", "data") if name in content), None)
    if not isinstance(content, list) or not all(isinstance(row, dict) for row in content):
        raise InputError(f"{path} holds nothing that a report takes: give {_KINDS}")
    return ((f"row {number}", row) for number, row in enumerate(content, 1))


def _csv_rows(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The header is the first line that has a label column, so a title may stand above it."""
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            named = ([column_name(cell) for cell in cells] for cells in islice(reader, 100))
            header = next((names for names in named if "label" in names and len(names) > 1), None)
            if header is None:
                continue
            if repeated := next((name for name in header if name and header.count(name) > 1), None):
                raise InputError(f"{path} has two columns named {repeated}: remove or rename one")
            rows = []
            for cells in reader:
                place = f"line {reader.line_num}"
                if any(map(str.strip, cells[len(header) :])):
                    raise InputError(f"{path}, {place} has more cells than the header: quote those with {delimiter!r}")
                # Files that were joined end to end repeat their header.
                if any(map(str.strip, cells)) and [column_name(cell) for cell in cells] != header:
                    rows.append((place, dict(zip(header, cells, strict=False))))
                if len(rows) > MAX_ROWS:
                    break
            if _has_decimal_commas(path, delimiter, [row for _, row in rows]):
                for _, row in rows:
                    row.update({name: _with_point(row[name]) for name in NUMERIC_COLUMNS if name in row})
            yield from rows
            return
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({first_line(error)}): give {_KINDS}") from None
    raise InputError(f"{path} has no header with a label column: give {_KINDS}")


def _digits(cell: str) -> str:
    return cell.strip().removesuffix("ms").strip()


def _has_decimal_commas(path: Path, delimiter: str, rows: list[dict[str, str]]) -> bool:
    """A spreadsheet puts ; between cells where it writes 2.849,5 for 2849.5."""

    def cells(pattern: str, names: Collection[str]) -> list[str]:
        found = (_digits(row.get(name, "")) for row in rows for name in names)
        return [cell for cell in found if re.fullmatch(pattern, cell)]

    if delimiter != ";":
        return bool(cells(r"[\d.]+,(\d{1,2}|\d{4,})|0,\d+", NUMERIC_COLUMNS))
    comma, pointed, grouped = r"[\d.]+,\d+", cells(r"[\d.]+\.\d+", NUMERIC_COLUMNS), cells(_GROUPED, NUMERIC_COLUMNS)
    if cells(comma, NUMERIC_COLUMNS):
        return True
    if pointed != grouped:  # 12.5 has no thousands
        return False
    if cells(comma, {name for row in rows for name in row} - {"label"}):
        return True
    # Where every time has three digits after its point, even a token's, those are decimals.
    if grouped and (cells(r"\d+", TIMES) or not cells(_GROUPED, ["tpot_mean_ms"])):
        raise InputError(
            f"{path}: {grouped[0]} may mean {grouped[0].replace('.', '')}, as it often does between semicolons: "
            "save the numbers without separators of thousands, or save it with commas between the cells"
        )
    return False


def _with_point(cell: str) -> str:
    """1.234,5 as 1234.5"""
    is_number = re.fullmatch(rf"(\d+|{_GROUPED})(,\d+)?", _digits(cell))
    return cell.replace(".", "").replace(",", ".") if is_number else cell
