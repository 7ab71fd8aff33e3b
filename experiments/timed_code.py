"""Whether the CUDA kernels still compile to the sm90 machine code that was timed on an H100. It needs no GPU.

    pip install --no-deps --target /tmp/nvrtc13 nvidia-cuda-nvrtc==13.0.88
    QUANTBENCH_NVRTC=/tmp/nvrtc13/nvidia/cu13/lib/libnvrtc.so.13 python experiments/timed_code.py

The digests are of the sources that were timed. NVRTC 13.0 built the timed code; 12.9, which the tests have, built the
same sources for a few of the launches.
"""

import hashlib
import json
import struct
import sys
from pathlib import Path

from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.product import product_kernel
from quantbench.kernels.cuda.prologue import prologue_kernel
from quantbench.kernels.nvrtc.compiler import nvrtc_for

DIGESTS = Path(__file__).parents[1] / "fixtures" / "runs" / "h100-timed-code.json"
GROUPS = {"int4": 128, "mxfp4": 32, "nvfp4": 16}


def machine_code(cubin):
    """The .text sections of a 64-bit ELF file."""
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + number * size) for number in range(count)]
    return b"".join(
        cubin[start : start + length]
        for name, start, length in sections
        if cubin.startswith(b".text.", sections[names][1] + name)
    )


def digest(launch):
    """`launch` is "prologue ROTATES QUANTIZES TOKENS" or "FORMAT TOKEN_TILES ROW_TILES ROW_WARPS K_WARPS STAGES"."""
    kind, *words = launch.split()
    numbers = tuple(map(int, words))
    if kind == "prologue":
        kernel = prologue_kernel(*numbers)
    else:
        kernel = product_kernel(TileFormat(kind, GROUPS[kind]), numbers[1:], numbers[0], "ONE_BLOCK")
    return hashlib.sha256(machine_code(kernel.compile("sm90").cubin)).hexdigest()[:16]


def compare():
    """The compiler's version, the launches that were compared, and those that have changed."""
    version, by_version = nvrtc_for("sm90").version, json.loads(DIGESTS.read_text())["digests"]
    if version not in by_version:
        sys.exit(f"there are no digests for NVRTC {version}: choose {' or '.join(by_version)} with QUANTBENCH_NVRTC")
    stored = by_version[version]
    return version, list(stored), [launch for launch in stored if digest(launch) != stored[launch]]


if __name__ == "__main__":
    version, launches, changed = compare()
    print(f"NVRTC {version}: {len(launches) - len(changed)} of {len(launches)} launches have unchanged machine code")
    if changed:
        sys.exit(f"changed: {'; '.join(changed)}\nTime them again with `make gpu-check`, or undo the change.")
