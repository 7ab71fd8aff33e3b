"""The native core, built for every instruction set that this machine can run or stand in for."""

import functools
import os

import pytest
import torch

from quantbench.kernels import cpp
from quantbench.kernels.native import library
from quantbench.kernels.native.library import default_core
from support.samples import (
    ROOT,
)

QUICKLY = ["-O1", "-DUNROLL="]
SANITIZED = (
    ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *QUICKLY] if os.environ.get("SANITIZE") else []
)
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
BUILDS = {
    "this_cpu": list(cpp.FOR_THIS_CPU),
    "portable_16_lanes": [*QUICKLY, "-DPORTABLE_LANES=16", "-DFAST_SUBNORMALS"],  # Zen 4's layout, on any CPU
    "portable": QUICKLY,
}
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    BUILDS["avx2"] = [*AVX2, *QUICKLY]
    BUILDS["fake_vnni"] = [*AVX2, *QUICKLY, "-include", str(ROOT / "tests" / "support" / "fake_vnni.h")]
QUICK_BUILDS = "this_cpu", "portable_16_lanes"


@functools.cache
def core_named(name):
    return default_core((*BUILDS[name], *SANITIZED))


@pytest.fixture(
    params=[build if build in QUICK_BUILDS else pytest.param(build, marks=pytest.mark.slow) for build in BUILDS]
)
def core(request, monkeypatch):
    monkeypatch.setattr(library, "default_core", lambda: core_named(request.param))
