"""Finding what `plan --config` names: a config, its quantization settings and, if there are weights, their headers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantbench.checkpoints.architectures.config import Config
from quantbench.checkpoints.architectures.decoder import built_in_models, model_name
from quantbench.checkpoints.locations import Folder, locate
from quantbench.checkpoints.quantization.settings import quantization_settings
from quantbench.checkpoints.store import TensorStore
from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object


class _Namesakes(Folder):
    """Beside NAME.json, only NAME.hf_quant_config.json is surely of the same model."""

    def __init__(self, config: Path) -> None:
        super().__init__(config.parent)
        self._prefix = "" if config.name.lower() == "config.json" else f"{config.stem}."
        self.files = [name.removeprefix(self._prefix) for name in self.files if name.startswith(self._prefix)]

    def fetch(self, filename: str) -> Path:
        return super().fetch(self._prefix + filename)


@dataclass
class Source:
    name: str
    config: Config
    quantization: dict[str, Any]
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def open_source(source: str) -> Source:
    path, built_in = Path(source).expanduser(), built_in_models()
    if not source or not path.exists():
        if source.lower() in built_in:
            path = built_in[source.lower()]
        elif "/" not in source:
            raise InputError(
                f"there is no model {source!r}: give a config.json, a checkpoint folder, a GGUF, a hub id "
                f"or one of {', '.join(built_in)}"
            )
    if path.exists() and not path.is_dir() and not path.name.lower().endswith((".safetensors", ".index.json")):
        config = Config(read_object(path), str(path))
        return Source(model_name(path), config, quantization_settings(config, _Namesakes(path)))

    location, only_file = locate(path if path.exists() else source)
    if "config.json" not in location.files and any(name.lower().endswith(".gguf") for name in location.files):
        raise InputError(f"{location.name} holds GGUF files and no config.json: name one of them, on this machine")
    config = Config(read_object(location.fetch("config.json")), f"{location.name}/config.json")
    found = Source(model_name(path), config, quantization_settings(config, location))
    try:
        if any(name.lower().endswith(".safetensors") for name in location.files):
            found.tensor_bytes = {name: info.nbytes for name, info in TensorStore(location, only_file).tensors.items()}
    except InputError as error:
        if path.exists():
            raise
        found.notes.append(f"only the config is used, since {error}")
    return found
