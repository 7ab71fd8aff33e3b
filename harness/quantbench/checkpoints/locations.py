"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Protocol

from quantbench.checkpoints.safetensors_file import TensorInfo, read_header
from quantbench.errors import InputError

_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")


class Location(Protocol):
    name: str
    files: list[str]

    def fetch(self, filename: str) -> Path: ...

    def header(self, filename: str) -> dict[str, TensorInfo]: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)
        self.files = sorted(entry.name for entry in path.glob("*"))

    def fetch(self, filename: str) -> Path:
        return self._path / filename

    def header(self, filename: str) -> dict[str, TensorInfo]:
        return read_header(self.fetch(filename))


def locate(path_or_hub_id: str | Path) -> tuple[Location, str | None]:
    """The location, and the one weight file to read if that is what was named."""
    path = Path(path_or_hub_id).expanduser()
    if path.is_dir():
        return Folder(path), None
    if path.is_file():
        if path.suffix.lower() not in (".safetensors", ".json"):
            raise InputError(
                f"{path} is not a .safetensors or GGUF file: convert it (pickled weights are never opened)"
            )
        return Folder(path.parent), path.name if path.suffix.lower() == ".safetensors" else None
    if not isinstance(path_or_hub_id, str) or not _HUB_ID.fullmatch(path_or_hub_id) or path.suffix == ".json":
        raise InputError(f"{path} does not exist: give a checkpoint folder, a .safetensors file or a hub id")

    from quantbench.checkpoints.hub import HubRepository

    return HubRepository(path_or_hub_id), None
