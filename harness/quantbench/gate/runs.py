"""A saved run: pytest-benchmark's JSON with a format version of ours."""

import fcntl
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantbench.errors import InputError
from quantbench.jsonfile import read_object
from quantbench.saving import explaining_failure, write_atomically

FORMAT_VERSION = 1
VERSION_FIELD = "quantbench_format"
HISTORY = "history"
COMPILER = "compiler"  # beside the devices' folders

Record = dict[str, Any]  # one entry of "benchmarks": name, stats, extra_info

_NUMBERED = re.compile(r"(\d+)_.*\.json")
_FAILURES = ("wrong", "lost", "failed")
_STATISTICS = ("min", "max", "mean", "median", "stddev", "iqr")


def read_records(path: Path) -> list[Record]:
    return read_run(path)["benchmarks"]


def read_run(path: Path) -> dict[str, Any]:
    run = read_object(path)
    require_known_version(path, run, FORMAT_VERSION)
    records = run.get("benchmarks")
    failures = run.get("failures", {})
    has_named_failures = isinstance(failures, dict) and all(how in _FAILURES for how in failures.values())
    has_lists = all(isinstance(each, list) for each in (records, run.get("skipped", []), run.get("notes", [])))
    if not (has_lists and has_named_failures and all(map(_is_whole, run["benchmarks"]))):
        raise InputError(f"{path} has a damaged case: restore the file from version control, or delete it")
    return run


def require_known_version(path: Path, stored: Mapping[str, Any], newest: int) -> None:
    version = stored.get(VERSION_FIELD)
    if type(version) is not int:
        raise InputError(f"{path} was not saved by quantbench: check the path, or move the file away and save anew")
    if version > newest:
        raise InputError(f"{path} has format {version}, and this release reads up to {newest}: upgrade")


def _is_whole(record: Any) -> bool:
    # A NaN would compare as never slower.
    try:
        stats, info = record["stats"], record["extra_info"]
        positive = [stats["min"], stats.get("rounds", 1), *info.get("yardsticks", {}).values()]
        shares = [info.get(name, 0) for name in ("waited", "levelled_noise")]
        return (
            isinstance(record["name"], str)
            and isinstance(info.get("verdict", {}), dict)
            and all(map(math.isfinite, [*(stats[name] for name in _STATISTICS), *positive, *shares]))
            and min(positive) > 0
            and stats["min"] <= stats["median"]
        )
    except (KeyError, TypeError, AttributeError, OverflowError):
        return False


def numbered_runs(folder: Path) -> list[Path]:
    """Oldest first. A file that was put there by hand, without a number, is the oldest."""
    runs = (path for path in folder.glob("*.json") if not path.name.startswith("."))
    return sorted(runs, key=lambda path: (_number(path), path.name))


def _number(path: Path) -> int:
    return int(match[1]) if (match := _NUMBERED.fullmatch(path.name)) else 0


def write_run(path: Path, run: Mapping[str, Any]) -> Path:
    write_atomically(path, json.dumps({VERSION_FIELD: FORMAT_VERSION, **run}, indent=1, default=str))
    return path


def rescue(run: Mapping[str, Any]) -> str:
    """After a failed save, keep the run in the temporary folder, which may be on another disk. Says where."""
    with suppress(InputError, OSError):
        return f". This run is kept in {write_run(Path(tempfile.mkdtemp(prefix='quantbench-'), 'run.json'), run)}"
    return ""


def add_run(folder: Path, name: str, run: Mapping[str, Any]) -> Path:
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
