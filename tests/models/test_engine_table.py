"""What `choose` and `plan --target` say that an engine starts. The expected answers are from the engines' source."""

import json

import pytest

from quantbench.formats.activations import quantizer_named
from quantbench.formats.schemes import parse_request
from quantbench.kernels.targets import TARGETS
from quantbench.models.capacity.engine_table import SERVING_ENGINES
from quantbench.models.capacity.plan import PLAN_FILE
from quantbench.report.plan_table import plan_sheets
from quantbench.report.rendering import as_text
from quantbench.runner.devices import Device
from support.choice_samples import fake_run, rows_of
from support.samples import GOLDEN, ROOT, TINY_LLAMA, write_json
from support.serving_support import parsed, printed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

EXPERTS = TINY_LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}


def start_of(config, weights, target, *options):
    plan = parsed("plan", f"--config={config}", f"--weights={weights}", f"--target={target}", *options)
    return plan["rows"][0]["start"]


def test_the_table_names_only_real_formats_activations_and_targets():
    for kernel in (kernel for engine in SERVING_ENGINES.values() for kernel in engine.kernels):
        assert all(map(parse_request, kernel.formats.split()))
        assert kernel.activations is None or quantizer_named(kernel.activations)
        assert set(kernel.targets) <= set(TARGETS)


@pytest.mark.parametrize(
    ("engine", "weights", "target", "kernel", "obstacle"),
    [
        ("vllm", "int8", "sm90", "CUTLASS", ""),
        ("vllm", "int8", "sm120", "", "no int8 for Blackwell"),
        ("sglang", "int8", "sm100", "", "no int8 for Blackwell"),
        ("vllm", "int4", "sm80", "Marlin", ""),
        ("vllm", "int4", "cpu", "", "AVX2"),
        ("vllm", "int4", "sm70", "", "no kernel is known"),
        ("vllm", "int4:g256", "sm80", "", "no kernel is known"),
        ("vllm", "paro_int4", "sm90", "", "no kernel is known"),
        ("vllm", "nvfp4", "sm120", "FlashInfer", ""),
        ("sglang", "mxfp4", "sm120", "Marlin", ""),
        ("sglang", "bf16", "sm70", "", "no code for sm70"),
        ("llamacpp", "q8_0", "sm70", "ggml", ""),
        ("vllm", "q8_0", "sm90", "", "does not load gguf"),
    ],
)
def test_a_plan_names_the_kernel_or_the_obstacle(engine, weights, target, kernel, obstacle):
    start = start_of("llama-3.1-8b", weights, target, f"--engine={engine}")
    assert start["kernel"] == kernel
    assert obstacle in start["obstacle"]
    assert bool(obstacle) == bool(start["obstacle"])


def test_experts_caches_families_and_stored_checkpoints_have_obstacles_of_their_own(tmp_path):
    even = write_json(tmp_path / "even.json", EXPERTS | {"moe_intermediate_size": 128})
    assert start_of(even, "int8", "sm90")["kernel"] == "CUTLASS"
    assert "experts" in start_of(even, "int8", "sm90", "--engine=sglang")["obstacle"]
    uneven = write_json(tmp_path / "uneven.json", EXPERTS | {"moe_intermediate_size": 192})
    assert "not int4:g128 and int4:g64" in start_of(uneven, "int4", "sm80")["obstacle"]
    assert start_of(uneven, "int4:g64", "sm80")["kernel"] == "Marlin"
    assert "blocks of 128 do not divide moe" in start_of(uneven, "fp8:block", "sm90")["obstacle"]
    assert start_of(even, "fp8:block", "sm90")["kernel"] == "DeepGEMM or CUTLASS"
    assert "nvfp4 KV cache" in start_of(even, "fp8", "sm90", "--engine=sglang", "--kv=nvfp4")["obstacle"]
    assert "no heads of 64" in start_of(even, "fp8", "sm90", "--kv=nvfp4")["obstacle"]
    assert start_of(even, "fp8", "sm100", "--kv=nvfp4")["kernel"] == "CUTLASS"
    gemma = write_json(tmp_path / "gemma.json", TINY_LLAMA | {"model_type": "gemma2"})
    assert "refuses gemma2 in float16" in start_of(gemma, "bf16", "sm70")["obstacle"]
    assert "which an fp16 KV cache needs" in start_of(gemma, "bf16", "sm90", "--kv=fp16")["obstacle"]
    settings = json.loads((GOLDEN / "ct_int8_w8a8" / "config.json").read_text())["quantization_config"]
    stored = write_json(tmp_path / "stored.json", TINY_LLAMA | {"quantization_config": settings})
    assert [bool(start_of(stored, "stored", target)["obstacle"]) for target in ("sm90", "sm120")] == [False, True]


def test_a_plan_for_a_v100_has_float16_and_leaves_out_what_does_not_start():
    arguments = "plan", "--config=llama-3.1-8b", "--vram=32", "--target=SM_70"
    assert [(row["weights"], row["kv"]) for row in parsed(*arguments)["rows"]] == [("fp16", "fp16")]
    text = printed(*arguments)
    assert "bf16" not in text
    assert "only if you build it" in text
    assert "there is no target" in refusal(*arguments, "--target=v100")


def test_the_sample_of_a_plan_with_a_target_opens():
    assert "does not start" in as_text(plan_sheets(PLAN_FILE.read(ROOT / "fixtures" / "runs" / "plan3.json")))


def test_choose_passes_over_the_best_row_if_it_does_not_start(folder, texts):
    arguments = "choose", folder, *texts, "--tokens=64", "--format=int8", "--budget=50%", "--no-mixed"
    advice = parsed(*arguments, "--target=sm120")["recommendation"]
    assert advice["row"] == "bf16"
    assert "vLLM 0.36.0 is known to start, which leaves out int8" in advice["reason"]
    assert parsed(*arguments, "--target=sm120", "--engine=none")["recommendation"]["row"] == "int8"

    volta = parsed(*arguments, "--target=sm70")
    assert (set(rows_of(volta)), volta["kv"], volta["recommendation"]["row"]) == ({"fp16", "int8"}, "fp16", "fp16")
    assert parsed(*arguments, "--target=sm70", "--engine=sglang")["recommendation"]["row"] is None


def test_a_row_that_leaves_x_in_float_does_not_stand_for_an_engine_that_rounds_it(tmp_path):
    config, card = write_json(tmp_path / "tiny.json", TINY_LLAMA), Device("sm120", "fake", "sm120", 2**20, "cuda:0")
    run = fake_run(tmp_path / "run.json", config, [("mxfp4", "w4", None, 3)], device=card)
    starts = [
        rows_of(parsed("choose", config, "--runs", run, f"--engine={name}"))["mxfp4"]["start"]
        for name in ("vllm", "sglang")
    ]
    assert [start["obstacle"] for start in starts] == ["it runs mxfp4 on sm120 only with x as mxfp4", ""]


def test_each_step_says_whose_kernel_it_is(folder, texts, tmp_path):
    on_h100 = "choose", "qwen3.5-27b", "--vram=80", "--format=int4,fp8"
    rows = rows_of(parsed(*on_h100, "--runs", ROOT / "baselines" / "sm90-nvidia-h100-80gb-hbm3"))
    owners = {"cuda": "quantbench", "triton": "quantbench", "torch": "PyTorch"}
    assert rows["int4"]["kernels"]
    for row in rows.values():
        assert set(row["kernel_makers"]) == {owners[kernel.partition("_")[0]] for kernel in row["kernels"]}
    run = fake_run(tmp_path / "run.json", folder, [("dense", "plain", None, 9), ("int8", "mine", "int8/token", 3)])
    text = printed("choose", folder, *texts, "--tokens=64", "--runs", run, "--format=int8", "--budget=50%")
    assert "kernel by" in text
    assert "A decode step takes 36.0 us with kernels by you" in text
    assert "vLLM 0.36.0 runs it with CUTLASS" in text
