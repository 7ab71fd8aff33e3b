"""The checks that need no GPU, on a file of planted faults and on the variants of our own kernels."""

import json
import re

import pytest
from typer.testing import CliRunner

from quantbench import InputError
from quantbench.checkpoints.model import bare_source, open_model
from quantbench.cli import app
from quantbench.kernels.registry import load_kernels
from quantbench.kernels.targets import GPU_TARGETS
from quantbench.operations import OPERATIONS
from quantbench.operations.operation import Problem
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.simulated.stored_figures import FIGURES_FILE, figures_path, read_figures, update_figures
from quantbench.runner.worker.library import KernelFiles
from quantbench.simulator.compiler_figures import Figures, faults
from support.checking import built_in
from support.samples import ROOT

PLANTED = f"--kernel-file={ROOT / 'tests' / 'support' / 'planted_triton.py'}"
SELECTION = "-m", "sm120", "--shape=attn_out", "--batch=8", "--format=int4", PLANTED


@pytest.fixture(scope="module")
def check(command):
    def run(storage, *arguments, **variables):
        return command(
            "-m",
            "pytest",
            *SELECTION,
            f"--benchmark-storage={storage}",
            f"--failures={storage}",
            *arguments,
            **variables,
        )

    return run


@pytest.fixture(scope="module")
def planted(outcomes_of):
    """(test, kernel) -> (outcome, message), and the run"""
    outcomes, *run = outcomes_of(*SELECTION, "-k", "planted and (test_compiles or M5-)", "--benchmark-save=x")
    return {
        (name.partition("[")[0], name.rpartition("planted_")[2][:-1]): each for name, each in outcomes.items()
    }, *run


COMPILES, IS_RIGHT = "test_compiles", "test_is_right_when_interpreted"


@pytest.mark.parametrize(
    ("test", "kernel", "outcome", "message"),
    [
        *((test, kernel, "passed", "") for test in (COMPILES, IS_RIGHT) for kernel in ("sound", "autotuned", "atomic")),
        (COMPILES, "compile_error", "failure", "power of 2"),
        (COMPILES, "spills", "passed", ""),
        (COMPILES, "one_config_too_large", "passed", ""),
        (COMPILES, "every_config_too_large", "failure", "no autotune config of matmul fits sm120"),
        (COMPILES, "unanswered_question", "skipped", "(it asks for L2_cache_size) needs torch's CUDA 13 build"),
        (COMPILES, "shared_memory", "failure", "bytes of shared memory, and sm120 has 101376"),
        (
            COMPILES,
            "no_tensor_cores",
            "failure",
            "declares the instruction 'mma.sync', and compiles to no tensor cores",
        ),
        (COMPILES, "crash", "failure", "died with status 3"),
        (COMPILES, "without_triton", "skipped", "launches no GPU code"),
        (COMPILES, "cuda_extension", "skipped", "needs torch's CUDA 13 build"),
        (COMPILES, "typo", "failure", "no attribute 'dequantise'"),
        (COMPILES, "libdevice", "passed", ""),
        (IS_RIGHT, "libdevice", "passed", ""),
        (IS_RIGHT, "faulty_assembly", "failure", "wrong result before timing"),
        (IS_RIGHT, "unknown_assembly", "skipped", "the PTX executor does not know `pmevent 1`, at "),
        (IS_RIGHT, "atomic_overrun", "failure", "past the end of y"),
        (IS_RIGHT, "wrong", "failure", "wrong result before timing"),
        (IS_RIGHT, "overrun", "failure", "planted_triton.py:25: matmul copies"),
        (IS_RIGHT, "overrun", "failure", "past the end of w (bfloat16 [105, 192])"),
    ],
)
def test_an_outsiders_kernel_gets_both_checks(planted, test, kernel, outcome, message):
    found, said = planted[0][test, kernel]
    assert found == outcome, said
    assert message in said


def test_sound_figures_are_stored_and_a_change_is_shown(planted, check):
    _, first, folder = planted
    assert "sm120: 11 kernels compiled, 7 simulated, 0 timed" in first.output
    assert re.search(r"planted_wrong +int4 +- +0 of 1 +- +- +FAILED", first.output)
    assert re.match("ERROR: not wholly checked: planted_without_triton, .*planted_unknown_assembly", first.error_line())
    (path,) = folder.glob("compiler/sm120-triton-*.json")
    stored = {case.rpartition("planted_")[2]: launches for case, launches in read_figures(path).items()}
    assert sorted(stored) == [
        "atomic",
        "atomic_overrun",
        "autotuned",
        "faulty_assembly",
        "libdevice",
        "one_config_too_large",
        "overrun",
        "sound",
        "spills",
        "unknown_assembly",
        "wrong",
    ]
    assert len(stored["autotuned"]) == 2

    keyword, saved = "test_compiles and (planted_sound or planted_wrong or planted_spills)", folder / "pr.json"
    options = "-k", keyword, "--benchmark-autosave", f"--benchmark-json={saved}", "--allow-unchecked"
    second = check(folder, *options, TILE_K="32", REGISTERS="32")
    assert "1 failed, 2 passed" in second.output
    assert f"and {stored['spills'][0].spill_bytes} are stored" in second.output
    assert "no time was saved" in second.error_line()
    assert "1 unchanged, 2 changed, 0 new" in second.output
    comment = CliRunner().invoke(app, ["report", "--markdown", str(saved)]).stdout
    assert f"| planted_spills | matmul | 48 to 32 | {stored['spills'][0].spill_bytes} to " in comment
    assert f"planted_sound, 1 case at M=8: {stored['sound'][0]}" in " ".join(second.output.split())


@pytest.mark.slow
def test_shapes_from_the_launch_show_what_the_fixed_ones_cannot(check, tmp_path):
    outcome = check(tmp_path, "-k", "(tiled_ and M8-tiles) or (tiled_static and M5-)", "-rfp", "--tb=line")
    assert "2 failed, 4 passed" in outcome.output
    assert re.search(r"PASSED .*tiled_declared_accumulator.*\nPASSED .*tiled_whole_tiles_only", outcome.output)
    assert "on M131-K384-N137, wrong result across its tiles" in outcome.output
    assert "on M8-K8192-N64, wrong result across its tiles" in outcome.output
    assert "tiled_declared_accumulator (accumulate float16)" in outcome.output


@pytest.mark.slow
def test_gemlite_compiles_and_is_right_at_every_m(command, tmp_path):
    selection = (
        "-m",
        "sm120",
        "-k",
        "gemlite_int4 or (gemlite and M1-K256)",
        "--shape=1024x512",
        f"--kernel-file={ROOT / 'tests' / 'gemlite_kernels.py'}",
    )
    outcome = command("-m", "pytest", "bench/test_triton.py", *selection, f"--benchmark-storage={tmp_path}")
    assert (outcome.code, "12 passed, 3 skipped" in outcome.output) == (0, True), outcome.output


@pytest.mark.slow
def test_comparing_without_the_gpu_shows_the_checks_and_is_red(check, tmp_path):
    outcome = check(tmp_path, "-k", "triton_int4 and not M17- and not M33- and not tiles", "--benchmark-compare")
    assert "sm120: 1 kernel compiled, 1 simulated, 0 timed" in outcome.output
    assert "4 passed" in outcome.output
    assert outcome.output.splitlines()[-1] == outcome.error_line()
    assert "no sm120 GPU" in outcome.error_line()
    assert "Run `pytest -m cpu --benchmark-compare` here" in outcome.error_line()


@pytest.mark.parametrize("version", range(1, FIGURES_FILE.version + 1))
def test_every_released_format_of_figures_opens_whole(version):
    path = ROOT / "fixtures" / "runs" / f"figures{version}.json"
    assert list(read_figures(path)) == list(json.loads(path.read_text())["cases"])
    assert [launch.function for launch in next(iter(read_figures(path).values()))] == ["product", "add_splits"]


def test_a_partial_save_keeps_other_figures_and_a_damaged_file_is_refused(tmp_path):
    path, launches = tmp_path / "figures.json", [Figures("product", 64, 0, 1024, "")]
    update_figures(path, {"one": launches})
    update_figures(path, {"two": launches})
    assert read_figures(path) == {"one": launches, "two": launches}
    path.write_text('{"quantbench_format": 1, "cases": {"one": [[1]]}}')
    with pytest.raises(InputError, match="is damaged"):
        read_figures(path)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_every_triton_kernel_has_stored_figures(target):
    stored = read_figures(figures_path(ROOT / "baselines", target, "3.7.1"))
    ours = {kernel.name for kernel in load_kernels() if kernel.backend.name == "triton" and target in kernel.targets}
    assert {case.rpartition("-")[2] for case in stored} == ours


@pytest.fixture(scope="module")
def interpret():
    def run(kernel, target, request, m, size):
        model = open_model(bare_source(size))
        problem = Problem(OPERATIONS["linear"], model, 1, model.sites[0], request)
        return simulator.check_small_case(Case(target, problem, built_in(kernel), m)).rel_error

    simulator = Simulator(KernelFiles(), 300)
    yield run
    simulator.close()


@pytest.mark.parametrize(
    ("kernel", "target", "request_"),
    [
        *(("triton_int4", t, f"int4:{v}") for t in ("sm70", "sm90") for v in ("g16", "g32:sym", "channel")),
        ("triton_int4", "sm120", "int4:channel:sym"),
        *((name, "sm90", f"fp8:{v}") for name in ("triton_fp8", "triton_fp8_block") for v in ("tensor", "block")),
        *(("triton_fp8_weight_only", target, "fp8:block") for target in ("sm70", "sm80")),
        ("triton_int8", "sm80", "int8:block"),
        ("triton_int8_weight_only", "sm70", "int8:tensor"),
        ("triton_paro_int4", "sm90", "paro_int4:g32:r32"),
        # These have torch's real product, on the CPU, between our launches.
        *(
            ("torch_decode_cublas", "sm90", each)
            for each in ("int4:g16", "int4:channel", "mxfp4", "nvfp4", "paro_int4")
        ),
        ("torch_scaled_mm_fp8_tensor", "sm90", "fp8:tensor"),
        ("torch_int_mm", "sm90", "int8"),
    ],
)
def test_our_kernels_take_the_other_variants(interpret, kernel, target, request_):
    assert interpret(kernel, target, request_, 9, "224x136+8") < 0.005


def test_our_kernels_take_more_tokens_than_one_tile(interpret):
    assert interpret("triton_int4", "sm120", "int4", 70, "1024x8") < 0.005


def test_weights_are_loaded_in_16_byte_vectors(command):
    script = """
import re, torch, triton
from support.samples import make_layer
from quantbench.kernels.triton import triton_int4
from quantbench.kernels.triton.product import product
from quantbench.simulator.triton_launches import TritonLauncher
from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.thin_front import absent_driver

gpu = SimulatedGpu("sm120")
gpu.is_executing = False
TritonLauncher(gpu)
for target, dtype in [("sm70", torch.float16), ("sm89", torch.bfloat16)]:
    triton.runtime.driver.set_active(absent_driver(target))
    triton_int4(make_layer("int4", 1024, 128), target)(torch.ones(1, 1024, dtype=dtype))
    (compiled,) = product.device_caches[target][0].values()
    print(re.findall(r"sizePerThread = \\[1, (\\d+)\\]", compiled.asm["ttgir"]).count("16") > 0, end=" ")
    print(bool(re.search(r"ld.global.v4.b32|cp.async.cg.shared.global.*0x10", compiled.asm["ptx"])))
"""
    assert command("-c", script, cwd=ROOT / "tests").output.split() == ["True"] * 4


@pytest.mark.parametrize(
    ("instruction", "is_declared"),
    [
        ("mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32", True),  # Triton 3.7
        ("tcgen05.mma.cta_group::1.kind::i8", True),  # Triton 3.8
        ("tcgen05.mma.cta_group::1.kind::f16", False),
        ("", False),
    ],
)
def test_either_integer_instruction_of_sm100_is_taken(instruction, is_declared):
    found = faults([Figures("product", 32, 0, 0, instruction)], "sm100", built_in("triton_int8").mma["sm100"])
    assert (found == []) == is_declared
