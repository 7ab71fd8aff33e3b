"""Where compiled code is kept from run to run."""

import atexit
import hashlib
import os
from collections.abc import Callable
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
    """The file that `build(path)` writes. It is built again if it is damaged, or if the recipe's repr has changed.

    A `name` such as "core.so" is kept as core-RECIPE-CONTENTS.so, with a digest of each.
    """
    folder = cache_folder()
    stem, suffix = f"{Path(name).stem}-{_digest(repr(recipe).encode())}", Path(name).suffix
    for path in folder.glob(f"{escape(stem)}-*{suffix}"):
        with suppress(OSError):  # another process may have removed it
            if path.stem.endswith(_digest(path.read_bytes())):
                with suppress(PermissionError):  # another user's
                    os.utime(path)
                return path
            path.unlink()
    with staging_beside(folder / name) as staging:
        build(built := staging / name)
        path = built.replace(folder / f"{stem}-{_digest(built.read_bytes())}{suffix}")
    _remove_least_used(folder, path)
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


def _remove_least_used(folder: Path, newest: Path) -> None:
    kept = 0
    for path, status in reversed(oldest_first(folder, f"*-{'[0-9a-f]' * 16}-{'[0-9a-f]' * 16}.*")):
        kept += status.st_size
        if kept > MOST_BYTES and path != newest:
            with suppress(OSError):
                path.unlink()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
