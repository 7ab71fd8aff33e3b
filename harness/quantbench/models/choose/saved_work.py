"""What each pass gave, kept on disk, so that a run goes on where an interrupted one stopped.

A result is found by a digest of all that it follows from: every byte of the weights, their configs, the tokens, the
recipe, the device, and the code that computed it.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from quantbench.checkpoints.checkpoint import open_quietly
from quantbench.checkpoints.gguf.header import is_gguf, read_gguf_header
from quantbench.checkpoints.locations import locate
from quantbench.errors import InputError
from quantbench.files.cache import add_file, cache_folder, intact_files
from quantbench.progress import tracked

Tensors = dict[str, Tensor]

_MOST_BYTES = {"figures": 2**26, "hidden-states": 2**32}
_CODE = ("checkpoints", "formats", "models/choose", "models/language")


class SavedWork:
    def __init__(self, device: torch.device) -> None:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self._setting = name, torch.__version__, version("transformers"), version("gguf"), _code_digest()
        self._digests: dict[str, str] = {}
        self._file_states: dict[Path, object] = {}
        self._computed: set[str] = set()
        self._reused: set[str] = set()

    @property
    def reused(self) -> int:
        """The results that an earlier run gave."""
        return len(self._reused - self._computed)

    def digest_of(self, source: str) -> str:
        """Of a checkpoint or a GGUF file. It reads all of it, once."""
        if source not in self._digests:
            self._file_states |= {path: _state(path) for path in _local_files(source)}
            self._digests[source] = _gguf_digest(source) if is_gguf(source) else _checkpoint_digest(source)
        return self._digests[source]

    def kept(self, inputs: object, compute: Callable[[], Tensors], is_large: bool = False) -> Tensors:
        """`inputs` must show in its repr all that decides the result. A large one is kept only until `finish`."""
        kind, key = "hidden-states" if is_large else "figures", repr((self._setting, inputs))
        plain = cache_folder() / "choose" / kind / "pass.safetensors"
        path, tensors = next(intact_files(plain, key), None), None
        with suppress(OSError):  # another run may have just removed it
            tensors = load(path.read_bytes()) if path else None
        (self._computed if tensors is None else self._reused).add(key)
        if tensors is None:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in compute().items()}
            self.require_unchanged()
            with suppress(InputError):  # a full disk only costs time
                add_file(plain, key, lambda file: file.write_bytes(save(tensors)), _MOST_BYTES[kind])
        return tensors

    def require_unchanged(self) -> None:
        if changed := next((path for path, state in self._file_states.items() if _state(path) != state), None):
            raise InputError(f"{changed} changed while it was measured: run again once it has stopped changing")

    def finish(self) -> None:
        """Removes the large results, those of interrupted runs too. A run that still needs one computes it again."""
        for path in (cache_folder() / "choose" / "hidden-states").glob("pass-*"):
            with suppress(OSError):
                path.unlink()


def tensor_digest(tensors: Iterable[tuple[object, Tensor]]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _checkpoint_digest(source: str) -> str:
    store, (location, _) = open_quietly(source).store, locate(source)
    configs = [name for name in location.files if "config" in name and name.endswith(".json") and "/" not in name]
    names = tracked(sorted(store.tensors), f"reading {location.name}")
    return _files_digest(map(location.fetch, configs)) + tensor_digest((name, store.load(name)) for name in names)


def _gguf_digest(source: str) -> str:
    return _files_digest(tracked(_local_files(source), f"reading {source}"))


def _local_files(source: str) -> list[Path]:
    """None of a hub id, whose files never change."""
    if is_gguf(source):
        header = read_gguf_header(source)
        return sorted({header.path, *(tensor.path for tensor in header.tensors.values())})
    path = Path(source).expanduser()
    return sorted((path.parent if path.is_file() else path).glob("*.safetensors"))


def _state(path: Path) -> object:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns, status.st_ino
    return None


@cache
def _code_digest() -> str:
    return _files_digest(sorted(path for part in _CODE for path in (Path(__file__).parents[2] / part).rglob("*.py")))


def _files_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
