"""Compiling the native core."""

import platform
import subprocess

import pytest

from quantbench import InputError
from quantbench.kernels import cpp
from quantbench.kernels.native import library
from support.native_builds import AVX2, BUILDS, QUICKLY, core_named
from support.samples import (
    ROOT,
)


@pytest.mark.slow
def test_each_build_takes_the_path_it_is_meant_to():
    assert core_named("portable").qb_isa() == b"portable"
    assert core_named("portable_16_lanes").qb_lanes() == 16
    if "avx2" in BUILDS:
        assert [core_named(name).qb_isa() for name in ("avx2", "fake_vnni")] == [b"avx2", b"vnni"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-mavxvnni"], ["-mavx512vnni", "-mavx512bw"]] * (platform.machine() == "x86_64"))
def test_the_real_vnni_instruction_is_emitted(flags):
    assembly = subprocess.run(
        ["objdump", "-d", cpp.build(library.SOURCES, [*AVX2, *QUICKLY, *flags])], capture_output=True, text=True
    )
    assert "vpdpbusd" in assembly.stdout


def test_an_edit_is_picked_up_and_a_broken_one_is_no_skip(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "core.cpp").write_text('#include "a.h"')
    (tmp_path / "a.h").write_text("int one;")
    first = cpp.build(sources=tmp_path)
    inode = first.stat().st_ino
    assert cpp.build(sources=tmp_path).stat().st_ino == inode
    (tmp_path / "a.h").write_text("int two;")
    assert cpp.build(sources=tmp_path) != first
    (tmp_path / "a.h").write_text("int two")
    with pytest.raises(InputError, match=r"does not compile .*a\.h"):
        cpp.build(sources=tmp_path)


def test_without_a_compiler_the_cases_skip_and_say_so(suite):
    outcome = suite("--format=mxfp4", "--shape=attn_out", "--batch=1", CXX="no-such-compiler")
    assert "1 case of native_mxfp4: there is no C++ compiler called no-such-compiler" in outcome.output
    assert "1 passed, 1 skipped" in outcome.output


@pytest.mark.slow
def test_the_core_is_clean_under_address_sanitizer(command):
    runtimes = [
        subprocess.check_output([*cpp.compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"SANITIZE": "1", "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    outcome = command("-m", "pytest", ROOT / "tests/kernels/test_native.py", "-q", "-s", "-k", "this_cpu", **variables)
    assert outcome.code == 0, outcome.output

    # The sanitizer does see the core: a read past the end of a tensor stops it.
    overrun = "from support.native_builds import *; x = torch.ones(64); "
    overrun += "core_named('this_cpu').qb_read(x.data_ptr(), 320, 1, 1)"
    assert "heap-buffer-overflow" in command("-c", overrun, cwd=ROOT / "tests", **variables).output
