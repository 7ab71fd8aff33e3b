"""A saved run: pytest-benchmark's JSON with a format version of ours."""

import fcntl
import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantbench.errors import InputError
from quantbench.files.interrupts import uninterrupted
from quantbench.files.jsonfile import read_object
from quantbench.files.saving import explaining_failure, write_atomically
from quantbench.files.versioned import FileFormat
from quantbench.progress import announce
from quantbench.results.migrations import from_1_to_2, from_2_to_3, from_3_to_4
from quantbench.results.run import Run

RUN_FILE = FileFormat(Run.from_stored, "has a damaged case", migrations=(from_1_to_2, from_2_to_3, from_3_to_4))
HISTORY = "history"
COMPILER = "compiler"  # beside the devices' folders

_NUMBERED = re.compile(r"(\d+)_.*\.json")


def read_run(path: Path) -> Run:
    return run_in(path, read_object(path))


def run_in(path: Path, stored: dict[str, Any]) -> Run:
    """From a file that is already parsed."""
    return replace(RUN_FILE.open(path, stored), source=path.name)


def numbered_runs(folder: Path) -> list[Path]:
    """Oldest first. A file that was put there by hand, without a number, is the oldest."""
    runs = (path for path in folder.glob("*.json") if not path.name.startswith("."))
    return sorted(runs, key=lambda path: (_number(path), path.name))


def _number(path: Path) -> int:
    return int(match[1]) if (match := _NUMBERED.fullmatch(path.name)) else 0


def run_as_json(run: Run) -> str:
    stored = RUN_FILE.stamped(run.as_stored())
    # One line for each counted case. Indented, its source lines would take hundreds.
    counted = ",\n".join(f"  {json.dumps(case, default=str)}" for case in stored.pop("counted", ()))
    text = json.dumps(stored, indent=1, default=str)
    return text.removesuffix("\n}") + f',\n "counted": [\n{counted}\n ]\n}}' if counted else text


def write_run(path: Path, run: Run) -> Path:
    """Returns where it went: a run that was cut short goes beside a finished result, as NAME.partial.json."""
    place = path
    while not run.complete and _holds_finished_result(place):
        place = place.with_name(f"{place.stem}.partial{place.suffix}")
    write_atomically(place, run_as_json(run))
    if place != path:
        announce(f"This run was cut short, so {path} is left as it was. What was measured is in {place}")
    return place


def _holds_finished_result(path: Path) -> bool:
    """Whatever is not known to be unfinished counts."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with suppress(InputError):
        return read_object(path).get("complete") is not False
    return True


def save_run(path: Path, run: Run) -> None:
    """A command's --save."""
    with uninterrupted():
        try:
            write_run(path, run)
        except InputError as error:
            raise InputError(f"{error}{rescue(run)}") from None


def rescue(run: Run) -> str:
    """After a failed save, keep the run in the temporary folder, which may be on another disk. Says where."""
    with suppress(InputError, OSError):
        return f". This run is kept in {write_run(Path(tempfile.mkdtemp(prefix='quantbench-'), 'run.json'), run)}"
    return ""


def add_run(folder: Path, name: str, run: Run) -> Path:
    """Save under the next number. The folder is locked meanwhile, so two runs never take the same one."""
    with explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            path = folder / f"{max(map(_number, numbered_runs(folder)), default=0) + 1:04}_{name}.json"
            write_run(path, run)
        finally:
            os.close(descriptor)
    return path
