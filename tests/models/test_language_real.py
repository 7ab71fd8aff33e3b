"""Both commands on a real model with short texts, and the cases in bench/ through the gate."""

import json
import math

import pytest
import torch

import quantbench
from quantbench.models.language import latency
from support.language_samples import quantize, save_tiny, short_texts
from support.samples import read_records

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _brief_request(monkeypatch):
    for name, value in {"_ROUNDS": 1, "PROMPT_TOKENS": 16, "DECODE_STEPS": 2}.items():
        monkeypatch.setattr(latency, name, value)


def test_smollm2_in_int8(tmp_path):
    from transformers import AutoTokenizer

    outcome = quantize("torch", SMOL, "--tokens=2048", "--samples=16", "--budget=5%", f"--out={tmp_path}", "--json")
    assert outcome.exit_code == 0, outcome.output
    base, ours = json.loads(outcome.stdout)["variants"]
    assert ours["shares"]["int8"] >= 0.7
    assert ours["accuracy"]["kl"] < math.log(1.05)  # on so few tokens, steadier than the perplexity
    assert ours["size_bytes"] < 0.7 * base["size_bytes"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    # A continuation with no close runner-up, which any rounding could promote.
    prompt = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    assert "Friday" in tokenizer.decode(
        quantbench.load_quantized_torch(tmp_path).generate(**prompt, max_new_tokens=2)[0]
    )


def test_smollm2_in_nvfp4_runs_as_a_model_of_the_suite(tmp_path, suite):
    out = tmp_path / "smol"
    outcome = quantize("nvfp4", SMOL, "--tokens=256", "--samples=8", "--budget=40%", f"--out={out}", "--json")
    assert outcome.exit_code == 0, outcome.output
    report = json.loads(outcome.stdout)
    ours = report["variants"][1]
    assert 0.2 < ours["shares"]["nvfp4"] < 1
    assert 0.05 < ours["accuracy"]["kl"] < math.log(1.4)
    assert report["layers"][0]["format"] == "fp8"
    assert quantbench.open_checkpoint(out).linear("lm_head").parts[0].weight.codes.dtype == torch.float8_e4m3fn

    run = suite("--shape=attn_out", "--batch=1", "-k", "native_nvfp4", models=[out])
    assert run.code == 0, run.output
    assert "1 passed" in run.output


def test_the_cases_go_through_the_gate(tmp_path, command):
    texts, saved = short_texts(tmp_path), tmp_path / "run.json"
    options = [
        f"--lm={save_tiny(tmp_path / 'tiny')}",
        f"--lm-text={texts['inputs']}",
        "--lm-tokens=128",
        "--lm-samples=4",
    ]
    options += [f"--lm-calibration={texts['calibration']}", f"--benchmark-storage={tmp_path / 'baselines'}"]
    cases = ["-m", "pytest", "bench/test_language_models.py", "-p", "no:cacheprovider", "-m", "models", *options]
    first = command(*cases, f"--benchmark-json={saved}")
    assert first.code == 0, first.output
    assert "4 passed, 2 skipped" in first.output
    assert "top-1 agreement" in first.output
    labels = [(record["extra_info"]["method"], record["extra_info"]["label"]) for record in read_records(saved)]
    assert sorted(labels) == [("nvfp4", "fp32"), ("nvfp4", "nvfp4"), ("torch", "fp32"), ("torch", "int8")]

    # A made-up baseline, a hundred times faster.
    run = json.loads(saved.read_text())
    for stats in (record["stats"] for record in run["benchmarks"]):
        stats.update({name: stats[name] / 100 for name in ("min", "max", "mean", "median", "q1", "q3", "iqr")})
        stats["data"] = [seconds / 100 for seconds in stats["data"]]
    saved.write_text(json.dumps(run))
    second = command(*cases, "-k", "torch-quantized", f"--benchmark-compare={saved}")
    assert second.code == 1, second.output
    assert "slower than" in second.output
