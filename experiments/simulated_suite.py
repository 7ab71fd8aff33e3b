"""How long a run on the simulated GPU takes, and its memory: from empty caches, and then again.

    python experiments/simulated_suite.py -m sm120 -n 2 [OPTION OF THE SUITE ...]

Leave the machine alone.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

CACHES = ("QUANTBENCH_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def family_bytes(process_id):
    """With all its descendants. A page that several of them share counts once."""
    with suppress(OSError, IndexError):  # it has just ended
        folder = Path(f"/proc/{process_id}")
        own = int((folder / "smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024
        children = [child for file in folder.glob("task/*/children") for child in file.read_text().split()]
        return own + sum(map(family_bytes, children))
    return 0


def measure(name, options, variables):
    start, peak = time.monotonic(), 0
    with subprocess.Popen([sys.executable, "-m", "pytest", "-q", *options], env=os.environ | variables) as process:
        while process.poll() is None:
            peak = max(peak, family_bytes(process.pid))
            time.sleep(1)
    print(f"{name}: exit {process.returncode}, {time.monotonic() - start:.0f} s, {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in ("from empty caches", "again"):
            measure(name, sys.argv[1:], {variable: f"{folder}/{variable}" for variable in CACHES})
