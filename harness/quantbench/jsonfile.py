"""Reading the JSON files that users bring."""

import json
from pathlib import Path
from typing import Any

from quantbench.errors import InputError, first_line

MAX_BYTES = 256 * 2**20


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(64):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")


def read_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the {MAX_BYTES >> 20} MiB limit for a JSON file: check the path")
        refuse_lfs_pointer(path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}): repair or restore it") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} does not hold a JSON object: repair or restore it")
    return parsed
