"""Finding the PTX and the machine code in what a program hands to CUDA: a fat binary, a cubin or PTX."""

import ctypes
import re
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import triton

from quantbench.files.saving import scratch_folder

_ELF, _FAT_BINARY, _FAT_WRAPPER = b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"
_PTX_SECTION = b".nv_debug_ptx_txt\0"


class DeviceCode(NamedTuple):
    """Either may be empty."""

    ptx: str
    cubin: bytes


def image_at(address: int) -> bytes:
    magic = ctypes.string_at(address, 4)
    if magic == _FAT_WRAPPER:
        return image_at(ctypes.c_uint64.from_address(address + 8).value)
    if magic == _FAT_BINARY:
        return ctypes.string_at(address, sum(struct.unpack("6xHQ", ctypes.string_at(address, 16))))
    if magic != _ELF:
        return ctypes.string_at(address)
    header = struct.unpack("32xQQ6xHHHH2x", ctypes.string_at(address, 64))
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = header
    size = max(segments + segment_bytes * segment_count, sections + section_bytes * section_count)
    return ctypes.string_at(address, size)


def code_in(image: bytes, architecture: int) -> DeviceCode:
    """What a GPU of that architecture, such as 120, would take."""
    if image.startswith(_ELF):
        return DeviceCode(_ptx_of_cubin(image), image)
    if not image.startswith(_FAT_BINARY):
        return DeviceCode(image.decode(), b"")
    with scratch_folder() as folder:  # cuobjdump undoes the compression
        (folder / "image.fatbin").write_bytes(image)
        for kind in ("-xptx", "-xelf"):
            command = [triton.knobs.nvidia.cuobjdump.path, kind, "all", "image.fatbin"]
            subprocess.run(command, cwd=folder, capture_output=True, check=False)
        ptx, cubin = (_newest(folder.glob(pattern), architecture) for pattern in ("*.ptx", "*.cubin"))
        machine_code = cubin.read_bytes() if cubin else b""
        # A GPU prefers machine code, so PTX for an older one is not what would run.
        if ptx and (not cubin or _built_for(ptx)[0] >= _built_for(cubin)[0]):
            return DeviceCode(ptx.read_text(), machine_code)
    return DeviceCode((machine_code and _ptx_of_cubin(machine_code)) or "", machine_code)


def _built_for(file: Path) -> tuple[int, str]:
    found = re.search(r"sm_(\d+)([af]?)", file.name)
    assert found, file
    return int(found[1]), found[2]


def _newest(files: Iterable[Path], architecture: int) -> Path | None:
    def can_run(file: Path) -> bool:
        number, suffix = _built_for(file)
        if suffix == "a" or number > architecture:
            return number == architecture
        return number // 10 == architecture // 10 or (file.suffix == ".ptx" and not suffix)

    return max(filter(can_run, files), key=_built_for, default=None)


def _ptx_of_cubin(cubin: bytes) -> str:
    """With -lineinfo, ptxas keeps its input in the cubin, though without the source lines."""
    table, entry_bytes, count, of_names = struct.unpack_from("40xQ10xHHH", cubin)
    sections = [struct.unpack_from("I20xQQ", cubin, table + index * entry_bytes) for index in range(count)]
    for name, start, size in sections:
        if cubin.startswith(_PTX_SECTION, sections[of_names][1] + name):
            return cubin[start : start + size].replace(b"\0", b"\n").decode()
    return ""
