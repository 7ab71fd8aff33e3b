"""The peak memory of one prefill case on the default model's largest layer, against the limit of 6 GB.

python experiments/prefill_memory.py [KERNEL] [M]
"""

import resource
import sys
from pathlib import Path

import pytest

LIMIT_GB = 6

if __name__ == "__main__":
    kernel, batch = [*sys.argv[1:], *("native_int4", "8192")[len(sys.argv) - 1 :]]
    cases = Path(__file__).parents[1] / "bench" / "test_kernels.py"
    selection = ["--shape=mlp_gate_up", f"--batch={batch}", "-k", kernel, "--benchmark-min-rounds=1"]
    status = pytest.main([str(cases), "-q", "--in-process", *selection])
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"peak {peak_gb:.2f} GB, {peak_gb / LIMIT_GB:.0%} of the limit")
    sys.exit(status or peak_gb > LIMIT_GB)
