"""The folder that a quantized model is saved in. It appears whole, and replaces only what we wrote before."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantbench.errors import InputError
from quantbench.files.interrupts import interrupted_only_afterwards
from quantbench.files.jsonfile import read_object
from quantbench.files.saving import require_writable, staging_beside
from quantbench.results.files import VERSION_FIELD, require_known_version

MANIFEST = "quantbench.json"
FORMAT_VERSION = 1


def read_manifest(folder: Path, method: str | None = None) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}: give a folder that `quantbench quantize` wrote")
    manifest = read_object(folder / MANIFEST)
    require_known_version(folder / MANIFEST, manifest, FORMAT_VERSION)
    if method and manifest.get("method") != method:
        raise InputError(f"{folder} was written by `quantize {manifest.get('method')}`: give one from {method}")
    return manifest


def write_manifest(folder: Path, method: str, fields: Mapping[str, Any]) -> None:
    files = sorted({MANIFEST, *(entry.name for entry in folder.iterdir())})
    manifest = {VERSION_FIELD: FORMAT_VERSION, "method": method, "files": files, **fields}
    (folder / MANIFEST).write_text(json.dumps(manifest) + "\n", encoding="utf-8")
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, weights)  # safetensors ignores the umask, which locks out a server's user


def require_replaceable(folder: Path) -> None:
    require_writable(folder)
    require_writable(folder.resolve().parent)
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the current folder, so it cannot be replaced: name a new one")
    ours = read_manifest(folder).get("files") or [] if (folder / MANIFEST).is_file() else []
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
