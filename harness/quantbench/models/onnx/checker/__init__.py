"""The core of `quantbench check`, which also runs as a script: `python checker MODEL --vectors FILE`.

This folder is copied to, or started in, environments that hold only onnxruntime and numpy on Python 3.10 or later.
So its files import nothing else, and import one another relatively.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

try:
    from quantbench.errors import InputError
    from quantbench.files.saving import staging_beside
except ImportError:

    class InputError(ValueError):  # type: ignore[no-redef]
        """Bad input. The message is one line that names the cause and the fix."""

    @contextmanager
    def staging_beside(path: Path) -> Iterator[Path]:
        with TemporaryDirectory(prefix=".quantbench-", dir=path.parent) as staging:
            yield Path(staging)


__all__ = ["InputError", "staging_beside"]
