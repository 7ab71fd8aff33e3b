"""A checkpoint's tensors by name, whichever file holds them. Only headers are read until a tensor is asked for."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING

from quantbench.checkpoints.locations import Location
from quantbench.checkpoints.safetensors_file import TensorInfo, read_header, read_tensor
from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


class Store(ABC):
    tensors: dict[str, TensorInfo]

    @abstractmethod
    def load(self, name: str, expert: int | None = None) -> "Tensor": ...

    def suffixes(self, module: str) -> list[str]:
        """Of the tensors that are named `<module>.<suffix>`."""
        start, stop = (bisect_left(self._sorted_names, module + mark) for mark in "./")
        return [name[len(module) + 1 :] for name in self._sorted_names[start:stop]]

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.tensors)


class TensorStore(Store):
    def __init__(self, location: Location, only_file: str | None) -> None:
        self._location = location
        self._homes: dict[str, str] = {}
        self._fetched: dict[str, dict[str, TensorInfo]] = {}  # the hub's headers do not say where a tensor is
        self.tensors = {}

        index = self._read_index() if INDEX in location.files and not only_file else {}
        for filename in [only_file] if only_file else self._weight_files(index):
            for name, info in location.header(filename).items():
                if index.get(name, filename) != filename:
                    continue
                if name in self._homes:
                    raise InputError(
                        f"{location.name}: {name} is in both {self._homes[name]} and {filename}: remove the stray file"
                    )
                self._homes[name], self.tensors[name] = filename, info
        if absent := next((name for name in index if name not in self.tensors), None):
            raise InputError(
                f"{location.name}: {INDEX} puts {absent} in {index[absent]}, which lacks it: download both"
            )

    def load(self, name: str, expert: int | None = None) -> "Tensor":
        filename = self._homes[name]
        path = self._location.fetch(filename)
        if filename not in self._fetched:
            self._fetched[filename] = read_header(path)
        if name not in self._fetched[filename]:
            raise InputError(f"{path} no longer holds {name}: run again once the file has stopped changing")
        return read_tensor(path, name, self._fetched[filename][name], expert)

    def _read_index(self) -> dict[str, str]:
        index = read_object(self._location.fetch(INDEX)).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(filename, str) for filename in index.values()):
            raise InputError(f"{self._location.name}: {INDEX} has no usable weight_map: restore it or delete it")
        return index

    def _weight_files(self, index: dict[str, str]) -> list[str]:
        present = [name for name in self._location.files if name.lower().endswith(".safetensors") and name[0] != "."]
        # A folder may hold other safetensors beside the model's own, such as an adapter or a second copy.
        own = [name for name in present if name == "model.safetensors" or name.startswith("model-")]
        wanted = set(index.values() or own or present)
        for match in filter(None, map(_NUMBERED_SHARD.fullmatch, [] if index else list(wanted))):
            first = 0 if f"{match[1]}00000{match[3]}" in present else 1
            wanted |= {f"{match[1]}{number:05}{match[3]}" for number in range(1, int(match[4]) + first)}
        if missing := sorted(wanted - set(present)):
            raise InputError(f"{self._location.name}: shard {missing[0]} is missing: finish the download")
        if not wanted and (gguf := next((f for f in self._location.files if f.lower().endswith(".gguf")), None)):
            raise InputError(f"{self._location.name} holds GGUF files: name one on this machine, such as {gguf}")
        if not wanted:
            raise InputError(
                f"{self._location.name} has no .safetensors file: convert the weights (pickles are never opened), "
                "or name its config.json to use synthetic ones"
            )
        return sorted(wanted)
