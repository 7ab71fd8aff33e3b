"""Compiling a kernel once, into a cache keyed by its source, its includes, its options and the compiler."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from quantbench.files.cache import cached_file
from quantbench.files.userfile import MAX_SOURCE_BYTES, read_bytes
from quantbench.kernels.nvrtc.compiler import Binary, nvrtc_for
from quantbench.kernels.nvrtc.headers import STANDARD_HEADERS

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(?:[<"]([^>"\n]+)|\w)', re.MULTILINE)
_OPTIONS_WITH_HEADERS = ("-I", "--include-path", "-include", "--pre-include")
_FIRST_WITH_OWN_FEATURES = 90  # from here on, wgmma and block-scaled mma need the suffix "a"


def build(source: Path, name: str, options: Sequence[str], include_dirs: Sequence[Path], architecture: str) -> Binary:
    """`architecture` is such as "sm86"."""
    nvrtc, number = nvrtc_for(architecture), int(architecture.removeprefix("sm"))
    folders = [source.parent, *include_dirs]
    # Headers that an option brings in are not followed, so an edit to one would go unseen.
    brings_headers = any(option.startswith(_OPTIONS_WITH_HEADERS) for option in options)
    texts = None if brings_headers else _texts_reached(source, folders)
    # NVRTC would take ours before an author's own of the same name.
    headers = {name: text for name, text in STANDARD_HEADERS.items() if not any((f / name).is_file() for f in folders)}
    standard = [] if any(option.startswith(("--std", "-std")) for option in options) else ["--std=c++17"]
    options = [
        f"--gpu-architecture=sm_{number}{'a' if number >= _FIRST_WITH_OWN_FEATURES else ''}",
        "--generate-line-info",  # for a fault's source line
        "--device-as-default-execution-space",
        *standard,
        *(f"--include-path={folder}" for folder in (*folders, *nvrtc.header_folders)),
        *options,
    ]
    if not texts:
        return nvrtc.compile(source, name, options, headers)

    def write(path: Path) -> None:
        binary = nvrtc.compile(source, name, options, headers)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for part, content in vars(binary).items():
                archive.writestr(part, content)

    recipe = nvrtc.version, nvrtc.path.stat().st_size, headers, name, options, texts
    with zipfile.ZipFile(cached_file(f"{source.stem}-{architecture}.zip", recipe, write)) as archive:
        return Binary(archive.read("entry").decode(), archive.read("ptx").decode(), archive.read("cubin"))


def _texts_reached(source: Path, folders: Sequence[Path]) -> dict[Path, bytes] | None:
    """The source and the author's headers that it may include. None if a macro names one, which we cannot follow."""
    texts: dict[Path, bytes] = {}
    waiting = [source]
    while waiting:
        if (path := waiting.pop().resolve()) in texts or not path.is_file():
            continue
        texts[path] = read_bytes(path, MAX_SOURCE_BYTES, "a CUDA file").removeprefix(b"\xef\xbb\xbf")
        for included in _INCLUDE.findall(texts[path]):
            if not included:
                return None
            waiting += [folder / included.decode(errors="replace") for folder in (path.parent, *folders)]
    return texts
