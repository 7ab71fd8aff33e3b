"""`quantize torch`"""

import copy
import json
import shutil

import pytest
import torch
from torch import nn

import quantbench
from quantbench import InputError, load_quantized_torch
from quantbench.models.language import int8_backends, int8_files, latency
from quantbench.models.language.int8_layer import Int8Linear
from quantbench.models.language.metrics import RelativeError
from support.language_samples import (
    SMALL,
    byte_tokenizer,
    quantize,
    random_batches,
    refusal,
    save_tiny,
    short_run,
    short_texts,
    tiny_model,
)
from support.samples import ROOT, read_records

SAVED_V1 = ROOT / "fixtures" / "torch_int8" / "v1"


@pytest.fixture(autouse=True)
def _brief_samples(monkeypatch):
    monkeypatch.setattr(latency, "_LEAST_SECONDS", 1e-9)
    monkeypatch.setattr(latency, "_ROUNDS", 2)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 32))


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_callers_model_and_inputs_are_left_as_they_were(dtype):
    model, batches = mlp().to(dtype).train(), [batch.to(dtype) for batch in random_batches(3)]
    before, inputs_before, modules = copy.deepcopy(model.state_dict()), copy.deepcopy(batches), list(model.modules())
    with torch.inference_mode():
        result = quantbench.quantize_torch(model, batches[0], calibration=batches[1:])
    for tensor in result.model.buffers():
        tensor.zero_()
    torch.testing.assert_close((model.state_dict(), batches), (before, inputs_before), rtol=0, atol=0)
    assert list(model.modules()) == modules
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert result.shares == {"int8": 1.0}
    assert 0 < result.loss < 0.03


@pytest.mark.parametrize("backend", ["fbgemm", "torchao"])
def test_a_bare_linear_is_quantized_and_measured(backend):
    layer, (x,) = nn.Linear(64, 32).requires_grad_(False), random_batches(1)
    result = quantbench.quantize_torch(layer, x, backend=backend)
    assert result.loss == pytest.approx(relative_error(result.model(x), layer(x)), rel=1e-4)
    assert 0 < result.loss < 0.02
    assert [record["extra_info"]["size_bytes"] for record in result.records] == [
        4 * (64 * 32 + 32),
        64 * 32 + 4 * (32 + 64 + 32),
    ]
    assert result.model(x[:0]).shape == (0, 32)
    assert result.model(x[0].bfloat16()).shape == (32,)


@pytest.mark.parametrize("backend", [int8_backends.Fbgemm, int8_backends.TorchAo])
def test_the_largest_codes_do_not_saturate_and_tokens_do_not_share_a_scale(backend):
    layer = Int8Linear(torch.full((8, 64), 127, dtype=torch.int8), torch.ones(8), torch.ones(64), None, backend)
    sizes = torch.tensor([[1e6], [1e-3], [0.0], [-1.0]])
    torch.testing.assert_close(layer(sizes * torch.ones(64)), sizes * torch.full((8,), 64 * 127), rtol=0.01, atol=0)


def test_calibration_tames_outlier_channels():
    layer, batches = nn.Linear(64, 64, bias=False).requires_grad_(False), random_batches(3)
    layer.weight[:, 0] /= 300
    for batch in batches:
        batch[:, 0] *= 300
    assert quantbench.quantize_torch(layer, batches[0]).loss > 0.3
    assert quantbench.quantize_torch(layer, batches[0], calibration=batches[1:]).loss < 0.03


def test_a_layer_that_breaks_the_budget_stays_in_float():
    model, batches = mlp(), random_batches(3)
    model[3].weight.data -= model[3].weight.data.mean(1, keepdim=True)
    model[1].bias.data += 100  # the last layer must cancel it, which INT8 cannot
    result = quantbench.quantize_torch(model, batches[0], calibration=batches[1:])
    assert [(layer.name, layer.format) for layer in result.layers] == [("3", "float"), ("1", "int8")]
    assert result.shares == pytest.approx({"int8": 2 / 3, "float": 1 / 3})
    assert result.within_budget


def test_torchs_own_encoder_calls_its_quantized_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 1)
    inputs = {"src": torch.randn(2, 8, 64), "mask": None}
    result = quantbench.quantize_torch(model, inputs)
    formats = {layer.name.removeprefix("layers.0."): layer.format for layer in result.layers}
    assert formats == {"linear1": "int8", "linear2": "int8", "self_attn.out_proj": "float"}
    assert 1e-4 < result.loss < 0.02


def test_torchao_takes_over_once_torch_drops_its_quantized_tensors(monkeypatch):
    monkeypatch.delattr(torch, "_make_per_channel_quantized_tensor")
    assert quantbench.quantize_torch(mlp(), random_batches(1)).records[1]["extra_info"]["backend"] == "torchao"
    with pytest.raises(InputError, match="no fbgemm"):
        quantbench.quantize_torch(mlp(), random_batches(1), backend="fbgemm")


@pytest.mark.parametrize(
    ("model", "arguments", "complaint"),
    [
        (mlp(), {}, "nothing to measure on"),
        (mlp(), {"inputs": torch.ones(2, 3)}, "fails on its inputs"),
        (mlp(), {"inputs": torch.full((2, 64), torch.nan)}, "NaN"),
        (mlp(), {"inputs": "text.txt"}, "batches with any other"),
        (mlp(), {"inputs": random_batches(1), "calibration": random_batches(2)}, "keep the two apart"),
        (mlp(), {"inputs": random_batches(1), "keep": ["7"]}, "matches no linear layer"),
        (mlp(), {"inputs": random_batches(1), "keep": "*"}, "no nn.Linear layer that is left"),
        (nn.LayerNorm(64), {"inputs": random_batches(1)}, "no nn.Linear layer"),
        (nn.Linear(64, 2, device="meta"), {"inputs": random_batches(1)}, "offloaded"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        quantbench.quantize_torch(model, **arguments)


def test_a_saved_module_loads_into_a_fresh_one_on_either_backend(tmp_path):
    x, *calibration = random_batches(3)
    result = quantbench.quantize_torch(mlp(), x, calibration=calibration, out=tmp_path, keep=["3"])
    expected = result.model(x.clone())
    assert load_quantized_torch(tmp_path, mlp(seed=1))(x.clone()).equal(expected)
    assert relative_error(load_quantized_torch(tmp_path, mlp(seed=1), backend="torchao")(x.clone()), expected) < 0.02
    for other in (mlp()[:2], nn.Sequential(*mlp(), nn.Linear(32, 2)), nn.Sequential(nn.ReLU(), nn.Linear(64, 95))):
        with pytest.raises(InputError, match="give the architecture that was saved"):
            load_quantized_torch(tmp_path, other)


def test_format_version_1_opens(tmp_path):
    """The sample is of a Linear(4, 2) with the weights and bias below."""
    x, weight = torch.tensor([[1.0, -2.0, 3.0, 4.0]]), torch.arange(1.0, 9.0).view(2, 4)
    found = load_quantized_torch(SAVED_V1, nn.Linear(4, 2))(x)
    torch.testing.assert_close(found, x @ weight.T + torch.tensor([10.0, -10.0]), rtol=0.02, atol=0)
    later = shutil.copytree(SAVED_V1, tmp_path / "later")
    (later / "quantbench.json").write_text('{"quantbench_format": 2}')
    with pytest.raises(InputError, match="has format 2"):
        load_quantized_torch(later, nn.Linear(4, 2))


def test_saving_loses_nothing(tmp_path, monkeypatch):
    out, (x,) = tmp_path / "out", random_batches(1)
    quantbench.quantize_torch(mlp(), x, out=out)
    second = quantbench.quantize_torch(mlp(seed=1), x, out=out)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(int8_files, "write_manifest", full_disk)
    with pytest.raises(InputError, match="No space left"):
        quantbench.quantize_torch(mlp(seed=2), x, out=out)
    assert list(tmp_path.iterdir()) == [out]
    assert load_quantized_torch(out, mlp())(x.clone()).equal(second.model(x.clone()))
    (out / ".notes").write_text("mine")
    with pytest.raises(InputError, match=r"holds \.notes"):
        quantbench.quantize_torch(mlp(), x, out=out)


@pytest.mark.parametrize(("model_type", "keep"), [("llama", ["lm_head"]), ("gpt2", [])])
def test_a_saved_language_model_generates_as_before(tmp_path, model_type, keep):
    options = {"tokenizer": byte_tokenizer(), "out": tmp_path / "out", "keep": keep, **short_texts(tmp_path), **SMALL}
    result = quantbench.quantize_torch(tiny_model(model_type), **options)
    loaded, prompt = load_quantized_torch(tmp_path / "out"), torch.arange(8)[None]
    assert result.shares == {"int8": 1.0}
    assert loaded(prompt).logits.equal(result.model(prompt).logits)
    assert loaded.generate(prompt, max_new_tokens=3).equal(result.model.generate(prompt, max_new_tokens=3))
    # Tied weights are counted once, as they are saved.
    header = (tmp_path / "out" / "int8.safetensors").stat().st_size - result.records[1]["extra_info"]["size_bytes"]
    assert 0 < header < 8000


def test_the_command_prints_one_table_and_saves_records(tiny, tmp_path):
    outcome = quantize("torch", tiny, *short_run(tmp_path), f"--save={tmp_path / 'run.json'}")
    base, ours = (record["extra_info"] for record in read_records(tmp_path / "run.json"))
    assert outcome.exit_code == 0
    for words in ("tiny on the CPU", f"{ours['accuracy']['perplexity']:.2f}", "100.0% int8", "PASSED", "Not saved"):
        assert words in outcome.stdout
    assert max(map(len, outcome.stdout.splitlines())) <= 120
    assert [(info["label"], info["is_float"]) for info in (base, ours)] == [("fp32", True), ("int8", False)]
    assert base["workload"] == ours["workload"]
    assert base["size_bytes"] == 2 * base["source_bytes"] == 4 * tiny_model().num_parameters()
    assert str(tmp_path.parent) not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("fault", [100, torch.nan])
def test_the_command_exits_1_past_its_budget(tiny, tmp_path, monkeypatch, fault):
    multiply = int8_backends.Fbgemm.__call__
    monkeypatch.setattr(int8_backends.Fbgemm, "__call__", lambda self, x: multiply(self, x) * fault)
    outcome = quantize(
        "torch", tiny, *short_run(tmp_path), "--keep=layers", "--json", f"--save={tmp_path / 'run.json'}"
    )
    assert (outcome.exit_code, json.loads(outcome.stdout)["within_budget"]) == (1, False)
    assert "Infinity" not in outcome.stdout
    assert not read_records(tmp_path / "run.json")[1]["extra_info"]["within_budget"]


@pytest.mark.parametrize(
    "option",
    ["--budget=5", "--tokens=0", "--samples=-1", "--sample-tokens=0", "--threads=0", "--backend=x", "--text=x"],
)
def test_the_command_refuses_a_bad_option(tiny, option):
    name, value = option.lstrip("-").split("=")
    assert f"read {value}" in (line := refusal("torch", tiny, option)) or name in line


def test_the_command_refuses_what_it_must_not_load_or_overwrite(tiny, tmp_path):
    assert "quantbench did not write" in refusal("torch", tiny, f"--out={tiny}")
    assert "already quantized" in refusal("torch", ROOT / "fixtures" / "golden" / "modelopt_nvfp4")
    other = shutil.copytree(tiny, tmp_path / "other")
    config = json.loads((tiny / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "would be random" in refusal("torch", other)
    (other / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (other / "config.json").write_text(json.dumps(config | own_code))
    assert "no code of its own" in refusal("torch", other)
    assert not (tmp_path / "ran").exists()
    (other / "model.safetensors").rename(other / "pytorch_model.bin")
    assert "pickles are never opened" in refusal("torch", other)


def test_a_large_output_does_not_hide_the_ruin_of_a_small_one():
    metric, batch = RelativeError(), torch.ones(4096)
    right, ruined = (metric.run(lambda x, sign=sign: (sign * x[:2], x), batch) for sign in (1, -1))
    assert metric.accuracy([(batch, right, ruined)]).loss == 2
