"""Our side of the calls into TensorRT-LLM, against a fake of it. The real one has never run."""

import math
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from quantbench.errors import KernelFault
from quantbench.models.language import trtllm
from quantbench.models.language.output import Manifest, read_manifest, write_manifest
from support.language_samples import quantize, refusal
from support.samples import ROOT, read_records, write_json

FIRST_MANIFEST = {"model": "tiny", "tokens": [*range(255)], "predictions": [*range(1, 256)]}


class FakeLLM:
    """It counts: after the token t comes t + 1. Its logits are 3 for that and 0 for 20 others, times `scale`."""

    step, scale, most, made = 1, 1.0, None, None

    def __init__(self, model, **options):
        self.model, self.options, self.is_running = model, options, True
        FakeLLM.made = self

    def generate(self, inputs, sampling_params=None, use_tqdm=True):
        assert (sampling_params.top_k, sampling_params.ignore_eos) == (1, True)
        count = self.most or sampling_params.max_tokens
        answers = ([prompt[-1] + self.step * (1 + index) for index in range(count)] for prompt in inputs)
        chosen = SimpleNamespace(logprob=-math.log1p(20 * math.exp(-3 * self.scale)), rank=1)
        is_asked = hasattr(sampling_params, "logprobs")
        outputs = (SimpleNamespace(token_ids=a, logprobs=[{t: chosen} for t in a if is_asked]) for a in answers)
        return [SimpleNamespace(outputs=[output]) for output in outputs]

    def save(self, engine_dir):
        (Path(engine_dir) / "rank0.engine").write_text(self.model)

    def shutdown(self):
        self.is_running = False


def install_fake(monkeypatch, name, **contents):
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
    monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def fake_trtllm(monkeypatch, tmp_path):
    """As from 1.3, with no engine builder. Returns the commands that would have replaced this process."""
    install_fake(monkeypatch, "tensorrt_llm", LLM=FakeLLM, SamplingParams=SimpleNamespace, __version__="1.3.0")
    install_fake(monkeypatch, "tensorrt_llm.llmapi", KvCacheConfig=dict)
    (tmp_path / "trtllm-serve").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.append([Path(program).name, *command[1:]]))
    return started


@pytest.fixture
def saved(tmp_path):
    folder = tmp_path / "export"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(bytes(100))
    write_manifest(folder, Manifest("nvfp4", **FIRST_MANIFEST, logprobs=[math.log(0.5)] * 255, shares={"fp8": 0.97}))
    return folder


def test_generation_is_checked_and_timed_without_prefix_reuse(fake_trtllm, saved):
    with trtllm.generating(saved) as generator:
        generator.check()
        record = generator.measure()
    llm, info = FakeLLM.made, record.extra_info()
    assert (llm.model, llm.options, llm.is_running) == (
        str(saved),
        {"kv_cache_config": {"enable_block_reuse": False}},
        False,
    )
    assert (info["method"], info["model"], info["size_bytes"], record.stats.rounds) == ("trtllm", "tiny", 100, 10)
    assert info["shares"] == {"fp8": 0.97}


def test_wrong_or_missing_tokens_are_caught(fake_trtllm, saved, monkeypatch):
    monkeypatch.setattr(FakeLLM, "step", 2)
    monkeypatch.setattr(FakeLLM, "most", 1)
    with trtllm.generating(saved) as generator:
        with pytest.raises(KernelFault, match="only 0% of"):
            generator.check()
        with pytest.raises(KernelFault, match="did not return the 64 tokens"):
            generator.measure()


@pytest.mark.parametrize("scale", [448, 1.5, 0.5, math.nan])
def test_a_head_with_a_wrong_scale_is_caught_though_its_tokens_are_right(fake_trtllm, saved, monkeypatch, scale):
    monkeypatch.setattr(FakeLLM, "scale", scale)
    with trtllm.generating(saved) as generator:
        assert generator.agreement() == 1
        with pytest.raises(KernelFault, match=r"our reference 0\.50 .* lost its scale"):
            generator.check()


def test_an_export_without_probabilities_says_that_its_head_is_unchecked(fake_trtllm, saved):
    write_manifest(saved, Manifest("nvfp4", **FIRST_MANIFEST))
    with trtllm.generating(saved) as generator, pytest.warns(UserWarning, match="head was not checked"):
        generator.check()


@pytest.mark.parametrize(
    ("damage", "words"), [({"tokens": "abc"}, "tokens is 'abc'"), ({"predictions": [1]}, "one prediction for each")]
)
def test_a_damaged_manifest_gets_one_line(fake_trtllm, saved, damage, words):
    write_json(saved / "quantbench.json", {"quantbench_format": 1, "method": "nvfp4"} | FIRST_MANIFEST | damage)
    assert words in refusal("nvfp4", saved, "--serve")


def test_the_export_of_a_model_that_broke_still_opens(saved):
    write_manifest(saved, Manifest("nvfp4", **FIRST_MANIFEST, logprobs=[math.nan] * 255))
    assert math.isnan(read_manifest(saved).logprobs[0])


@pytest.mark.parametrize(("version", "is_warned"), [("1.2.1", True), ("1.3.0rc29", False)])
def test_an_fp8_head_is_warned_of_before_1_3(fake_trtllm, saved, monkeypatch, version, is_warned):
    monkeypatch.setattr(sys.modules["tensorrt_llm"], "__version__", version)
    assert "WARNING" not in quantize("nvfp4", saved, "--serve").stderr
    write_json(saved / "hf_quant_config.json", {"quantization": {"quantized_layers": {"lm_head": {}}}})
    assert ("scale of this FP8 head" in quantize("nvfp4", saved, "--serve").stderr) == is_warned


def test_an_export_is_served_on_loopback(fake_trtllm, saved):
    assert quantize("nvfp4", saved, "--serve", "--port=8123").exit_code == 0
    assert fake_trtllm == [["trtllm-serve", str(saved), "--host", "127.0.0.1", "--port", "8123"]]


def test_an_engine_is_built_only_where_the_version_has_a_builder(fake_trtllm, saved, tmp_path, monkeypatch):
    engine = tmp_path / "engine"
    assert "1.3.0 builds no engines" in refusal("nvfp4", saved, f"--engine={engine}")
    install_fake(monkeypatch, "tensorrt_llm._tensorrt_engine", LLM=FakeLLM)
    assert "share a folder" in refusal("nvfp4", saved, f"--engine={saved}")
    assert quantize("nvfp4", saved, f"--engine={engine}", "--serve").exit_code == 0
    assert (engine / "rank0.engine").read_text() == str(saved)
    assert not FakeLLM.made.is_running
    assert fake_trtllm[0][1:6] == [str(engine), "--backend", "trt", "--tokenizer", str(saved)]


@pytest.mark.parametrize("option", ["--serve", "--engine=engine"])
def test_a_missing_trtllm_is_reported_before_any_work(tmp_path, monkeypatch, option):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    monkeypatch.chdir(tmp_path)
    assert "TensorRT-LLM is not installed" in refusal("nvfp4", "absent", "--out=out", option)


@pytest.mark.slow
def test_the_sm120_case_on_a_fake_gpu(command, saved, tmp_path):
    package = tmp_path / "fakes" / "tensorrt_llm"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from models.test_trtllm import FakeLLM as LLM, SimpleNamespace as SamplingParams"
    )
    (package / "llmapi.py").write_text("KvCacheConfig = dict")
    paths = os.pathsep.join(map(str, [ROOT / "harness", ROOT / "tests", package.parent]))
    options = ["-p", "support.several_gpus", "-p", "no:cacheprovider", f"--benchmark-json={tmp_path / 'run.json'}"]
    case = ["bench/test_language_models.py", "-m", "models and sm120", f"--lm-export={saved}"]
    outcome = command("-m", "pytest", *case, *options, PYTHONPATH=paths, GPUS="Fake", CUDA_VISIBLE_DEVICES="0")
    assert outcome.code == 0, outcome.output
    (record,) = read_records(tmp_path / "run.json")
    assert (record["extra_info"]["method"], record["extra_info"]["device"]) == ("trtllm", "sm120-fake")
