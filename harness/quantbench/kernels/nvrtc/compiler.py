"""Finding an NVRTC for an architecture, and calling it.

It is called through ctypes, since cuda-bindings loads only its own major version and CUDA 13 has dropped sm70.
"""

import codecs
import ctypes
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.files.userfile import MAX_SOURCE_BYTES, read_bytes

_CHOICE = "QUANTBENCH_NVRTC"
_ERROR = re.compile(r"\b(error|fatal)( #[\w-]+)? *:")
_INSTALL = "install quantbench's `cuda` extra"
# For each major version, where its wheels put the library and the headers, under site-packages/nvidia.
_WHEELS = {
    "12": ("cuda_nvrtc/lib", ("cuda_runtime/include", "cuda_cccl/include", "cuda_nvcc/include")),
    "13": ("cu13/lib", ("cu13/include", "cu13/include/cccl")),
}


@dataclass(frozen=True)
class Binary:
    entry: str  # the function's name in the compiled code
    ptx: str
    cubin: bytes


class Nvrtc:
    def __init__(self, path: Path, header_folders: Sequence[Path]) -> None:
        self.path = path
        self.header_folders = [folder for folder in header_folders if folder.is_dir()]
        major, minor, count = c_int(), c_int(), c_int()
        try:
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC looks for it by name alone
                ctypes.CDLL(str(builtins))
            self._library = ctypes.CDLL(str(path))
            self._library.nvrtcVersion(byref(major), byref(minor))
        except (OSError, AttributeError) as error:
            raise InputError(f"cannot load NVRTC ({error}): check {_CHOICE}, or {_INSTALL}") from None
        self.version = f"{major.value}.{minor.value}"
        self._has_own_cache = (major.value, minor.value) >= (12, 9)
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        self._library.nvrtcGetSupportedArchs(numbers := (c_int * count.value)())
        self.architectures = [f"sm{number}" for number in numbers]

    def compile(self, source: Path, name: str, options: Sequence[str], headers: Mapping[str, str]) -> Binary:
        """`headers` are files that exist only as text, by name."""
        library, program, entry = self._library, c_void_p(), c_char_p()
        in_memory = len(headers), _strings(list(headers.values())), _strings(list(headers))
        if self._has_own_cache:  # in the driver, where there is one. Without it, NVRTC does the same on every machine
            options = [*options, "--no-cache"]
        text = read_bytes(source, MAX_SOURCE_BYTES, "a CUDA file").decode("utf-8-sig", errors="replace").encode()
        library.nvrtcCreateProgram(byref(program), text, os.fsencode(source), *in_memory)
        try:
            library.nvrtcAddNameExpression(program, name.encode())
            if library.nvrtcCompileProgram(program, len(options), _strings(options)):
                raise _compile_error(source, name, self._result(program, "ProgramLog").decode(errors="replace"))
            library.nvrtcGetLoweredName(program, name.encode(), byref(entry))
            ptx = self._result(program, "PTX").rstrip(b"\0").decode(errors="replace")
            binary = Binary((entry.value or b"").decode(), ptx, self._result(program, "CUBIN"))
            if not (binary.ptx and binary.cubin):
                raise KernelFault(f"{source.name} compiled to no machine code: leave out options such as -dlto")
            return binary
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def _result(self, program: c_void_p, kind: str) -> bytes:
        getattr(self._library, f"nvrtcGet{kind}Size")(program, byref(size := c_size_t()))
        getattr(self._library, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw


@cache
def nvrtc_for(architecture: str) -> Nvrtc:
    """The one that torch brings, unless it lacks that architecture, such as "sm70"."""
    lacking = None
    for nvrtc in _installed():
        if architecture in nvrtc.architectures:
            return nvrtc
        lacking = nvrtc
    if lacking:
        serves = f"{lacking.architectures[0]} to {lacking.architectures[-1]}"
        fix = f"choose another with {_CHOICE}" if lacking.version == "12.9" else f"for 12.9, {_INSTALL}"
        raise Unsupported(f"NVRTC {lacking.version} has no {architecture} among its {serves}: {fix}")
    raise Unsupported(f"NVRTC is not installed: {_INSTALL}")


def _installed() -> Iterator[Nvrtc]:
    roots = [root for folder in sys.path if (root := Path(folder, "nvidia")).is_dir()]

    def headers(major: str) -> list[Path]:
        """The wheels that come with torch lack libcu++ and half of mma.h, so others follow them."""
        own, extras = ([root / folder for root in roots for folder in _WHEELS[version][1]] for version in (major, "12"))
        return list(dict.fromkeys([*own, *extras, *_headers_under(_toolkit())]))

    if chosen := os.environ.get(_CHOICE):
        yield Nvrtc(Path(chosen), [*_headers_under(Path(chosen).parent.parent), *headers("12")])
        return
    torchs = (torch.version.cuda or "12").partition(".")[0]
    for major in sorted(_WHEELS, key=lambda version: version != torchs):
        for root in roots:
            if (path := root / _WHEELS[major][0] / f"libnvrtc.so.{major}").exists():
                yield Nvrtc(path, headers(major))


def _toolkit() -> Path:
    """Where a CUDA toolkit would be, by torch's own rule."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home)
    return Path(nvcc).resolve().parent.parent if (nvcc := shutil.which("nvcc")) else Path("/usr/local/cuda")


def _headers_under(home: Path) -> list[Path]:
    # A distribution's nvcc is in /usr, whose headers are the host's.
    return [] if home == Path("/usr") else [home / "include", home / "include" / "cccl"]


def _strings(texts: Sequence[str]) -> ctypes.Array:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))


def _compile_error(source: Path, name: str, log: str) -> KernelFault:
    log = log.strip("\0\n ")
    cause = next((line for line in log.splitlines() if _ERROR.search(line)), log.partition("\n")[0])
    if cause.startswith("__nv_name_map"):  # NVRTC's file of the names that were asked for
        reason = cause.partition("error: ")[2]
        return KernelFault(f"{source} has no __global__ function {name} ({reason}): check the name\n\n{log}")
    return KernelFault(f"{source.name} does not compile: {cause}{_advice(cause)}\n\n{log}")


def _advice(cause: str) -> str:
    if re.search(r'cannot open source file "(cuda|cub/|crt/|nv/|mma|cooperative_groups)', cause):
        return f": {_INSTALL}, or set CUDA_HOME to a CUDA toolkit"
    if "cannot open source file" in cause:
        return ": name its folder in include_dirs, or leave it out if it is for the host"
    if (at_start := re.match(r"(.+)\(1\): error: unrecognized token", cause)) and Path(at_start[1]).is_file():
        marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
        return ": save it as UTF-8 with no byte-order mark" if Path(at_start[1]).read_bytes().startswith(marks) else ""
    return ""
