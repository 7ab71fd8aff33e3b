"""Where `quantbench choose` takes a step's time from: saved runs, or this machine."""

import json
import math

import pytest

from quantbench.checkpoints.model import open_model
from quantbench.errors import InputError
from quantbench.models.choose import times
from quantbench.models.choose.recipes import problems_of
from quantbench.models.language import placement
from quantbench.runner import devices
from quantbench.runner.devices import Device
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.timing.timers import Timing
from support.choice_samples import (
    CALLS,
    KERNELS,
    fake_run,
    rows_of,
)
from support.samples import FAKE_SMALL_CACHE_CPU, ROOT, TINY_LLAMA, write_json
from support.serving_support import invoke, parsed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")


def test_a_config_gives_speed_and_the_plans_capacity_and_no_accuracy(tiny_config, tmp_path):
    run = fake_run(tmp_path / "run.json", tiny_config, KERNELS, world=2)
    choice = parsed("choose", tiny_config, "--runs", run, "--vram=1", "--context-len=512", "--kv=fp8")
    plan = parsed("plan", f"--config={tiny_config}", "--tp=2", "--vram=1", "--context-len=512", "--kv=fp8")
    rows = rows_of(choice)
    for planned in plan["rows"]:
        capacity = rows[planned["weights"]]["capacity"]
        assert (capacity["weights_bytes"], capacity["requests"]) == (planned["weights_bytes"], planned["concurrency"])
    assert {(row["cost"], row["within_budget"]) for row in rows.values()} == {(None, None)}
    assert (rows["int8"]["step_seconds"], rows["fp8"]["step_seconds"]) == (pytest.approx(6e-6 * CALLS), None)
    assert choice["recommendation"]["row"] is None
    assert "without lm_head" in " ".join(choice["notes"])


@pytest.mark.parametrize("how", ["wrong", "failed", "lost"])
def test_saved_runs_give_no_time_of_a_failed_kernel_or_of_a_hot_cache(tiny_config, tmp_path, how):
    failures = {"test_linear[sm90-tiny-tp1-mlp_down-M64-int4-racy]": how}
    fake_run(tmp_path / "runs" / "a.json", tiny_config, [*KERNELS, ("int4", "racy", None, 1)], failures=failures)
    fake_run(tmp_path / "runs" / "b.json", tiny_config, [("int4", "cached", None, 1)], timing=Timing(hot=True))
    choice = parsed("choose", tiny_config, "--runs", tmp_path / "runs")
    assert rows_of(choice)["int4"]["kernels"] == ["w4"]
    assert "racy is left out" in " ".join(choice["notes"])

    assert "with --batch 1" in refusal("choose", tiny_config, "--runs", tmp_path / "runs", "--batch=8")
    assert "no times for this model" in refusal("choose", "llama-3.1-8b", "--runs", tmp_path / "runs")
    fake_run(
        tmp_path / "runs" / "c.json", tiny_config, KERNELS, device=Device("sm80", "other", "sm80", 2**20, "cuda:0")
    )
    assert "one device" in refusal("choose", tiny_config, "--runs", tmp_path / "runs")


@pytest.mark.parametrize(("batch", "milliseconds"), [(1, 4.10), (16, 8.16)])
def test_a_step_on_the_h100_is_the_sum_of_the_fastest_plain_kernels(batch, milliseconds):
    folder, fastest = ROOT / "baselines" / "sm90-nvidia-h100-80gb-hbm3", {}
    files = [folder / "0001_torch.json", folder / "0002_cuda.json"]
    for case in (case for file in files for case in json.loads(file.read_text())["benchmarks"]):
        info = case["extra_info"]
        if (info["variant"], info["M"]) == ("int4", batch) and not info["kernel"].endswith("_overlapped"):
            seconds = case["stats"]["median"] * info["calls_per_step"]
            fastest[info["site"]] = min(seconds, fastest.get(info["site"], math.inf))
    runs = [f"--runs={file}" for file in files]
    choice = parsed("choose", "qwen3.5-27b", "--vram=80", *runs, f"--batch={batch}", "--format=int4")
    assert rows_of(choice)["int4"]["step_seconds"] == pytest.approx(sum(fastest.values()))
    assert round(sum(fastest.values()) * 1e3, 2) == milliseconds
    assert "Overlapped times are a best case, and are left out" in " ".join(choice["notes"])


def test_runs_of_another_model_are_named_and_must_give_some_row_a_step(tiny_config, tmp_path):
    run = fake_run(tmp_path / "run.json", tiny_config, KERNELS)
    deeper = write_json(tmp_path / "deeper.json", TINY_LLAMA | {"num_hidden_layers": 7})
    assert "saved runs of tiny:" in " ".join(parsed("choose", deeper, "--runs", run)["notes"])
    wider = write_json(tmp_path / "wider.json", TINY_LLAMA | {"intermediate_size": 2 * TINY_LLAMA["intermediate_size"]})
    refused = refusal("choose", wider, "--runs", run)
    assert "this model's mlp_gate_up, mlp_down at" in refused
    assert "it has tiny at --tp 1" in refused


def test_a_wrong_kernel_is_never_the_fastest(tiny_config, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import torch, quantbench\n"
        "@quantbench.kernel(formats=['dense'], targets=['cpu'], dtype=torch.float32)\n"
        "def idle(layer):\n"
        "    return lambda x: x.new_zeros(len(x), layer.out_features)\n"
        "@quantbench.kernel(formats=['dense'], targets=['cpu'], dtype=torch.float32, overlaps=True)\n"
        "def early(layer):\n"
        "    return lambda x: x @ layer.dequantize().T\n"
    )
    monkeypatch.setattr(times, "SuiteClient", lambda *arguments: SuiteClient(*arguments, in_process=True))
    measured = times.MeasuredTimes(FAKE_SMALL_CACHE_CPU, Timing(hot=True, max_seconds=0.005), [tmp_path / "mine.py"])
    problem = problems_of(open_model(str(tiny_config)), "dense", 1)[0]
    measured.obtain([problem], 1)
    kernels = {record.result.kernel for record in measured.of(problem, 1)}
    assert "torch_dense_fp32" in kernels
    assert kernels.isdisjoint({"idle", "early"})
    assert measured.notes[0].endswith("left out: those of early.")
    assert measured.notes[1].startswith("idle is left out")


def test_a_v100_that_torch_has_no_code_for_gets_advice_and_is_never_used(folder, texts, monkeypatch):
    fake_v100 = Device("sm70", "V100", "sm70", 1, "cuda:0", obstacle="this build of torch has no sm70 code")
    monkeypatch.setattr(devices, "gpu_device", lambda: fake_v100)
    monkeypatch.setattr(placement, "gpu_device", lambda: fake_v100)
    assert "no sm70 code, or add --target sm70" in refusal("choose", folder, *texts)
    outcome = invoke("choose", folder, *texts, "--tokens=64", "--target=sm70", "--format=int8")
    assert outcome.exit_code == 0
    assert "runs on the CPU, since this build of torch has no sm70 code" in outcome.stderr
    with pytest.raises(InputError, match="no sm70 code, or use the device cpu"):
        placement.model_device("cuda")


def test_a_gpu_of_no_family_is_named_where_the_cpu_stands_in(tiny_config, monkeypatch):
    monkeypatch.setattr(devices, "gpu_device", lambda: Device(None, "fake T4", "sm75", 1, "cuda:0"))
    monkeypatch.setattr(times.MeasuredTimes, "obtain", lambda *_: None)
    choice = parsed("choose", tiny_config, "--format=int8")
    assert choice["target"] == "cpu"
    assert "for the CPU, since the fake T4 (sm75) is of no family" in " ".join(choice["notes"])


def test_runs_of_a_family_that_this_release_lacks_get_one_line(tiny_config, tmp_path):
    run = fake_run(tmp_path / "run.json", tiny_config, KERNELS)
    run.write_text(run.read_text().replace("sm90", "sm150"))
    assert "there is no target 'sm150'" in refusal("choose", tiny_config, "--runs", run)


def test_a_text_that_is_too_short_is_refused_before_any_kernel_is_timed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(times.MeasuredTimes, "obtain", lambda *_: pytest.fail("kernels were timed"))
    (tmp_path / "short.txt").write_text("Twelve bytes")
    assert "too short" in refusal("choose", folder, f"--text={tmp_path / 'short.txt'}")
