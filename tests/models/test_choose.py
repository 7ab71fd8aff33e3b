"""`quantbench choose` on tiny models. Every time in a saved run here is made up."""

import copy
import json
import math
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantbench.checkpoints.gguf.weights import decoded_weights
from quantbench.checkpoints.model import open_model
from quantbench.errors import InputError
from quantbench.models.choose import pipeline, times
from quantbench.models.choose.kv_cache import KvRounding
from quantbench.models.choose.recipes import problems_of
from quantbench.models.choose.recommendation import recommend
from quantbench.models.choose.result import AccuracyCost, Capacity, Interval, Row
from quantbench.models.language import placement
from quantbench.models.language.experts import with_separate_experts
from quantbench.models.language.metrics import Mean
from quantbench.runner import devices
from quantbench.runner.devices import Device
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.timing.timers import Timing
from support.choice_samples import (
    FAKE_CARD,
    decoder_linears,
    fake_run,
    plain_loop,
    rows_of,
    to_int4,
    to_int8,
    x_to_int8,
)
from support.gguf_samples import write_model
from support.language_samples import PROSE, byte_tokenizer, save_tiny, tiny_model
from support.samples import FAKE_SMALL_CACHE_CPU, GOLDEN, ROOT, TINY_LLAMA, write_json
from support.serving_support import invoke, parsed, printed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

SAMPLES = ROOT / "fixtures" / "runs"
KERNELS = [("dense", "plain", None, 10), ("int8", "w8a8", "int8/token", 6), ("int4", "w4", None, 3)]
CALLS = 3 * 4  # layers x shape classes
INPUT_SCALE = 0.5
UNASKED = {"kernel_makers": [], "start": None}  # what a row of an older format gains
LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 2}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}


@pytest.fixture
def config(tmp_path):
    return write_json(tmp_path / "tiny.json", TINY_LLAMA)


def perplexity_with(model, windows, weights=lambda weight: weight, x=lambda x: x):
    model = copy.deepcopy(model).float()
    for layer in decoder_linears(model):
        layer.weight.data = weights(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: x(inputs[0]))
    return plain_loop(model, windows)


def test_perplexities_are_those_of_a_plain_loop_with_x_as_the_timed_kernel_takes_it(
    trained, folder, texts, windows, tmp_path
):
    run = fake_run(tmp_path / "run.json", folder, KERNELS, head=20)
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8,int4", "--budget=50%")
    rows = rows_of(choice)
    expected = {
        "bf16": perplexity_with(trained, windows),
        "int8": perplexity_with(trained, windows, to_int8, x_to_int8),
        "int4": perplexity_with(trained, windows, lambda weight: to_int4(weight, weight.shape[1])),
    }
    assert {name: row["cost"]["perplexity"] for name, row in rows.items()} == pytest.approx(expected, rel=2e-5)
    assert expected["int8"] != pytest.approx(perplexity_with(trained, windows, to_int8), rel=6e-5)
    rise = rows["int4"]["cost"]["rise"]
    assert rise["low"] < rise["value"] == pytest.approx(expected["int4"] / expected["bf16"] - 1, rel=0.01)
    assert rows["int4"]["step_seconds"] == pytest.approx((3 * CALLS + 20) * 1e-6)
    assert [(row["name"], row["native"]) for row in choice["rows"]] == [
        ("int4", "no"),
        ("int8", "yes"),
        ("bf16", "yes"),
    ]
    assert choice["recommendation"]["row"] == "int4"
    assert FAKE_CARD.key in choice["recommendation"]["reason"]
    assert "rounded to nearest" in " ".join(choice["notes"])
    assert "no mixed row" in " ".join(choice["notes"])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_scale_for_the_whole_tensor_spans_one_decode_step(trained, folder, texts, windows, tmp_path, batch):
    def by_step(x):
        """The loop has one more position than is scored."""
        steps = x[:, :-1].reshape(-1, batch * x.shape[-1])
        return torch.cat([x_to_int8(steps).view_as(x[:, :-1]), x[:, -1:]], dim=1)

    run = fake_run(tmp_path / "run.json", folder, [("int8", "coarse", "int8/tensor", 1)], batch=batch)
    row = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=int8", f"--batch={batch}"))["int8"]
    model = copy.deepcopy(trained).float()
    for layer in decoder_linears(model):
        layer.weight.data = to_int8(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: by_step(inputs[0]))
    with torch.no_grad():
        losses = [model(half, labels=half).loss for half in windows.split(8)]
    assert row["cost"]["perplexity"] == pytest.approx(math.exp(sum(losses) / 2), rel=2e-5)


def test_the_mixed_row_is_within_the_budget_and_is_what_it_says(trained, folder, texts, windows, tmp_path):
    run = fake_run(tmp_path / "run.json", folder, [KERNELS[0], ("int8", "w8", None, 6), ("mxfp4", "w4a4", "mxfp4", 3)])
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8,mxfp4", "--budget=1%")
    fast, mixed, safe = (rows_of(choice)[name] for name in ("mxfp4", "mxfp4+int8", "int8"))
    assert (fast["within_budget"], mixed["within_budget"]) == (False, True)
    assert mixed["cost"]["kl"]["value"] < fast["cost"]["kl"]["value"]
    spared = {name.replace("k_proj", "q_proj").replace("v_proj", "q_proj") for name in mixed["spared_layers"]}
    calls = len({name.replace("up_proj", "gate_proj") for name in spared})
    assert 0 < calls < CALLS
    assert mixed["step_seconds"] == pytest.approx((6 * calls + 3 * (CALLS - calls)) * 1e-6)
    shapes = [trained.get_submodule(name).weight.shape for name in mixed["spared_layers"]]
    more = sum(n * k + 4 * n - n * k * 4.25 / 8 for n, k in shapes)
    assert mixed["capacity"]["weights_bytes"] == fast["capacity"]["weights_bytes"] + more
    assert mixed["capacity"]["weights_bytes"] < safe["capacity"]["weights_bytes"]
    assert mixed["native"] == "partly"
    assert choice["recommendation"]["row"] == "mxfp4+int8"


def test_a_slower_kernel_gets_a_row_when_only_its_x_is_within_the_budget(folder, texts, tmp_path):
    kernels = [KERNELS[0], ("int8", "rough", "mxfp4", 1), ("int8", "exact", None, 5)]
    run = fake_run(tmp_path / "run.json", folder, kernels)
    choice = parsed("choose", folder, *texts, "--runs", run, "--format=int8", "--budget=0.2%", "--no-mixed")
    assert [(row["kernels"], row["within_budget"]) for row in choice["rows"]] == [
        (["rough"], False),
        (["exact"], True),
        (["plain"], True),
    ]
    assert choice["recommendation"]["row"] == "int8 (float x)"


def test_it_says_when_nothing_is_within_the_budget_and_shows_no_speed_for_a_target(folder, texts):
    text = printed("choose", folder, *texts, "--target=SM120", "--format=mxfp4", "--budget=0.001%", "--no-mixed")
    assert "Nothing is within the budget of 0.001% but the float model, so serve bf16 on sm120" in text
    assert "step" not in text


def test_a_checkpoint_is_taken_whole_with_the_scales_that_it_moved_into_its_norms(
    trained, folder, texts, windows, tmp_path
):
    stored = shutil.copytree(folder, tmp_path / "smoothed")
    tensors, model = load_file(stored / "model.safetensors"), copy.deepcopy(trained).float()
    factors = 2.0 ** (torch.arange(64) % 5)
    for number, block in enumerate(model.model.layers):
        block.post_attention_layernorm.weight.data /= factors
        block.mlp.gate_proj.weight.data *= factors
        block.mlp.up_proj.weight.data *= factors
        tensors[f"model.layers.{number}.post_attention_layernorm.weight"] = block.post_attention_layernorm.weight.data
    for name, layer in model.named_modules():
        if "proj" in name:
            scale = layer.weight.data.abs().amax(1, keepdim=True) / 127
            tensors[f"{name}.weight"] = (layer.weight.data / scale).round().to(torch.int8)
            tensors[f"{name}.weight_scale"] = scale
    save_file(tensors, stored / "model.safetensors")
    settings = json.loads((GOLDEN / "ct_int8_w8a8" / "config.json").read_text())["quantization_config"]
    write_json(
        stored / "config.json", json.loads((stored / "config.json").read_text()) | {"quantization_config": settings}
    )

    run = fake_run(tmp_path / "run.json", folder, KERNELS)
    row = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=bf16", "--checkpoint", stored))["smoothed"]
    assert row["cost"]["perplexity"] == pytest.approx(perplexity_with(model, windows, to_int8, x_to_int8), rel=5e-5)
    assert row["capacity"]["weights_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert (row["kernels"], row["shares"]) == (["w8a8"], {"int8": 1.0})

    assert "already quantized" in refusal("choose", stored)
    del tensors["model.norm.weight"]
    save_file(tensors, stored / "model.safetensors")
    assert "lacks model.norm.weight" in invoke("choose", folder, *texts, "--target=cpu", "--checkpoint", stored).stderr


def int8_checkpoint(folder, path, inputs, **more_tensors):
    """`inputs` is compressed-tensors' input_activations. Every layer stores an input scale, declared or not."""
    tensors = load_file(shutil.copytree(folder, path) / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors |= {name: (tensors[name] / scale).round().to(torch.int8), f"{name}_scale": scale}
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor([INPUT_SCALE])
    save_file(tensors | more_tensors, path / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": inputs and int8 | inputs,
    }
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    write_json(path / "config.json", json.loads((path / "config.json").read_text()) | {"quantization_config": settings})
    return f"--checkpoint={path}"


@pytest.mark.parametrize("device", ["--target=cpu", "--target=sm90", "--runs"])
def test_a_checkpoint_has_the_activations_that_it_declares_on_any_device(
    trained, folder, texts, windows, tmp_path, device
):
    ways = {
        "w8a16": None,
        "static": {"strategy": "tensor"},
        "asym": {"strategy": "token", "dynamic": True, "symmetric": False},
    }
    given = [int8_checkpoint(folder, tmp_path / name, inputs) for name, inputs in ways.items()]
    if is_timed := device == "--runs":
        device += f"={fake_run(tmp_path / 'run.json', folder, [*KERNELS, ('int8', 'w8', None, 8)])}"
    choice = parsed("choose", folder, *texts, device, "--format=bf16", "--no-mixed", *given)
    rows, notes = rows_of(choice), " ".join(choice["notes"])
    static = perplexity_with(
        trained, windows, to_int8, lambda x: (x / INPUT_SCALE).round().clamp(-128, 127) * INPUT_SCALE
    )
    plain = perplexity_with(trained, windows, to_int8)
    assert static > 1.002 * plain
    assert rows["w8a16"]["cost"]["perplexity"] == pytest.approx(plain, rel=2e-5)
    assert rows["static"]["cost"]["perplexity"] == pytest.approx(static, rel=2e-4)
    assert [(rows[name]["activations"], rows[name]["native"]) for name in ("w8a16", "static")] == [
        ([], "no"),
        (["int8/static"], "yes"),
    ]
    assert (rows["asym"]["cost"], rows["asym"]["within_budget"]) == (None, None)
    assert "it declares x as int8/token:asym, which our reference cannot simulate" in notes
    if is_timed:  # w8a8 is the faster kernel, and takes x as none of them declares
        assert (rows["w8a16"]["kernels"], rows["static"]["step_seconds"]) == (["w8"], None)
        assert "with x as it declares" in notes


def perplexity_with_cache(model, windows, round_keys, round_values):
    """Through an attention function, and so by another way than the product's."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module, query, keys, values, *more, **options):
        return sdpa_attention_forward(module, query, round_keys(keys), round_values(values), *more, **options)

    AttentionInterface.register("rounding", attend)
    model = copy.deepcopy(model).float()
    model.config._attn_implementation = "rounding"
    return plain_loop(model, windows)


def to_fp8(scale):
    return lambda values: (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_every_row_has_the_fp8_cache_with_the_scales_of_its_checkpoint(trained, folder, texts, windows, tmp_path):
    scales = {"k": 0.003, "v": 3.0}  # the first clips
    stored = {f"model.layers.{n}.self_attn.{side}_scale": torch.tensor(scales[side]) for n in range(3) for side in "kv"}
    checkpoint = int8_checkpoint(folder, tmp_path / "scaled", None, **stored)
    choice = parsed("choose", folder, *texts, "--target=sm80", "--format=bf16", "--kv=fp8", "--no-mixed", checkpoint)
    rows, rounded = rows_of(choice), copy.deepcopy(trained).float()
    for layer in decoder_linears(rounded):
        layer.weight.data = to_int8(layer.weight.data)
    cached, plain = perplexity_with_cache(trained, windows, to_fp8(1), to_fp8(1)), perplexity_with(trained, windows)
    assert cached != pytest.approx(plain, rel=1e-4)
    assert rows["bf16"]["cost"]["perplexity"] == pytest.approx(cached, rel=2e-5)
    assert rows["bf16"]["cost"]["rise"]["value"] == pytest.approx(cached / plain - 1, abs=2e-5)
    expected = perplexity_with_cache(rounded, windows, *map(to_fp8, scales.values()))
    assert rows["scaled"]["cost"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert expected > 1.01 * cached
    assert "The fp8 KV cache alone costs" in choice["recommendation"]["reason"]


@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("width", "side", "rotated"), [(96, "k", 1), (128, "k", 128), (192, "k", 64), (128, "v", 64)])
def test_llamacpps_cache_is_rotated_and_then_rounded_as_its_own_library_does(kv, width, side, rotated):
    states = torch.randn(2, 3, 5, width, generator=torch.Generator().manual_seed(0))
    states[0, 0, 0], states[..., 7] = 0, 9 * states[..., 7]
    rotation = torch.ones(1, 1)
    while len(rotation) < rotated:
        rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), rotation)
    rotation, kind = rotation / rotated**0.5, gguf.GGMLQuantizationType[kv.upper()]
    turned = (states.reshape(-1, rotated) @ rotation).view_as(states)
    stored = torch.from_numpy(gguf.dequantize(gguf.quantize(turned.numpy(), kind), kind))
    expected = (stored.reshape(-1, rotated) @ rotation).view_as(states)
    torch.testing.assert_close(KvRounding(kv, "qwen3").apply(states, 0, side), expected)


def test_an_nvfp4_cache_has_an_fp8_scale_for_each_block_of_16():
    states = torch.zeros(1, 1, 1, 48)
    states[..., [0, 1, 16, 17]] = torch.tensor([6.2, 2.4, -0.75, 0.2])
    assert KvRounding("nvfp4", "llama").apply(states, 0, "k").flatten()[[0, 1, 16, 17, 32]].tolist() == [
        6,
        2,
        -0.75,
        0.1875,
        0,
    ]


def test_the_mixed_row_has_the_cache_too(folder, texts, tmp_path):
    run = fake_run(tmp_path / "run.json", folder, [KERNELS[0], ("int8", "w8", None, 6), ("mxfp4", "w4a4", "mxfp4", 3)])
    rows = rows_of(parsed("choose", folder, *texts, "--runs", run, "--format=int8,mxfp4", "--budget=1%", "--kv=q4_0"))
    assert rows["mxfp4+int8"]["cost"]["kl"]["value"] > rows["bf16"]["cost"]["kl"]["value"] > 0


@pytest.mark.parametrize(
    ("family", "fields", "options", "words"),
    [
        ("llama", {}, ["--kv=q4_0", "--engine=vllm"], "only as llamacpp stores it"),
        ("llama", {"head_dim": 48}, ["--kv=q8_0"], "do not divide this model's heads of 48"),
        ("deepseek_v3", LATENT, ["--kv=fp8"], "latent"),
    ],
)
def test_a_cache_whose_cost_cannot_be_measured_gives_no_recommendation(texts, tmp_path, family, fields, options, words):
    source = save_tiny(tmp_path / "model", tiny_model(family, torch.float32, **fields))
    choice = parsed("choose", source, *texts, "--tokens=64", "--target=sm80", "--format=int8", "--budget=50%", *options)
    assert (choice["recommendation"]["row"], choice["is_kv_in_costs"]) == (None, False)
    assert words in choice["recommendation"]["reason"]
    assert {row["within_budget"] for row in choice["rows"]} == {None}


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


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_quantized_too(family, texts, tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1, "moe_intermediate_size": 128}
    model = tiny_model(family, torch.float32, **sizes)
    ids = torch.arange(40)[None]
    with torch.no_grad():
        torch.testing.assert_close(with_separate_experts(model)(ids).logits, model(ids).logits)
    source = save_tiny(tmp_path / family, model)
    arguments = *texts, "--tokens=64", "--target=sm70", "--format=int4:g32", "--no-mixed", "--checkpoint", source
    rows = rows_of(parsed("choose", source, *arguments))
    window = torch.tensor(byte_tokenizer()(PROSE[:200].encode("ascii", "ignore").decode()).input_ids[:64])
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            rows_last = weight.data.mT if family == "gpt_oss" and weight.ndim == 3 else weight.data
            rows_last.copy_(to_int4(rows_last.contiguous(), 32))
    assert rows["int4:g32"]["cost"]["perplexity"] == pytest.approx(plain_loop(model, [window]), rel=2e-5)
    assert rows[family]["cost"]["kl"]["value"] < 1e-6  # the float checkpoint, read as one from elsewhere


def test_the_interval_holds_the_true_mean_although_tokens_of_a_window_go_together():
    generator = torch.Generator().manual_seed(0)
    texts = torch.randn(400, 16, 1, generator=generator) + torch.randn(400, 16, 32, generator=generator)
    estimates = [Mean.over_windows(text) for text in texts]
    assert 0.92 < sum(mean.low < 0 < mean.high for mean in estimates) / 400 < 0.98


def test_a_config_gives_speed_and_the_plans_capacity_and_no_accuracy(config, tmp_path):
    run = fake_run(tmp_path / "run.json", config, KERNELS, world=2)
    choice = parsed("choose", config, "--runs", run, "--vram=1", "--context-len=512", "--kv=fp8")
    plan = parsed("plan", f"--config={config}", "--tp=2", "--vram=1", "--context-len=512", "--kv=fp8")
    rows = rows_of(choice)
    for planned in plan["rows"]:
        capacity = rows[planned["weights"]]["capacity"]
        assert (capacity["weights_bytes"], capacity["requests"]) == (planned["weights_bytes"], planned["concurrency"])
    assert {(row["cost"], row["within_budget"]) for row in rows.values()} == {(None, None)}
    assert (rows["int8"]["step_seconds"], rows["fp8"]["step_seconds"]) == (pytest.approx(6e-6 * CALLS), None)
    assert choice["recommendation"]["row"] is None
    assert "without lm_head" in " ".join(choice["notes"])


@pytest.mark.parametrize("how", ["wrong", "failed", "lost"])
def test_saved_runs_give_no_time_of_a_failed_kernel_or_of_a_hot_cache(config, tmp_path, how):
    failures = {"test_linear[sm90-tiny-tp1-mlp_down-M64-int4-racy]": how}
    fake_run(tmp_path / "runs" / "a.json", config, [*KERNELS, ("int4", "racy", None, 1)], failures=failures)
    fake_run(tmp_path / "runs" / "b.json", config, [("int4", "cached", None, 1)], timing=Timing(hot=True))
    choice = parsed("choose", config, "--runs", tmp_path / "runs")
    assert rows_of(choice)["int4"]["kernels"] == ["w4"]
    assert "racy is left out" in " ".join(choice["notes"])

    assert "with --batch 1" in refusal("choose", config, "--runs", tmp_path / "runs", "--batch=8")
    assert "no times for this model" in refusal("choose", "llama-3.1-8b", "--runs", tmp_path / "runs")
    fake_run(tmp_path / "runs" / "c.json", config, KERNELS, device=Device("sm80", "other", "sm80", 2**20, "cuda:0"))
    assert "one device" in refusal("choose", config, "--runs", tmp_path / "runs")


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


def test_runs_of_another_model_are_named_and_must_give_some_row_a_step(config, tmp_path):
    run = fake_run(tmp_path / "run.json", config, KERNELS)
    deeper = write_json(tmp_path / "deeper.json", TINY_LLAMA | {"num_hidden_layers": 7})
    assert "saved runs of tiny:" in " ".join(parsed("choose", deeper, "--runs", run)["notes"])
    wider = write_json(tmp_path / "wider.json", TINY_LLAMA | {"intermediate_size": 2 * TINY_LLAMA["intermediate_size"]})
    refused = refusal("choose", wider, "--runs", run)
    assert "this model's mlp_gate_up, mlp_down at" in refused
    assert "it has tiny at --tp 1" in refused


def test_a_wrong_kernel_is_never_the_fastest(config, tmp_path, monkeypatch):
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
    problem = problems_of(open_model(str(config)), "dense", 1)[0]
    measured.obtain([problem], 1)
    kernels = {record.result.kernel for record in measured.of(problem, 1)}
    assert "torch_dense_fp32" in kernels
    assert kernels.isdisjoint({"idle", "early"})
    assert measured.notes[0].endswith("left out: those of early.")
    assert measured.notes[1].startswith("idle is left out")


def row(name, rise, seconds=None, size=100, fits=True, margin=0.001):
    estimate = Interval(rise, rise - margin, rise + margin)
    source = "float" if name == "bf16" else "rounded"
    cost = AccuracyCost(10, estimate, estimate, 1)
    return Row(name, source, Capacity(size, 4, fits), step_seconds=seconds, cost=cost, within_budget=rise <= 0.05)


@pytest.mark.parametrize(
    ("rows", "chosen", "words"),
    [
        ([row("bf16", 0, 9), row("a", 0.2, 1), row("b", 0.01, 5)], "b", "It is the fastest"),
        ([row("bf16", 0, 9), row("a", 0.04, 5), row("b", 0.01, 5.1)], "b", "b is more accurate"),
        ([row("bf16", 0, 9), row("a", 0.04, 3, margin=0.02), row("b", 0.01, 5)], "a", "or take b"),
        ([row("bf16", 0, 4), row("a", 0.01, 5)], "bf16", "It is the fastest"),
        ([row("bf16", 0, 4), row("a", 0.01, size=50)], "bf16", "a is smaller and also within the budget"),
        ([row("bf16", 0, 1, fits=False), row("a", 0.01, 5)], "a", "It is the fastest"),
        ([row("bf16", 0), row("a", 0.01, size=50), row("b", 0.2, size=25)], "a", "it is the smallest"),
        ([row("bf16", 0, fits=False), row("a", 0.2)], None, "Nothing is within the budget of 5% and fits"),
        ([row("bf16", 0, fits=False), row("a", 0.01, size=50, fits=False)], None, "Even a leaves no room"),
    ],
)
def test_the_recommendation(rows, chosen, words):
    found = recommend(rows, 0.05, "the card")
    assert found.row == chosen
    assert words in found.reason
    assert "the card" in found.reason


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget=5"], "percentage"),
        (["--vram=0"], "--vram"),
        (["--batch=0"], "--batch"),
        (["--tp=3"], "cannot"),
        (["--kv=int3"], "unknown KV format"),
        (["--format=int3"], "unknown format"),
        (["--target=sm95"], "there is no target"),
        (["--runs=x.json"], "drop one"),
        (["--text=absent.txt"], "cannot read"),
        (["--checkpoint=absent.gguf"], "cannot read"),
        (["--checkpoint=llama-3.1-8b"], "has no weights"),
        ([f"--checkpoint={GOLDEN / 'ct_int8_w8a8'}"], "ct_int8_w8a8"),
    ],
)
def test_bad_input_is_refused_before_any_work(folder, arguments, words):
    assert words in refusal("choose", folder, "--target=sm90", *arguments)


def test_a_layer_larger_than_memory_is_refused_unless_no_accuracy_is_asked(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "_BYTES_NEEDED", 2**40)
    assert "add --no-accuracy" in refusal("choose", folder, "--target=sm90")
    assert parsed("choose", folder, "--target=sm90", "--no-accuracy")["tokens"] == 0
    assert "is an input" in refusal("choose", folder, "--target=sm90", f"--save={folder / 'config.json'}")


def test_a_saved_choice_is_reported_as_it_was_printed(config, tmp_path):
    text = printed("choose", config, "--target=sm89", "--save", tmp_path / "choice.json")
    assert printed("report", tmp_path / "choice.json") == text


def test_a_choice_of_format_1_gives_no_advice_on_a_cache_that_it_never_measured(tmp_path):
    stored = json.loads((SAMPLES / "choice1.json").read_text())
    (choice,) = parsed("report", write_json(tmp_path / "old.json", stored | {"kv": "fp8"}))["choices"]
    assert (choice["rows"], choice["recommendation"]["row"]) == ([UNASKED | row for row in stored["rows"]], None)
    assert "without the cost of its fp8 KV cache" in choice["recommendation"]["reason"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_sample_of_each_format_opens_in_every_output(tmp_path, version):
    sample = SAMPLES / f"choice{version}.json"
    stored = json.loads(sample.read_text())
    newest = stored | {"quantbench_format": 3, "rows": [UNASKED | row for row in stored["rows"]]}
    assert parsed("report", sample)["choices"][0].items() >= newest.items()
    assert len(printed("report", sample, "--csv").splitlines()) == len(stored["rows"]) + 1
    assert "| bf16 |" in printed("report", sample, "--markdown")
    stored["rows"][0]["name"] = stored["recommendation"]["reason"] = "<script>$x"
    printed("report", write_json(tmp_path / "named.json", stored), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "rise in perplexity" in page.partition("<svg")[2]
    assert "<script" not in page
    assert "upgrade" in refusal("report", write_json(tmp_path / "new.json", stored | {"quantbench_format": 4}))
    assert "damaged choice" in refusal("report", write_json(tmp_path / "bad.json", stored | {"budget": "5%"}))


@pytest.mark.parametrize("label", ["Q8_0", "Q5_0"])
def test_a_gguf_row_has_its_decoded_weights_and_a_step_if_its_type_can_be_timed(texts, tmp_path, label):
    path = write_model(tmp_path / "m.gguf", types={"blk": label})
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_model(dtype=torch.float32, vocab_size=258, tie_word_embeddings=False, **sizes)
    source = save_tiny(tmp_path / "float", model)
    run = fake_run(tmp_path / "run.json", source if label == "Q5_0" else path, [("int8", "q8", "int8/32", 2)])
    choice = parsed("choose", source, *texts, "--tokens=64", "--format=bf16,int8", "--runs", run, "--gguf", path)
    row = rows_of(choice)["m"]
    assert row["step_seconds"] == (pytest.approx(2e-6 * 8) if label == "Q8_0" else None)

    model.load_state_dict(dict(decoded_weights(path)))
    window = torch.tensor([byte_tokenizer()(PROSE[:200].encode("ascii", "ignore").decode()).input_ids[:64]])
    by_block = (lambda x: x_to_int8(x.reshape(-1, 32)).view_as(x)) if label == "Q8_0" else (lambda x: x)
    assert row["cost"]["perplexity"] == pytest.approx(perplexity_with(model, window, x=by_block), rel=2e-4)
    other = write_model(tmp_path / "other.gguf", settings={"block_count": 3})
    assert "was not made from" in refusal("choose", source, "--target=cpu", "--gguf", other)


def test_a_config_takes_its_side_file_and_a_gguf_with_an_mtp_layer_as_rows(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = write_json(tmp_path / "config.json", TINY_LLAMA | sizes | {"num_hidden_layers": 1, "head_dim": 32})
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    path = write_model(tmp_path / "m.gguf", settings={"nextn_predict_layers": 1})
    choice = parsed("choose", config, "--target=sm90", "--format=bf16", "--gguf", path)
    assert set(rows_of(choice)) == {"bf16", "stored", "m"}
