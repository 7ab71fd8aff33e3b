"""What helps whoever reads of a failure elsewhere: the line that it points at, and the command that replays it."""

import linecache
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_SOURCE = r'(/[^\n:"]*?\.(?:py|cu|cuh|c|cc|cpp|h|hpp))'
# The PTX executor's, a compiler's, and that of a process which died. Each has the innermost line first.
_NAMED = re.compile(rf'(?<![^\s"]){_SOURCE}(?::|\(|", line (?=\d+ in))(\d+)')
_IN_A_TRACEBACK = re.compile(rf'File "{_SOURCE}", line (\d+), in')
_MOST_CHARACTERS = 200


@dataclass(frozen=True)
class FaultLine:
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


def shared_command(words: Iterable[str], root: Path) -> str:
    """To be run from `root`."""
    paths = (re.fullmatch(r"(--[\w-]+=)?(/.*)", word) or word for word in words)
    return shlex.join(path if isinstance(path, str) else (path[1] or "") + _shared(path[2], root) for path in paths)


def _shared(file: str, root: Path) -> str:
    """A saved run holds no absolute path, so one that is not under `root` keeps only its name."""
    path = Path(file)
    return str(path.relative_to(root)) if path.is_relative_to(root) else path.name


def fault_line_in(message: str, root: Path) -> FaultLine | None:
    """While the file is still there. A line of the user's own comes before one of an installed library."""
    places = _NAMED.findall(message) + _IN_A_TRACEBACK.findall(message)[::-1]
    for file, number in sorted(places, key=lambda place: "-packages/" in place[0]):
        if text := linecache.getline(file, int(number)).strip():
            return FaultLine(_shared(file, root), int(number), text[:_MOST_CHARACTERS])
    return None
