"""quantbench.cuda_kernel: compiling, the cache, and what is refused before a launch."""

import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import quantbench
from quantbench.errors import KernelFault
from quantbench.kernels.nvrtc import building, compiler, driver
from quantbench.kernels.nvrtc.compiler import Nvrtc
from quantbench.kernels.nvrtc.headers import STANDARD_HEADERS
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.kernels.registry import Kernel
from quantbench.runner.devices import Device
from quantbench.runner.simulated.stored_figures import read_figures
from quantbench.runner.timing.bare_read import bare_reads
from support.absent_gpu import NotingLauncher
from support.samples import ROOT

SCALE = """
extern "C" __global__ __launch_bounds__(128) void scale(float* x, int n, float by, long long offset, bool flag) {
    __shared__ float held[100];
    held[threadIdx.x] = x[offset + threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = flag ? held[n] * by : FILL;
}
"""
GOOD = torch.zeros(4), 1, 0.5, np.int64(0), True


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("QUANTBENCH_CACHE_DIR", raising=False)
    monkeypatch.setattr(CudaKernel, "launcher", CudaKernel.launcher)  # a recorder would outlive the test

    def write(text=SCALE, name="scale", **options):
        (tmp_path / "my kernel.cu").write_bytes(text.encode())
        return quantbench.cuda_kernel(tmp_path / "my kernel.cu", name, {"FILL": 1.0}, **options)

    return write


@pytest.mark.parametrize("target", ["sm70", "sm120"])
def test_a_template_with_includes_compiles_without_a_gpu(target):
    binary = quantbench.cuda_kernel(
        "../support/cuda/gemv.cu", "gemv<half, 4>", include_dirs=["../support/cuda/include"]
    ).compile(target)
    assert binary.entry.startswith("_Z4gemvI6__halfLi4EE")
    assert f".target sm_{target[2:]}" in binary.ptx
    assert binary.cubin.startswith(b"\x7fELF")


def test_the_usual_headers_work_together(written):
    names = [*STANDARD_HEADERS, "cuda.h", "cuda_runtime.h", "cuda_bf16.h", "cuda_fp8.h", "mma.h"]
    uses = "static_assert(std::is_same_v<uint64_t, std::uint64_t> && INT_MAX == INT32_MAX && FLT_MAX > 3e38f);"
    uses += "static_assert(std::max(std::size_t(M_PI), sizeof(std::exp(1.0f))) == 4);"
    kernel = written("".join(f"#include <{name}>\n" for name in names) + uses + SCALE.replace("FILL", "-INFINITY"))
    assert "0fFF800000" in kernel.compile("sm80").ptx


def test_torchs_own_headers_are_followed_by_the_extras_and_a_toolkits(tmp_path, monkeypatch):
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libnvrtc.so.13").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(
        compiler, "Nvrtc", lambda path, folders: [str(folder.relative_to(tmp_path)) for folder in folders]
    )
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.delenv("QUANTBENCH_NVRTC", raising=False)
    (folders,) = compiler._installed()
    order = [
        folders.index(folder) for folder in ("nvidia/cu13/include", "nvidia/cuda_cccl/include", "toolkit/include/cccl")
    ]
    assert order == sorted(order)


def test_without_libcudacxx_the_commonest_headers_work_and_the_rest_say_what_to_install(written, monkeypatch):
    monkeypatch.setattr(building.nvrtc_for("sm80"), "header_folders", [])
    common = "#include <cstdint>\n#include <cmath>\nstatic_assert(sizeof(std::uint16_t) + sizeof(int64_t) == 10);"
    assert written(common + SCALE).compile("sm80").entry == "scale"
    with pytest.raises(KernelFault, match="`cuda` extra, or set CUDA_HOME"):
        written("#include <type_traits>" + SCALE).compile("sm80")


def test_cuda_h_is_the_real_one(written):
    uses = "#include <cuda.h>\nstatic_assert(CUDA_VERSION >= 12000 && sizeof(uint32_t) == 4);"  # as Marlin expects
    assert written(uses + SCALE).compile("sm80").entry == "scale"


def test_an_authors_header_comes_before_a_standard_one_of_its_name(written, tmp_path):
    (tmp_path / "math.h").write_text("#undef FILL\n#define FILL 2")
    assert "0f40000000" in written('#include "math.h"' + SCALE).compile("sm80").ptx


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('#include "marked.h"', (), "no byte-order mark"),
        ("#include <torch/extension.h>", (), "leave it out if it is for the host"),
        ("#warning error ahead\nnope x;", (), r'^my kernel.cu does not compile: .*\(2\): error: identifier "nope"'),
        ("", "-dlto", "no machine code"),
    ],
)
def test_the_first_line_of_a_compile_error_has_its_cause(written, tmp_path, text, options, message):
    (tmp_path / "marked.h").write_text("#pragma once", encoding="utf-8-sig")
    with pytest.raises(KernelFault, match=message):
        written(text + SCALE, options=options).compile("sm80")


def test_a_wrong_definition_is_refused_at_once():
    for wrong, message in [
        ({"path": SCALE * 9}, "got source code"),
        ({"name": None}, "name cannot be None"),
        ({"defines": ["A=1"]}, "give a dict"),
        ({"shared_carveout": 101}, "from 0 to 100"),
        ({"include_dirs": "absent"}, "no folder .*absent"),
    ]:
        with pytest.raises(quantbench.InputError, match=message):
            quantbench.cuda_kernel(**{"path": "../support/cuda/gemv.cu", "name": "gemv"} | wrong)


@pytest.mark.parametrize("options", [["-I{}", "--pre-include=a.h"], ["--pre-include={}/a.h"]])
def test_an_edit_to_a_header_that_an_option_brings_is_compiled(written, tmp_path, options):
    (folder := tmp_path / "elsewhere").mkdir()
    for value, bits in ((2, "0f40000000"), (4, "0f40800000")):
        (folder / "a.h").write_text(f"#define OTHER {value}")
        kernel = written(SCALE.replace("FILL", "OTHER"), options=[option.format(folder) for option in options])
        assert bits in kernel.compile("sm80").ptx


def test_a_cache_that_cannot_be_written_stops_nothing(written, tmp_path):
    (tmp_path / "cache").touch()
    assert written().compile("sm80").entry == "scale"


def test_a_file_with_a_bom_and_crlf_compiles(written):
    assert written("\ufeff" + SCALE.replace("\n", "\r\n")).compile("sm80").entry == "scale"


@pytest.mark.parametrize("include", ['#include "a.h"', '#define HEADER "a.h"\n#include HEADER'])
def test_an_edit_to_a_header_of_a_header_is_compiled(written, tmp_path, include):
    (tmp_path / "a.h").write_text('#include "b.h"')
    for value, bits in ((2, "0f40000000"), (4, "0f40800000")):
        (tmp_path / "b.h").write_text(f"#undef FILL\n#define FILL {value}")
        assert bits in written(include + SCALE).compile("sm80").ptx


def test_the_cache_serves_a_second_build_and_survives_damage(written, tmp_path, monkeypatch):
    first = written().compile("sm80")
    (cached,) = (tmp_path / "cache").rglob("*.zip")
    cached.write_bytes(cached.read_bytes()[:100])
    second = written().compile("sm80")
    assert second.ptx == first.ptx
    assert len(list((tmp_path / "cache").rglob("*.zip"))) == 1
    monkeypatch.delattr(Nvrtc, "compile")
    assert written().compile("sm80") == second


def test_a_missing_file_or_function_is_named(written):
    with pytest.raises(quantbench.InputError, match=r"there is no CUDA source .*tests/kernels/absent\.cu"):
        quantbench.cuda_kernel("absent.cu", "gemv")
    with pytest.raises(KernelFault, match="has no __global__ function scael"):
        written(name="scael").compile("sm80")


def test_without_a_gpu_a_launch_says_how_to_check_it(written, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(quantbench.Unsupported, match="pytest -m sm120"):
        written()(1, 32, GOOD)


@pytest.mark.parametrize("target", ["sm80", "sm120"])
def test_shared_memory_is_static_plus_dynamic(written, target):
    recorder = NotingLauncher(target, executes=False)
    written()(1, 32, GOOD, shared_mem=64)
    assert recorder.gpu.seen[0].figures.shared_bytes == 100 * 4 + 64


@pytest.mark.parametrize("target", ["sm80", "sm120"])
def test_a_launch_that_a_gpu_would_refuse_or_misread_is_refused(written, target):
    NotingLauncher(target, executes=False)
    scale, (x, n, by, offset, flag) = written(), GOOD
    for launch, message in [
        ((1, 32, GOOD[:4]), "takes 5 arguments, and got 4"),
        ((1, 32, (x, n, 2, offset, flag)), "argument 3 of scale is passed as int32, and the function takes a 32-bit f"),
        ((1, 32, (x, 1.0, by, offset, flag)), "argument 2 of scale is passed as float32"),
        ((1, 32, (x, n, by, 0, flag)), "argument 4 of scale is passed as int32"),
        ((1, 32, (x, 2**31, by, offset, flag)), "a Python int is passed as int32"),
        ((1, 32, ([1], n, by, offset, flag)), "argument 1 of scale is a list"),
        ((1, 32, x), "give a tuple"),
        ((1, 32, GOOD, 1.5), "shared_mem=1.5"),
        ((1, 32, GOOD, 0, 0), "a cluster cannot be 0"),
        ((1, 256, GOOD), "at most 128 threads"),
        (((0, 1), 32, GOOD), r"a grid cannot be \(0, 1\)"),
        ((2.5, 32, GOOD), "a grid cannot be 2.5"),
        ((3, 32, GOOD, 0, 2), "sm80 has neither" if target == "sm80" else "a cluster divides the grid"),
    ]:
        with pytest.raises(KernelFault, match=message):
            scale(*launch)


def test_a_cluster_must_be_the_one_that_the_function_declares(written):
    recorder, kernel = (
        NotingLauncher("sm90", executes=False),
        written(SCALE.replace("void scale", "__cluster_dims__(2) void scale")),
    )
    kernel(4, 32, GOOD)
    assert recorder.seen[0].cluster == (2, 1, 1)
    with pytest.raises(KernelFault, match="omit `cluster`"):
        kernel(4, 32, GOOD, cluster=4)


def test_without_the_bindings_there_is_no_bare_read(monkeypatch):
    monkeypatch.setattr(CudaKernel, "launcher", driver.Gpu())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(driver, "_driver", driver._driver.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    assert bare_reads(Device("sm90", "fake", "sm90", 2**20, "cpu"), 2**20) == {}


@pytest.mark.cuda_build
@pytest.mark.card
def test_the_driver_gets_each_arguments_bytes(written, card, monkeypatch):
    sent = []
    monkeypatch.setattr(card, "launch", lambda launch, enqueue: sent.append(launch))
    written()((1, 4), 32, (None, -3, 0.5, np.int64(2**40), True), shared_mem=16, cluster=(1, 2), overlap=True)
    assert b"".join(sent[0].arguments) == struct.pack("=Qifq?", 0, -3, 0.5, 2**40, True)
    assert (sent[0].grid, sent[0].cluster, sent[0].shared_bytes) == ([1, 4, 1], [1, 2, 1], 16)
    with pytest.raises(KernelFault, match="argument 1 of scale is on cpu"):
        written()(1, 32, GOOD)
    with pytest.raises(KernelFault, match=f"this GPU has room for {99 * 1024 - 400}"):
        written()(1, 32, GOOD, shared_mem=99 * 1024 - 399)


def test_a_kernel_that_overlaps_must_say_so(written):
    recorder, launch = NotingLauncher("sm90", executes=False), written()

    def early(layer):
        return lambda x: launch(1, 32, GOOD, overlap=True)

    silent = Kernel("early", ("dense",), ("sm90",), function=early)
    with pytest.raises(KernelFault, match="add overlaps=True"):
        silent.prepare(None, "sm90")(None)
    replace(silent, overlaps=True).prepare(None, "sm90")(None)
    assert [seen.overlaps for seen in recorder.seen] == [True]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or bool(torch.version.hip), reason="no NVIDIA GPU")
def test_a_launch_runs_on_the_gpu(written):
    x = torch.arange(32.0, device="cuda")
    with ThreadPoolExecutor() as threads:  # a new thread has no context
        threads.submit(written(), 1, 32, (x, 6, 0.5, np.int64(0), True)).result()
    assert x.tolist() == [3.0] * 32


def test_an_outsiders_cuda_kernel_is_compiled_and_run_without_a_gpu(outcomes_of):
    selection = "-m", "sm70", "--shape=256x128", "--batch=1", "--format=dense", "--benchmark-save=x"
    keyword = "planted and (compiles or M5- or (tiles and (sound or half_sums)))"
    outcomes, run, folder = outcomes_of(
        f"--kernel-file={ROOT / 'tests' / 'support' / 'planted_cuda.py'}", *selection, "-k", keyword
    )
    for case, outcome, message in [
        ("compiles.*sound", "passed", ""),
        ("interpreted.*sound", "passed", ""),
        ("tiles.*half_sums", "failure", "wrong result across its tiles"),
        ("M5-.*unmasked", "failure", "gemv.cu:12"),
        ("compiles.*typo", "failure", 'gemv.cu(14): error: identifier "missing" is undefined'),
        ("M5-.*unknown_instruction", "skipped", "pmevent"),
        ("shared_memory", "failure", "needs 102400 bytes of shared memory, and sm70 has 98304"),
    ]:
        found = [outcome for name, outcome in outcomes.items() if re.search(case, name)]
        assert found, case
        assert all(kind == outcome and message in said for kind, said in found), found
    assert "not wholly checked: planted_unknown_instruction." in run.error_line()
    (figures,) = folder.glob("compiler/sm70-nvrtc-*.json")
    assert next(iter(read_figures(figures).values()))[0].registers > 0
