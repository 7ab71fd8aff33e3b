"""Our side of the vendors' GPU calls. The calls themselves need their GPUs, so fakes and meta tensors stand in."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torchao.prototype.mx_formats.utils import to_blocked

import quantbench.operands
from quantbench import InputError, Unsupported
from quantbench.checkpoints.model import bare_source, open_model
from quantbench.formats.linear import Linear
from quantbench.kernels import backends
from quantbench.kernels.registry import load_kernels
from quantbench.kernels.swizzle import swizzle_scales
from quantbench.kernels.torch import linear_gpu
from quantbench.kernels.vendors import flashinfer_linear, tensorrt
from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.gone import gone_cases, unasked_cases
from quantbench.results.saved_run import read_run
from quantbench.results.scope import RunScope
from quantbench.runner.cases.matrix import Selection, is_named, list_cases
from quantbench.runner.doctor import kernel_status
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from support.checking import built_in, check_and_time
from support.fake_vendors import (
    E4M3,
    FakeTritonSteps,
    FakeTuner,
    FakeVllm,
    fake_flashinfer,
    fp4_product,
    nvfp4_by_torchao,
    scaled_product,
)
from support.samples import ROOT, make_layer

SCALED = [f"torch_scaled_mm_{name}" for name in ("fp8", "fp8_fast", "fp8_tensor", "fp8_block", "mxfp4", "nvfp4")]
TORCH = [*SCALED, "torch_int_mm", "torch_tinygemm"]


@pytest.mark.parametrize(("rows", "blocks"), [(1, 2), (128, 4), (200, 37)])
def test_the_swizzle_is_torchaos_and_tensorrt_llms(rows, blocks):
    scales = torch.randint(1, 256, (rows, blocks), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    swizzled, r, c = swizzle_scales(scales), torch.arange(rows)[:, None], torch.arange(blocks)
    offsets = c % 4 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + r // 128 * 128 * (blocks + -blocks % 4)
    assert torch.equal(swizzled[offsets], scales)
    assert torch.equal(swizzled, to_blocked(scales).flatten())


def fake_scaled_mm(left, right, left_scales, right_scales, out_dtype, use_fast_accum=False):
    assert left.dtype == E4M3, "FP4 must take functional.scaled_mm"
    return scaled_product(left, right, left_scales, right_scales, out_dtype)


def fake_functional_scaled_mm(left, right, left_scales, recipe, right_scales, *_, output_dtype):
    if left.dtype == E4M3:
        assert len(left) % 4 == 0, "or cuBLAS refuses it"
        return scaled_product(left, right, left_scales, right_scales[: len(right) // 128], output_dtype)
    alpha = 1
    if isinstance(recipe, list):
        left_scales, right_scales, alpha = left_scales[0], right_scales[0], left_scales[1] * right_scales[1]
    return fp4_product(left, right.T, left_scales, right_scales, alpha, output_dtype)


def fake_int_mm(left, right):
    assert len(left) > 16, "as on CUDA"
    return (left.double() @ right.double()).int()


def fake_tinygemm(x, packed, group, scales):
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten(1)  # even k in the high nibble, as torchao packs
    scale, offset = scales.float().permute(2, 1, 0).repeat_interleave(group, dim=2)
    return (x.float() @ ((codes.float() - 8) * scale + offset).T).to(x.dtype)


@pytest.fixture(autouse=True)
def fake_triton_steps(monkeypatch):
    monkeypatch.setattr(linear_gpu, "token_steps", FakeTritonSteps)
    monkeypatch.setattr(linear_gpu, "triton_module", lambda name: FakeTritonSteps())
    monkeypatch.setattr(flashinfer_linear, "token_steps", FakeTritonSteps)


@pytest.fixture
def fake_packages(monkeypatch):
    FakeVllm().install(monkeypatch)
    monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))


def layer_for(kernel):
    return make_layer(kernel.formats[0], *((384, 128, 128) if "block" in kernel.name else (576, 144, 32)))


@pytest.mark.parametrize("name", TORCH)
def test_operands_give_the_reference_through_a_fake_of_the_call(monkeypatch, name):
    fakes = {"_scaled_mm": fake_scaled_mm, "_int_mm": fake_int_mm, "_weight_int4pack_mm": fake_tinygemm}
    for call, fake in (fakes | {"_convert_weight_to_int4pack": lambda codes, tiles: codes}).items():
        monkeypatch.setattr(torch, call, fake)
    monkeypatch.setattr(functional, "scaled_mm", fake_functional_scaled_mm)
    assert check_and_time(built_in(name), layer_for(built_in(name)), 1)[0] < 0.004


# torch 2.13's rule for meta tensors counts MXFP4's packed bytes as channels, and so refuses the right scales.
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("name", ["torch_cublas", *(name for name in TORCH if "mxfp4" not in name)])
def test_torchs_own_shape_rules_accept_our_operands(name, rows):
    kernel = built_in(name)
    layer = make_layer(kernel.formats[0], 384, 256)
    with FakeTensorMode() as mode:  # meta tensors that know their device
        shapes_only = Linear(tuple(part.map_tensors(mode.from_tensor) for part in layer.parts))
        y = kernel.prepare(shapes_only, "sm100")(
            torch.empty(rows, 384, dtype=torch.float32 if "cublas" in name else torch.bfloat16)
        )
    assert y.shape == (rows, 256)


@pytest.mark.usefixtures("fake_packages")
@pytest.mark.parametrize(
    "name", [*TORCH, "vllm_machete_int4", "vllm_cutlass_fp8", "vllm_cutlass_nvfp4", "flashinfer_nvfp4", "gemlite_int4"]
)
def test_an_n_that_the_call_cannot_take_is_a_skip(name):
    kernel = built_in(name)
    with pytest.raises(Unsupported, match=r"N to be a multiple|whole"):
        kernel.prepare(make_layer(kernel.formats[0], 256, 12), "sm100")


@pytest.mark.usefixtures("fake_packages")
@pytest.mark.parametrize(
    ("name", "request_"),
    [
        *((name, f"int4:{v}") for name in ("vllm_marlin_int4", "vllm_machete_int4") for v in ("g64", "sym", "channel")),
        *(("vllm_marlin_fp8", f"fp8:{variant}") for variant in ("tensor", "block")),
        *((name, "mxfp4") for name in ("vllm_marlin_fp4", "flashinfer_mxfp4")),
        *((name, "nvfp4") for name in ("vllm_marlin_fp4", "vllm_cutlass_nvfp4", "flashinfer_nvfp4")),
        ("vllm_cutlass_fp8", "fp8"),
        ("vllm_cutlass_fp8_block", "fp8:block"),
        ("vllm_cutlass_int8", "int8"),
    ],
)
def test_an_adapter_gives_the_reference_through_a_fake_of_its_package(name, request_):
    assert check_and_time(built_in(name), make_layer(request_, 256, 128, 128), 1)[0] < 0.007


@pytest.mark.usefixtures("fake_packages")
def test_what_a_package_lacks_is_a_skip(monkeypatch):
    (b12x,) = (kernel for kernel in load_kernels() if kernel.key == "backend:b12x-flashinfer_nvfp4")
    with pytest.raises(Unsupported, match="no b12x back end for sm100"):
        b12x.prepare(make_layer("nvfp4", 128, 32), "sm100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(Unsupported, match="no CUTLASS fp8 product for sm80"):
        built_in("vllm_cutlass_fp8").prepare(make_layer("fp8", 128, 32), "sm80")
    monkeypatch.setattr(FakeVllm, "apply_gptq_marlin_linear", lambda self, input, g_idx: None)
    with pytest.raises(Unsupported, match="other arguments for Marlin"):
        built_in("vllm_marlin_int4").prepare(make_layer("int4", 128, 64), "sm80")


def with_scalars(changes):
    parts = [
        replace(part, weight=replace(part.weight, **{name: torch.tensor(value) for name, value in change.items()}))
        for part, change in zip(make_layer("nvfp4", 256, 160, 32).parts, changes, strict=True)
    ]
    return Linear(tuple(parts))


EXPORTED = [{"input_scale": 0.01, "global_scale": 1e-4}] * 2


@pytest.mark.usefixtures("fake_packages")
def test_an_exports_shared_scales_cost_no_launch():
    layer, y = with_scalars(EXPORTED), torch.ones(1, 192)
    scale, mend = quantbench.operands.shared_scale(layer, "global_scale")
    assert (mend(y) is y, y._version) == (True, 0)
    factors = quantbench.operands.nvfp4_factors(layer, scale)
    assert factors(y) is factors(2 * y)
    assert check_and_time(built_in("vllm_cutlass_nvfp4"), layer, 3)[0] < 0.004


@pytest.mark.parametrize(
    "changes",
    [[{}, {}], [{"input_scale": 0.01}, {"input_scale": 0.02}], EXPORTED],
    ids=["dynamic", "static for each part", "an export's shared scales"],
)
def test_tensorrt_llm_is_tuned_and_gets_its_scales_the_right_way_up(monkeypatch, changes):
    def fp4_quantize(x, global_scale, block, use_e8m0):
        assert (block, use_e8m0, global_scale.dtype, global_scale.shape) == (16, False, torch.float32, (1,))
        return nvfp4_by_torchao(x, 1 / global_scale)

    def nvfp4_gemm(x, weight, x_scales, weight_scales, alpha, dtype):
        tuner.note(len(x))
        assert (weight.dtype, weight_scales.dtype) == (torch.uint8, torch.uint8)
        return fp4_product(x, weight, x_scales.view(E4M3), weight_scales.view(E4M3), alpha, dtype)

    tuner, operators = FakeTuner(), SimpleNamespace(fp4_quantize=fp4_quantize, nvfp4_gemm=nvfp4_gemm)
    monkeypatch.setattr(tensorrt, "_operators_and_tuner", lambda: (operators, tuner.autotune))
    assert check_and_time(built_in("trtllm_nvfp4"), with_scalars(changes), 3)[0] < 0.004


def cases_for(keyword):
    kernels = load_kernels()
    named = frozenset(kernel.name for kernel in kernels if is_named(kernel, keyword))
    return list_cases(Selection([open_model(bare_source("256x256"))], kernels, ["sm120"], [1], named_kernels=named))


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        *((keyword, set()) for keyword in ("", "int4", "nvfp4 or fp8", "lite", "cuda_int4", "_int8")),
        ("GemLite", {"gemlite_int4", "gemlite_mxfp4", "gemlite_fp8", "gemlite_int8"}),
        ("int8 or gemlite_int4", {"gemlite_int4"}),
        ("test_linear[sm120-256x256-M1-nvfp4-backend:b12x-flashinfer_nvfp4]", {"flashinfer_nvfp4"}),
        ("cuda_int4_overlapped", {"cuda_int4_overlapped"}),
    ],
)
def test_a_peer_that_takes_minutes_has_cases_only_if_it_is_named(monkeypatch, keyword, expected):
    monkeypatch.setattr(backends, "find_spec", lambda module: True)
    names = {case.kernel.name for case in cases_for(keyword)}
    assert {name for name in names if any(word in name for word in ("gemlite", "flashinfer", "overlapped"))} == expected
    assert not is_named(built_in("flashinfer_attention"), "attention")


def test_doctor_tries_such_a_peer_only_if_it_is_named(monkeypatch):
    tried, machine = [], SimpleNamespace(device_for=lambda target: target == "sm120" or None)
    monkeypatch.setattr("quantbench.runner.doctor._check", lambda kernel, *_: tried.append(kernel.name))
    assert (kernel_status(machine, built_in("gemlite_int4"), None)["status"], tried) == ("not tried", [])
    assert kernel_status(machine, built_in("gemlite_int4"), None, "gemlite")["status"] == "runs"
    assert tried == ["gemlite_int4"]


def test_stored_cases_that_were_not_asked_for_are_listed_and_are_not_called_gone():
    baseline = Baseline(map(read_run, sorted(ROOT.glob("baselines/sm90-*/*.json"))))
    kernels = {kernel.key: list(kernel.formats) for kernel in load_kernels() if "sm90" in kernel.targets}
    scope = RunScope({"sm90": kernels}, {}, [], [], opt_in_backends=["cuda_overlapped"])
    overlapped = [name for name in baseline.entries if name.endswith("_overlapped]")]
    assert overlapped
    assert (unasked_cases(baseline, scope), gone_cases(baseline, scope)) == (overlapped, [])
    assert unasked_cases(baseline, replace(scope, kernels={"cpu": {}})) == []


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_packages_kernels_have_cases_only_where_it_is_installed(monkeypatch, is_installed):
    monkeypatch.setattr(backends, "find_spec", lambda module: is_installed or None)
    cases = cases_for("gemlite or flashinfer")
    optional = {"vllm", "flashinfer", "gemlite", "tensorrt_llm"}
    assert {case.kernel.backend.name for case in cases} & optional == (optional if is_installed else set())
    machine = SimpleNamespace(device_for=lambda target: None, gpu=None)
    reason = kernel_status(machine, built_in("flashinfer_nvfp4"), client=None)["reason"]
    assert reason.startswith("needs sm100" if is_installed else "flashinfer-python is not installed")


def test_a_package_that_does_not_import_is_a_skip_with_its_reason(monkeypatch, tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcuda.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unsupported, match=r"vllm cannot be imported \(libcuda"):
        built_in("vllm_marlin_int4").backend.load()


@pytest.mark.parametrize(("module", "kernel"), [("triton", "triton_int4"), ("onnxruntime", "ort_nbits4")])
def test_a_broken_install_of_our_own_dependency_is_no_skip(monkeypatch, tmp_path, module, kernel):
    backend = built_in(kernel).backend
    (tmp_path / f"{module}.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ImportError, match="undefined symbol"):
        backend.load()


@pytest.mark.parametrize("name", ["vllm_marlin_int4", "triton_int4"])
def test_a_files_kernel_replaces_a_built_in_of_its_name_and_no_other_files(tmp_path, name):
    source = f"import quantbench\n@quantbench.kernel(formats=['int4'], targets=['cpu'])\ndef {name}(layer): ..."
    (path := tmp_path / "mine.py").write_text(source)
    assert KernelLibrary(KernelFiles.of([path])).named(name).file == str(path)
    with pytest.raises(InputError, match=f"already a kernel called {name}"):
        load_kernels([path, path])


def test_a_built_in_kernel_is_found_without_running_any_file(tmp_path):
    (path := tmp_path / "mine.py").write_text("raise SystemExit")
    assert KernelLibrary(KernelFiles.of([path])).named("vllm_marlin_int4", is_built_in=True).file is None


def test_every_public_helper_is_documented():
    page = (ROOT / "docs/write-a-kernel/kernels.md").read_text()
    assert [name for name in quantbench.operands.__all__ if f"`{name}(" not in page] == []
