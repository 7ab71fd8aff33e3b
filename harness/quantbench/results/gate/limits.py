"""Per-case limits: the slowdown that a user tolerates, by patterns of case names."""

import math
import re
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from quantbench.errors import InputError, first_line
from quantbench.files.schema import read_as
from quantbench.files.userfile import read_utf8

FILE_NAME = "limits.toml"
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Tolerances:
    by_pattern: dict[str, float] = field(default_factory=dict)

    def of(self, name: str) -> float | None:
        """The last line that matches wins."""
        return next((limit for pattern, limit in reversed(self.by_pattern.items()) if matches(pattern, name)), None)


def matches(pattern: str, name: str) -> bool:
    # Anywhere in the name, whose brackets are no character class.
    return fnmatchcase(name.lower(), f"*{pattern.lower().replace('[', '[[]')}*")


def read_tolerances(given: Path | None, storage: Path) -> Tolerances:
    path = given or storage / FILE_NAME
    if not given and not path.exists():
        return Tolerances()
    text = read_utf8(path, _MAX_BYTES, "a file of limits")
    try:
        table = read_as(dict[str, str], tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f'cannot read {path} ({first_line(error)}): write lines like "mlp_down*M1-" = "10%"') from None
    return Tolerances(
        {pattern: parse_share(value, f"the limit of {pattern!r} in {path}") for pattern, value in table.items()}
    )


def parse_share(value: str, what: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", value)
    if not match or not 0 < float(match[1]) < math.inf:
        raise InputError(f'{what} cannot be {value!r}: give a percentage above zero, such as "10%"')
    return float(match[1]) / 100
