"""A checkpoint's tensors by name, whichever file holds them. Only headers are read until a tensor is asked for."""

import re
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from quantbench.checkpoints.locations import Location, TensorInfo
from quantbench.errors import InputError, first_line
from quantbench.jsonfile import read_object

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


class TensorStore:
    def __init__(self, location: Location, only_file: str | None) -> None:
        self._location = location
        self._homes: dict[str, str] = {}
        self.tensors: dict[str, TensorInfo] = {}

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
        path = self._location.fetch(self._homes[name])
        try:
            with safe_open(path, framework="pt") as file:
                # The copy lets go of the file's mapping.
                return (file.get_tensor(name) if expert is None else file.get_slice(name)[expert]).clone()
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {name} from {path} ({first_line(error)}): download it again") from None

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
        if not wanted:
            raise InputError(
                f"{self._location.name} has no .safetensors file: convert the weights (pickles are never opened), "
                "or name its config.json to use synthetic ones"
            )
        return sorted(wanted)
