"""Building and loading our C++ libraries: on first use, and again for another source, compiler or CPU."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from quantbench.errors import InputError, Unsupported
from quantbench.files.cache import cached_file

Signatures = Mapping[str, tuple[type | None, Sequence[type]]]  # a C function's name -> its result and its arguments

_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-Wno-psabi")
FOR_THIS_CPU = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ()


def load_library(sources: Path, signatures: Signatures, flags: Sequence[str] = FOR_THIS_CPU) -> ctypes.CDLL:
    """From a folder with core.cpp and its headers. A source that does not compile is a failure, never a skip."""
    path = _build_once(sources, tuple(flags))
    if isinstance(path, InputError):
        raise InputError(str(path))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(
            f"cannot load our C++ library ({error}): check CXX, and keep XDG_CACHE_HOME where programs may run"
        ) from None
    return declare(library, signatures)


def declare(library: ctypes.CDLL, signatures: Signatures) -> ctypes.CDLL:
    for name, (result, arguments) in signatures.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise Unsupported(f"there is no C++ compiler called {command[0]}: install g++ or clang++, or set CXX")
    return command


def build(sources: Path, flags: Sequence[str] = FOR_THIS_CPU) -> Path:
    command = [*compiler(), *_FLAGS, *flags]
    # The predefined macros name the compiler's version and everything that -march=native found.
    macros = subprocess.run([*command, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True).stdout
    contents = [path.read_bytes() for path in sorted(sources.iterdir()) if path.suffix in (".h", ".cpp")]
    recipe = command, sorted(macros.splitlines()), contents
    return cached_file("core.so", recipe, partial(_compile, command, sources / "core.cpp"))


@cache
def _build_once(sources: Path, flags: tuple[str, ...]) -> Path | InputError:
    try:
        return build(sources, flags)
    except InputError as error:
        return error  # remembered, or every case would wait for the compiler to fail again


def _compile(command: list[str], source: Path, output: Path) -> None:
    # Apple's clang has no OpenMP, and can still build a core for one thread.
    for threading in (["-fopenmp"], []):
        done = subprocess.run([*command, str(source), *threading, "-o", str(output)], capture_output=True, text=True)
        if done.returncode == 0:
            return
    cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip()[:200])
    raise InputError(f"{source} does not compile ({cause}): fix the source, or set CXX to a C++17 compiler")
