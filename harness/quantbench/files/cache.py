"""Where compiled code and simulated launches are kept from run to run."""

import atexit
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache as once
from glob import escape
from pathlib import Path

from quantbench.errors import InputError
from quantbench.files.saving import oldest_first, require_writable, scratch_folder, staging_beside

MOST_BYTES = 256 * 2**20

_OURS = "QUANTBENCH_CACHE_DIR"


def cache_folder() -> Path:
    return Path(stand_ins_for_unwritable_caches().get(_OURS) or _folders()[_OURS])


def cached_file(name: str, recipe: object, build: Callable[[Path], object]) -> Path:
    """The file that `build(path)` writes. It is built again if it is damaged, or if the recipe's repr has changed."""
    path = cache_folder() / name
    return next(intact_files(path, recipe), None) or add_file(path, recipe, build, MOST_BYTES)


def intact_files(plain: Path, recipe: object) -> Iterator[Path]:
    """Those that `add_file` has kept for this recipe, the last used first. Each counts as used once it is given."""
    for path, _ in reversed(oldest_first(plain.parent, f"{escape(_stem(plain, recipe))}-*{plain.suffix}")):
        with suppress(OSError):  # another process may have removed it
            if path.stem.endswith(_digest(path.read_bytes())):
                with suppress(PermissionError):  # another user's
                    os.utime(path)
                yield path
            else:
                path.unlink()


def add_file(plain: Path, recipe: object, build: Callable[[Path], object], most_bytes: int) -> Path:
    """A `plain` path such as core.so is kept as core-RECIPE-CONTENTS.so, with a digest of each."""
    with staging_beside(plain) as staging:
        build(built := staging / plain.name)
        path = built.replace(plain.with_stem(f"{_stem(plain, recipe)}-{_digest(built.read_bytes())}"))
    _remove_least_used(path, most_bytes)
    return path


def stand_ins_for_unwritable_caches() -> dict[str, str]:
    """The variables that move each such cache to a folder that lasts as long as this process."""
    variables = {}
    for variable, folder in _folders().items():
        try:
            require_writable(folder)
        except (InputError, PermissionError):
            variables[variable] = str(_temporary_folder() / variable.lower())
    return variables


def _folders() -> dict[str, Path]:
    """Each cache, by the variable that moves it."""
    home = Path.home()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    usual = {
        _OURS: caches / "quantbench",
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or home, ".triton", "cache"),
        "TORCH_EXTENSIONS_DIR": caches / "torch_extensions",
        "FLASHINFER_WORKSPACE_BASE": home / ".cache" / "flashinfer",
    }
    return {variable: Path(os.environ.get(variable) or folder) for variable, folder in usual.items()}


@once
def _temporary_folder() -> Path:
    atexit.register((until_exit := ExitStack()).close)
    return until_exit.enter_context(scratch_folder())


def _remove_least_used(newest: Path, most_bytes: int) -> None:
    kept = 0
    for path, status in reversed(oldest_first(newest.parent, f"*-{'[0-9a-f]' * 16}-{'[0-9a-f]' * 16}.*")):
        kept += status.st_size
        if kept > most_bytes and path != newest:
            with suppress(OSError):
                path.unlink()


def _stem(plain: Path, recipe: object) -> str:
    return f"{plain.stem}-{_digest(repr(recipe).encode())}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
