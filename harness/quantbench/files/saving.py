"""Writing so that nothing is lost: under a temporary name, which is then renamed."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from quantbench.errors import InputError, first_line

DEVICE_FOLDER = r"(cpu|sm\d+|gfx\w+)-[^/]+"

_CHECKPOINT_FILES = ("*config*.json", "*.index.json", "*.safetensors")
_STORED = re.compile(rf"/{DEVICE_FOLDER}/(history/)?\d+_[^/]*\.json$|/compiler/[^/]+-(triton|nvrtc)-[^/]+\.json$")
_PREFIX, _SUFFIX = "quantbench-", ".tmp"
_LOCK, _CONTENT = "owner.lock", "content"


def write_atomically(path: Path, text: str) -> None:
    """All of it or none: a reader never sees half a file, and an older file survives a failure."""
    _require_file_or_nothing(path)
    path = path.resolve() if path.is_symlink() else path
    with staging_beside(path) as staging:
        with (staging / "new").open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        (staging / "new").replace(path)


@contextmanager
def staging_beside(path: Path) -> Iterator[Path]:
    """A hidden, empty folder from which a rename to `path` is atomic. It is removed as `scratch_folder` is."""
    with explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _owned_folder(path.parent, f".{_PREFIX}") as staging:
            yield staging


def scratch_folder() -> AbstractContextManager[Path]:
    """An empty temporary folder. It is removed afterwards, or after a kill by the next run that makes one.

    So it must never hold the only copy of anything that a user had.
    """
    return _owned_folder(Path(tempfile.gettempdir()), _PREFIX)


@contextmanager
def _owned_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """The owner holds a lock, which ends with the process however that ends, and which other hosts see over NFS."""
    for other in parent.glob(f"{prefix}*{_SUFFIX}"):
        _remove_if_abandoned(other)
    folder = Path(tempfile.mkdtemp(prefix=prefix, suffix=_SUFFIX, dir=parent))
    try:
        with (folder / "unlocked").open("wb") as lock:
            with suppress(OSError):  # a file system without locks: nobody else then takes the folder for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "unlocked").rename(folder / _LOCK)  # only now, or a run could find it free
            (folder / _CONTENT).mkdir()
            yield folder / _CONTENT
    finally:
        _remove(folder)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # its owner lives, or it has no lock and so is not known to be ours
        if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
            with (folder / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder / _CONTENT, ignore_errors=True)  # before the lock, in case this is killed too
    shutil.rmtree(folder, ignore_errors=True)


def unfinished_saves(folder: Path) -> list[str]:
    """A line for each save below `folder` that was killed, and so could not say so itself."""
    return [
        f"a save was cut short, or is under way, and left {path}: the saved runs are whole, and it can be deleted"
        for path in sorted(folder.rglob(f".{_PREFIX}*{_SUFFIX}"))
    ]


def oldest_first(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    """For keeping a folder within its size."""
    files = []
    for path in folder.glob(pattern):
        with suppress(OSError):  # another run has just removed it
            files.append((path, path.stat()))
    return sorted(files, key=lambda file: file[1].st_mtime_ns)


def require_writable(folder: Path) -> None:
    """Find out before the run, not after it."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot save under {folder}, since {existing} is no writable folder: choose another place")


def require_writable_file(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """A folder among `inputs` stands for a checkpoint's own files."""
    for given in (named.expanduser() for named in inputs if named):
        files = [file for pattern in _CHECKPOINT_FILES for file in given.glob(pattern)] if given.is_dir() else [given]
        if path.resolve() in (file.resolve() for file in files):
            raise InputError(f"{path} is an input, and saving would overwrite it: name another file")
    if _STORED.search(path.resolve().as_posix()) and path.exists():
        raise InputError(
            f"{path} is a stored run or figure of the gate's, and saving would overwrite it: name another file"
        )
    _require_file_or_nothing(path)
    require_writable(path.parent)


def _require_file_or_nothing(path: Path) -> None:
    # A rename would put a file in the place of /dev/null.
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a {'folder' if path.is_dir() else 'device or a pipe'}: name a file to save to")


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"could not save {path} ({error.strerror or first_line(error)}); what was there is untouched: "
            "free space or choose another place"
        ) from None
