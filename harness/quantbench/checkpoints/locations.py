"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from quantbench.checkpoints.safetensors_file import TensorInfo, read_header
from quantbench.errors import InputError, first_line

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


class HubRepository:
    """Headers come by range request. A shard is downloaded when one of its tensors is first needed."""

    def __init__(self, repository: str) -> None:
        from huggingface_hub import HfApi

        self.name = repository
        self._api = HfApi()
        with self._explaining_failure():
            info = self._api.model_info(repository)
        self._revision = info.sha
        self.files = sorted(file.rfilename for file in info.siblings or () if "/" not in file.rfilename)

    def fetch(self, filename: str) -> Path:
        with self._explaining_failure():
            return Path(self._api.hf_hub_download(self.name, filename, revision=self._revision))

    def header(self, filename: str) -> dict[str, TensorInfo]:
        if cached := _cached(self.name, filename, self._revision):
            return read_header(cached)
        with self._explaining_failure():
            metadata = self._api.parse_safetensors_file_metadata(self.name, filename, revision=self._revision)
        return {name: TensorInfo(info.dtype, tuple(info.shape)) for name, info in metadata.tensors.items()}

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        # The hub client's network errors share no base class across its versions.
        except Exception as error:
            raise InputError(
                f"{self.name} is not a local path, and the hub did not deliver it ({first_line(error)}): "
                "check the name, the network and HF_TOKEN"
            ) from None


def _cached(repository: str, filename: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(found) if isinstance(found, str) else None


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

    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE and (config := _cached(path_or_hub_id, "config.json")):
        return Folder(config.parent), None
    return HubRepository(path_or_hub_id), None
