"""Finding an NVRTC for an architecture, and calling it.

It is called through ctypes, since cuda-bindings loads only its own major version and CUDA 13 has dropped sm70.
"""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from quantbench.errors import InputError, KernelFault, Unsupported

_CHOICE = "QUANTBENCH_NVRTC"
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
        try:
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC looks for it by name alone
                ctypes.CDLL(str(builtins))
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise InputError(f"cannot load NVRTC ({error}): check {_CHOICE}, or {_INSTALL}") from None
        major, minor, count = c_int(), c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        self._library.nvrtcGetSupportedArchs(numbers := (c_int * count.value)())
        self.architectures = [f"sm{number}" for number in numbers]

    def compile(self, source: Path, name: str, options: Sequence[str], headers: Mapping[str, str]) -> Binary:
        """`headers` are files that exist only as text, by name."""
        library, program, entry = self._library, c_void_p(), c_char_p()
        in_memory = len(headers), _strings(list(headers.values())), _strings(list(headers))
        text = source.read_text(encoding="utf-8-sig", errors="replace").encode()
        library.nvrtcCreateProgram(byref(program), text, os.fsencode(source), *in_memory)
        try:
            library.nvrtcAddNameExpression(program, name.encode())
            if library.nvrtcCompileProgram(program, len(options), _strings(options)):
                raise _compile_error(source, name, self._result(program, "ProgramLog").decode(errors="replace"))
            library.nvrtcGetLoweredName(program, name.encode(), byref(entry))
            ptx = self._result(program, "PTX").rstrip(b"\0").decode(errors="replace")
            return Binary((entry.value or b"").decode(), ptx, self._result(program, "CUBIN"))
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def _result(self, program: c_void_p, kind: str) -> bytes:
        getattr(self._library, f"nvrtcGet{kind}Size")(program, byref(size := c_size_t()))
        getattr(self._library, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw


@cache
def nvrtc_for(architecture: str) -> Nvrtc:
    """The one that torch brings, unless it lacks that architecture, such as "sm70"."""
    versions = []
    for nvrtc in _installed():
        if architecture in nvrtc.architectures:
            return nvrtc
        versions.append(nvrtc.version)
    if versions:
        raise Unsupported(f"NVRTC {versions[0]} cannot compile for {architecture}, and 12.9 can: {_INSTALL}")
    raise Unsupported(f"NVRTC is not installed: {_INSTALL}")


def _installed() -> Iterator[Nvrtc]:
    roots = [root for folder in sys.path if (root := Path(folder, "nvidia")).is_dir()]

    def headers(major: str) -> list[Path]:
        return [root / folder for root in roots for folder in _WHEELS[major][1]]

    if chosen := os.environ.get(_CHOICE):
        beside = Path(chosen).parent.parent / "include"
        yield Nvrtc(Path(chosen), [beside, beside / "cccl", *headers("12")])
        return
    torchs = (torch.version.cuda or "12").partition(".")[0]
    for major in sorted(_WHEELS, key=lambda each: each != torchs):
        for root in roots:
            if (path := root / _WHEELS[major][0] / f"libnvrtc.so.{major}").exists():
                yield Nvrtc(path, headers(major))


def _strings(texts: Sequence[str]) -> ctypes.Array:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))


def _compile_error(source: Path, name: str, log: str) -> KernelFault:
    log = log.strip("\0\n ")
    cause = next((line for line in log.splitlines() if "error" in line), log.partition("\n")[0])
    if cause.startswith("__nv_name_map"):  # NVRTC's file of the names that were asked for
        reason = cause.partition("error: ")[2]
        return KernelFault(f"{source} has no __global__ function {name} ({reason}): check the name\n\n{log}")
    return KernelFault(f"{source.name} does not compile: {cause}\n\n{log}")
