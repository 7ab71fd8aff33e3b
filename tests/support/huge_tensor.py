"""Copies rows far apart within 10 GB on the simulated GPU, and prints the bytes by which the process grew."""

import resource
import sys
import tempfile
from pathlib import Path

from quantbench.simulator.runtime.library import cuda_wheel, stand_in

if cuda_wheel():
    stand_in("sm120")

import torch

from quantbench.simulator.gpu import PtxLaunch
from quantbench.simulator.ptx import repeats
from quantbench.simulator.runtime.bridge import RuntimeGpu
from quantbench.simulator.thin_front import ThinGpu

ROW_BYTES = 2**30
PTX = f""".entry k(.param .u64 pool) {{ .reg .b64 %at; .reg .b32 %x;
    ld.param.u64 %at, [pool]; mad.wide.u32 %at, %ctaid.x, {ROW_BYTES}, %at; mad.wide.u32 %at, %tid.x, 4, %at;
    ld.global.u32 %x, [%at]; st.global.u32 [%at+{ROW_BYTES - 128}], %x; }}"""


def copy_within(rows):
    pool = torch.empty(rows, ROW_BYTES // 4, device="cuda")
    pool[:, :32] = 7
    for _ in range(2):
        gpu.launch(PtxLaunch(PTX, "k", (rows, 1, 1), (32, 1, 1), (pool,)))
    assert (pool[:, -32:] == 7).all()
    return pool


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


gpu = (RuntimeGpu if cuda_wheel() else ThinGpu)("sm120")
with tempfile.TemporaryDirectory() as folder, gpu.host_code():
    repeats.folder, repeats.LEAST_INSTRUCTIONS = Path(folder), 0
    copy_within(1)
    before = peak_bytes()
    pool = copy_within(10)
    print(peak_bytes() - before)
    # Last, since Linux may count 2 MB of the one shared file of NaN as resident again for each read.
    assert pool[:, 32 :: 2**24].isnan().all()
