"""The folder that a quantized model is saved in. It appears whole, and replaces only what we wrote before."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

from quantbench.errors import InputError
from quantbench.files.interrupts import interrupted_only_afterwards
from quantbench.files.saving import require_writable, staging_beside
from quantbench.files.schema import Bounds, read_as
from quantbench.files.versioned import FileFormat

MANIFEST = "quantbench.json"


@dataclass
class Manifest:
    """A field that is empty is left out of the file."""

    method: str
    files: list[str] = field(default_factory=list)  # all that we wrote, and so may replace
    model: str = ""
    shares: dict[str, float] = field(default_factory=dict)  # of the linear weights, by format
    # Some tokens and our prediction after each, with its probability. An engine elsewhere is checked against them.
    tokens: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)
    logprobs: list[Annotated[float, Bounds(allow_inf_nan=True)]] = field(default_factory=list)  # NaN if it broke

    def __post_init__(self) -> None:
        if len(self.predictions) != len(self.tokens) or len(self.logprobs) not in (0, len(self.tokens)):
            raise ValueError("it has not one prediction for each token")


_MANIFEST_FILE = FileFormat(partial(read_as, Manifest), "is damaged", "restore it, or quantize into a new folder")


def read_manifest(folder: Path, method: str | None = None) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}: give a folder that `quantbench quantize` wrote")
    manifest = _MANIFEST_FILE.read(folder / MANIFEST)
    if method and manifest.method != method:
        raise InputError(f"{folder} was written by `quantize {manifest.method}`: give one from {method}")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = asdict(manifest) | {"files": sorted({MANIFEST, *(entry.name for entry in folder.iterdir())})}
    stored = _MANIFEST_FILE.stamped({name: value for name, value in fields.items() if value})
    (folder / MANIFEST).write_text(json.dumps(stored) + "\n", encoding="utf-8")
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, weights)  # safetensors ignores the umask, which locks out a server's user


def require_replaceable(folder: Path) -> None:
    require_writable(folder)
    require_writable(folder.resolve().parent)
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the current folder, so it cannot be replaced: name a new one")
    ours = read_manifest(folder).files if (folder / MANIFEST).is_file() else []
    if stranger := next((entry.name for entry in sorted(folder.glob("*")) if entry.name not in ours), None):
        raise InputError(f"{folder} holds {stranger}, which quantbench did not write: name a new or empty folder")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block succeeds."""
    folder = folder.resolve()
    with staging_beside(folder) as staging:
        yield staging
        require_replaceable(folder)  # again: the run was long
        # Not among what the next run clears: after a kill between the two renames, it is the only copy.
        previous = folder.with_name(f"{folder.name[:200]}.previous-{os.urandom(4).hex()}")
        with interrupted_only_afterwards():
            try:
                if folder.exists():
                    folder.rename(previous)
                staging.rename(folder)
            finally:
                if previous.exists():
                    previous.rename(staging if folder.exists() else folder)
