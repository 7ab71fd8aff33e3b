"""The one reader of the files that users name. Any of them may be a pipe or a device, which has no size."""

from pathlib import Path

from quantbench.errors import InputError

MAX_SOURCE_BYTES = 16 * 2**20  # of a kernel file, a CUDA file or a header
_LFS_SIGNATURE, _LFS_BYTES = b"version https://git-lfs", 64


def read_bytes(path: Path, most_bytes: int, kind: str, fix: str = "check the path") -> bytes:
    """`kind` and `fix` are for the refusal of a larger file, as in "a log" and "keep its start-up lines"."""
    try:
        with path.open("rb") as file:
            content = None if path.stat().st_size > most_bytes else file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
    if content is None or len(content) > most_bytes:
        raise InputError(f"{path} is over the {most_bytes >> 20} MiB limit for {kind}: {fix}")
    _refuse_lfs_content(path, content)
    return content


def read_utf8(path: Path, most_bytes: int, kind: str, fix: str = "check the path") -> str:
    try:
        return read_bytes(path, most_bytes, kind, fix).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def refuse_lfs_pointer(path: Path) -> None:
    """For a file of weights, which is never read whole."""
    with path.open("rb") as file:
        _refuse_lfs_content(path, file.read(_LFS_BYTES))


def _refuse_lfs_content(path: Path, content: bytes) -> None:
    if _LFS_SIGNATURE in content[:_LFS_BYTES]:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")
