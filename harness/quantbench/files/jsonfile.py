"""Reading the JSON files that users bring."""

import json
from pathlib import Path
from typing import Any

from quantbench.errors import InputError, first_line
from quantbench.files.userfile import read_bytes

MAX_BYTES = 256 * 2**20


def read_object(path: Path) -> dict[str, Any]:
    content = read_bytes(path, MAX_BYTES, "a JSON file")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}): repair or restore it") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} does not hold a JSON object: repair or restore it")
    return parsed
