"""`quantize nvfp4`, with the real ModelOpt."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import quantbench
from quantbench import InputError
from quantbench.checkpoints.model import open_model
from quantbench.models.language import latency, modelopt_calls
from quantbench.models.language.exported import preview
from quantbench.models.language.simulated import SimulatedLinear
from quantbench.report.language_table import language_sheets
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

BLOCK = "model.layers.0."
MTP = {
    "mtp.fc.weight": (64, 128),
    "mtp.norm.weight": (64,),
    "mtp.layers.0.mlp.gate.weight": (4, 64),  # a router
    "mtp.layers.0.self_attn.q_proj.weight": (64, 64),
    "mtp.layers.0.mlp.experts.0.down_proj.weight": (64, 32),
    "mtp.layers.0.self_attn.q_proj.bias": (64,),
}


@pytest.fixture(scope="module", autouse=True)
def _brief_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latency, "_LEAST_SECONDS", 1e-9)
        patch.setattr(latency, "_ROUNDS", 1)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Tied embeddings, and an MTP head that transformers does not load."""
    folder = save_tiny(tmp_path_factory.mktemp("models") / "tiny")
    extra = {name: torch.randn(shape).bfloat16() for name, shape in (MTP | {"visual.proj.weight": (4, 4)}).items()}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def exported(source):
    out, patterns = source.parent / "export", {"fp8": [f"{BLOCK}self_attn.k_proj"], "keep": [f"{BLOCK}mlp.down_proj"]}
    return out, quantbench.quantize_nvfp4(
        source, out=out, budget=0.5, **patterns, **short_texts(source.parent), **SMALL
    )


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = nn.Linear(64, 32), nn.Linear(64, 32), nn.Linear(32, 24)
        self.odd, self.mtp_head, self.lm_head = nn.Linear(24, 16), nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.odd(self.down(self.gate(x).sigmoid() * self.up(x)))
        return {"next": self.lm_head(hidden), "later": self.mtp_head(hidden.tanh())}


def test_each_override_is_in_the_exported_tensors(exported):
    tensors = load_file(exported[0] / "model.safetensors")
    by_type = {
        torch.float8_e4m3fn: ["lm_head", "mtp.fc", *(f"{BLOCK}self_attn.{merged}_proj" for merged in "qkv")],
        torch.uint8: [f"{BLOCK}self_attn.o_proj", f"{BLOCK}mlp.up_proj", "model.layers.1.self_attn.k_proj"],
        torch.bfloat16: ["model.embed_tokens", "model.norm", f"{BLOCK}mlp.down_proj", "mtp.layers.0.mlp.gate"],
    }
    for dtype, names in by_type.items():
        assert [tensors[f"{name}.weight"].dtype for name in names] == [dtype] * len(names)
    listed = json.loads((exported[0] / "hf_quant_config.json").read_text())["quantization"]["quantized_layers"]
    assert [listed[name]["quant_algo"] for name in ("lm_head", "mtp.fc")] == ["FP8", "FP8_PER_CHANNEL_PER_TOKEN"]
    assert exported[1].shares == pytest.approx({"nvfp4": 7 / 9, "fp8": 1 / 9, "float": 1 / 9})


def test_a_tied_head_is_untied_and_the_embedding_is_unchanged(exported, source):
    before, after = (load_file(folder / "model.safetensors") for folder in (source, exported[0]))
    config, embedding = json.loads((exported[0] / "config.json").read_text()), before["model.embed_tokens.weight"]
    assert (config["tie_word_embeddings"], config["dtype"]) == (False, "bfloat16")
    assert after["model.embed_tokens.weight"].equal(embedding)
    head = after["lm_head.weight"].float() * after["lm_head.weight_scale"]
    assert 0 < (head - embedding).norm() / embedding.norm() < 0.04
    assert exported[1].records[1]["extra_info"]["untied_head_bytes"] == after["lm_head.weight"].nbytes
    assert (exported[0] / "tokenizer.json").exists()
    assert str(source.parent) not in "".join(file.read_text() for file in exported[0].glob("*.json"))


def test_an_mtp_head_that_transformers_does_not_load_is_kept(exported, source):
    before, after = (load_file(folder / "model.safetensors") for folder in (source, exported[0]))
    for name in MTP:
        is_fp8 = after[name].dtype == torch.float8_e4m3fn
        found = after[name].float() * after[f"{name}_scale"].view(-1, 1) if is_fp8 else after[name]
        assert (found - before[name]).norm() / before[name].norm() <= 0.04 * is_fp8
    assert exported[1].records[1]["extra_info"]["tensors_left_out"] == 1


@pytest.mark.parametrize(("name", "activations"), [(f"{BLOCK}mlp.up_proj", "nvfp4"), ("lm_head", "e4m3/static")])
def test_accuracy_is_that_of_the_reference_on_the_export(exported, monkeypatch, name, activations):
    monkeypatch.setattr("quantbench.models.language.simulated._CHUNK_VALUES", 5 * 64)
    stored, (x,) = quantbench.open_checkpoint(exported[0]).linear(name), random_batches(1)
    found = exported[1].model.get_submodule(name)(x).double()
    torch.testing.assert_close(found, stored.reference(x, activations), rtol=0, atol=1e-5)
    assert (found - stored.reference(x)).abs().max() > 1e-2


@pytest.mark.parametrize(("name", "format_name"), [(f"{BLOCK}self_attn.o_proj", "nvfp4"), ("lm_head", "fp8")])
def test_layers_are_chosen_on_what_modelopt_then_exports(exported, name, format_name):
    stored = quantbench.open_checkpoint(exported[0]).linear(name)
    guessed = preview(tiny_model().get_submodule(name), format_name, torch.tensor(1.0)).layer
    differing = ~torch.isclose(guessed.dequantize(), stored.dequantize(), rtol=1e-5)
    assert differing.float().mean() < 0.03  # ties, which ModelOpt rounds through bfloat16


def test_a_row_names_the_other_formats_in_it(exported):
    shares, row = exported[1].shares, language_sheets(exported[1])[1].rows[1]
    assert row[0].startswith("nvfp4 (")
    assert f"{shares['fp8']:.0%} fp8" in row[0]


def test_the_export_keeps_the_probability_of_each_prediction(exported):
    manifest = json.loads((exported[0] / "quantbench.json").read_text())
    with torch.no_grad():
        probabilities = exported[1].model(torch.tensor([manifest["tokens"]])).logits[0].float().softmax(1)
    assert manifest["logprobs"] == pytest.approx(probabilities.amax(1).log().tolist(), abs=1e-4)


def test_the_suite_reads_the_export(exported):
    model = open_model(str(exported[0]))
    keys = {site.key for site in model.sites}
    assert {"attn_qkv/fp8", "attn_qkv/nvfp4", "mlp_down/dense", "mlp_down/nvfp4", "mlp_gate_up"} <= keys


def test_any_module_is_saved_in_the_same_layout(tmp_path):
    model, (x, *calibration) = Gated(), random_batches(4)
    before = copy.deepcopy(model.state_dict())
    result = quantbench.quantize_nvfp4(model, x, calibration=calibration, out=tmp_path, budget=0.5)
    checkpoint, tensors = quantbench.open_checkpoint(tmp_path), load_file(tmp_path / "model.safetensors")
    formats = {name: checkpoint.linear(name).format for name, _ in model.named_children()}
    assert formats == dict.fromkeys(["gate", "up", "down"], "nvfp4") | dict.fromkeys(
        ["odd", "mtp_head", "lm_head"], "fp8"
    )
    assert tensors["gate.weight_scale_2"] == tensors["up.weight_scale_2"]
    assert tensors["up.input_scale"] == pytest.approx(torch.stack(calibration).abs().max() / (6 * 448))
    assert tensors["up.bias"].equal(before["up.bias"])
    assert 0 < result.loss < 0.1
    assert type(model.up) is nn.Linear
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("fallback", "algorithm"), [("fp8", "MIXED_PRECISION"), ("float", "NVFP4")])
def test_the_sensitive_layer_takes_the_fallback(tmp_path, fallback, algorithm):
    class TwoPaths(nn.Module):
        def __init__(self):
            super().__init__()
            self.minor, self.major = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return 0.01 * self.minor(x) + self.major(-x)

    result = quantbench.quantize_nvfp4(TwoPaths(), calibration=random_batches(8), out=tmp_path, fallback=fallback)
    assert [(layer.name, layer.format) for layer in result.layers] == [("major", fallback), ("minor", "nvfp4")]
    assert json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == algorithm
    assert result.within_budget


def test_an_override_that_did_nothing_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(modelopt_calls, "_FP8", {})
    with pytest.raises(InputError, match="exported lm_head as nvfp4, not as fp8"):
        quantbench.quantize_nvfp4(
            Gated(), calibration=random_batches(2), out=tmp_path / "out", keep=["odd", "mtp_head"]
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"calibration": None, "inputs": random_batches(1)}, "give calibration batches"),
        ({"fp8": ["absent"]}, "matches no linear layer"),
        ({"fp8": "*"}, "no layer left for NVFP4"),
        ({"fp8": ["up"], "keep": ["up"]}, "matches both"),
        ({"fp8": ["up"], "keep": ["gate"]}, "need one format"),
        ({"fallback": "int8"}, "unknown fallback"),
        ({"device": "tpu"}, "unknown device"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        quantbench.quantize_nvfp4(Gated(), out=tmp_path, **{"calibration": random_batches(2)} | arguments)


def test_a_kept_head_stays_tied_and_stacked_experts_count_as_float(tmp_path):
    model = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32, num_hidden_layers=1)
    options = {"tokenizer": byte_tokenizer(), "keep": ["lm_head"], "budget": 0.5, **short_texts(tmp_path), **SMALL}
    result = quantbench.quantize_nvfp4(model, out=tmp_path / "out", **options)
    assert result.shares == pytest.approx({"nvfp4": 0.5, "float": 0.5})
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"]
    checkpoint = quantbench.open_checkpoint(tmp_path / "out")
    expert = checkpoint.linear(f"{BLOCK}mlp.experts.1.down_proj").dequantize()
    assert expert.equal(model.model.layers[0].mlp.experts.down_proj[1].float())
    assert checkpoint.describe("lm_head") is None


def test_the_command_exits_1_past_its_budget_and_says_what_was_timed(source, tmp_path, monkeypatch):
    multiply = SimulatedLinear.multiply
    monkeypatch.setattr(SimulatedLinear, "multiply", lambda self, x: 10 * multiply(self, x))
    outcome = quantize("nvfp4", source, *short_run(tmp_path), f"--out={tmp_path / 'out'}")
    assert outcome.exit_code == 1
    assert all(words in " ".join(outcome.stdout.split()) for words in ("FAILED", "on native_fp8 and native_nvfp4"))
    assert max(map(len, outcome.stdout.splitlines()[:-1])) <= 120
    assert "already quantized" in refusal("nvfp4", tmp_path / "out", f"--out={tmp_path / 'again'}")
    assert "--out is missing" in refusal("nvfp4", source)
