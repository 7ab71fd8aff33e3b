"""Compiling the core on first use, into a cache keyed by its source, the compiler and the CPU."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from quantbench.errors import InputError, Unsupported
from quantbench.saving import cache_folder

SOURCES = Path(__file__).parent / "core"
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-Wno-psabi")
FOR_THIS_CPU = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ()


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise Unsupported(f"there is no C++ compiler called {command[0]}: install g++ or clang++, or set CXX")
    return command


def build(flags: Sequence[str] = FOR_THIS_CPU, sources: Path = SOURCES) -> Path:
    """The shared library. A source that does not compile is a failure, never a skip."""
    command = [*compiler(), *_FLAGS, *flags]
    # The predefined macros name the compiler's version and everything that -march=native found.
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True).stdout
    contents = [path.read_bytes() for path in sorted(sources.iterdir()) if path.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()), contents)).encode()).hexdigest()[:20]
    library = cache_folder() / f"core-{key}.so"
    if not library.exists():
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                _compile([*command, str(sources / "core.cpp")], Path(scratch) / library.name).replace(library)
        except OSError as error:
            raise InputError(
                f"cannot write to {library.parent} ({error.strerror}): set XDG_CACHE_HOME to a writable folder"
            ) from None
    return library


def _compile(command: list[str], output: Path) -> Path:
    # Apple's clang has no OpenMP, and can still build a core for one thread.
    for threading in (["-fopenmp"], []):
        done = subprocess.run([*command, *threading, "-o", str(output)], capture_output=True, text=True)
        if done.returncode == 0:
            return output
    cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip()[:200])
    raise InputError(f"the native core does not compile ({cause}): fix the source, or set CXX to a C++17 compiler")
