"""plan, latency, perplexity and report from end to end, with a real llama-server on loopback."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from quantbench.models.latency.engines import ENGINES
from support.gguf_conversion import program, smollm2_folder, smollm2_ggufs
from support.gguf_samples import write_model
from support.serving_support import parsed, printed, refusal

pytest_plugins = ["support.latency_fixtures"]
pytestmark = pytest.mark.slow

BRIEFLY = ("--input-len=32", "--output-len=6", "--warmup=0", "--iters=2")


@pytest.fixture(scope="module")
def checkpoint():
    return smollm2_folder()


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    yield smollm2_ggufs(folder, "Q8_0")
    shutil.rmtree(folder)


@contextmanager
def llama_server(model, log, *options):
    """It picks its own port, so that no other process can take that first."""
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", "0", "-t", "1", "-lv", "4"]
    with log.open("w") as output, subprocess.Popen([*command, *options], stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 300
            while not ((url := address_in(log)) and is_ready(url)):
                assert process.poll() is None, log.read_text(errors="replace")
                assert time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def address_in(log):
    found = re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log.read_text(errors="replace"))
    return found and found[1]


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


@pytest.mark.usefixtures("no_verdict_on_pace")
def test_plan_latency_and_report_for_f16_and_q8_0(checkpoint, ggufs, tmp_path):
    plan_file = tmp_path / "plan.json"
    plan = parsed("plan", "--config", checkpoint, "--weights=fp16,q8_0", "--kv=fp16", "--vram=1", "--save", plan_file)
    for (label, model), row in zip(ggufs.items(), plan["rows"], strict=True):
        with llama_server(model, tmp_path / f"{label}.log", "-c", "1024", "-np", "2") as url:
            asked = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
            answer = httpx.post(f"{url}/v1/completions", json=asked, trust_env=False, timeout=60).json()
            assert answer["choices"][0]["text"] == " Paris"
            saved = tmp_path / f"{label}.json"
            printed("latency", "--base-url", url, "--label", label, "--concurrency=1,2", *BRIEFLY, "--save", saved)

        assert str(model.parent) not in saved.read_text()
        for record, concurrency in zip(json.loads(saved.read_text())["benchmarks"], (1, 2), strict=True):
            info = record["extra_info"]
            assert (info["engine"], info["model"]) == ("llamacpp", f"smollm2-{label}")
            assert (info["completed"], info["failed"], info["warnings"]) == (2 * concurrency, 0, [])
            assert (info["metrics"]["input_tokens_mean"], info["metrics"]["output_tokens_mean"]) == (32, 6)
        settings = info["server"]["settings"]
        assert (settings["n_params"], settings["total_slots"]) == (plan["params"], 2)
        # GGUF keeps the 61 norms in 32 bits.
        assert settings["size"] == row["weights_bytes"] + 61 * 576 * 2

    files = tmp_path / "Q8_0.json", tmp_path / "F16.json", plan_file
    rows = parsed("report", *files)["rows"]
    assert [(row["label"], row["concurrency"]) for row in rows] == [("F16", 1), ("Q8_0", 1), ("F16", 2), ("Q8_0", 2)]
    assert rows[1]["speedup"] == rows[0]["e2e_p50_ms"] / rows[1]["e2e_p50_ms"]
    assert [row["plan_tokens"] for row in rows[:2]] == [row["tokens"] for row in plan["rows"]]
    assert printed("report", *files, "--markdown").count("| FILL IN |") == 4


@pytest.mark.parametrize(
    ("kv", "options"),
    [("fp16", "-np 1"), ("fp16", "-np 2"), ("q8_0", "-np 2 -kvu -ctk q8_0 -ctv q8_0"), ("q4_0", "-ctk q4_0 -ctv q4_0")],
)
def test_the_plan_equals_what_llama_server_allocates(checkpoint, ggufs, tmp_path, kv, options):
    with llama_server(ggufs["Q8_0"], tmp_path / "log", "-c", "4096", *options.split()):
        logged = parsed("plan", "--config", checkpoint, "--engine-log", tmp_path / "log")["engine_log"]
    assert (logged["tokens"], logged["kv"]) == (4096, kv)
    assert f"{logged['planned_kv_bytes'][kv] / 2**20:.2f}" == f"{logged['kv_bytes'] / 2**20:.2f}"  # as the log rounds


@pytest.mark.parametrize("model", ["gemma3", "gpt-oss", "qwen35"])
def test_windows_and_states_of_a_gguf_are_what_llama_server_allocates(tmp_path, model):
    path = write_model(tmp_path / "model.gguf", model, settings={"context_length": 4096})
    with llama_server(path, tmp_path / "log", "-c", "8192", "-np", "2", "--no-warmup"):
        logged = parsed("plan", "--config", path, "--engine-log", tmp_path / "log")["engine_log"]
    assert logged["tokens"] == 8192
    assert logged["planned_kv_bytes"]["fp16"] == pytest.approx(logged["kv_bytes"], abs=0.01 * 2**20)  # as it rounds


def test_a_model_that_wants_half_a_character_fails_no_request(checkpoint, ggufs, tmp_path):
    vocabulary = json.loads((checkpoint / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    asked = {"prompt": [1000], "max_tokens": 3, "logit_bias": [[vocabulary["\xa9"], 100]]}  # a continuation byte
    with llama_server(ggufs["Q8_0"], tmp_path / "log", "-c", "256") as url:
        answer = httpx.post(
            f"{url}/v1/completions", json=asked | ENGINES["llamacpp"].extensions, trust_env=False, timeout=60
        )
    assert answer.json()["usage"]["completion_tokens"] == 3


def test_a_request_rate_is_searched_and_a_perplexity_is_refused(ggufs, tmp_path):
    saved = tmp_path / "rate.json"
    with llama_server(ggufs["Q8_0"], tmp_path / "log", "-c", "1024", "-np", "2") as url:
        assert "llamacpp at http://127.0.0.1" in (line := refusal("perplexity", "--base-url", url))
        assert "gives no log-probabilities of the prompt" in line
        load = "latency", "--base-url", url, *BRIEFLY, "--input-len=8"
        printed(*load, "--request-rate=4,8", "--save", saved)
        search = "--request-rate=4", "--max-request-rate=8", "--max-ttft=60000", "--iters=1"
        assert "is at least 8 a second" in printed(*load, *search)
    infos = [record["extra_info"] for record in json.loads(saved.read_text())["benchmarks"]]
    assert {(info["completed"], info["metrics"]["output_tokens_mean"]) for info in infos} == {(2, 6)}
    assert [row["request_rate"] for row in parsed("report", saved)["rows"]] == [4, 8]


def test_a_full_context_and_the_gate(ggufs, tmp_path, command):
    with llama_server(ggufs["Q8_0"], tmp_path / "log", "-c", "256", "-np", "1") as url:
        once = ("latency", "--base-url", url, "--warmup=0", "--iters=1")
        assert "exceeds the available context size" in refusal(*once, "--input-len=300")
        info = parsed(*once, "--input-len=250", "--output-len=100")["benchmarks"][0]["extra_info"]
        assert (info["short"], info["metrics"]["output_tokens_mean"]) == (1, 6)

        case = [f"--serving-url={url}", *(option.replace("--", "--serving-") for option in BRIEFLY)]
        run = f"--benchmark-json={tmp_path / 'run.json'}"
        outcome = command(
            "-m", "pytest", "bench/test_serving.py", "-m", "serving", "-p", "no:cacheprovider", run, *case
        )
    assert outcome.code == 0, outcome.output
    assert parsed("report", tmp_path / "run.json")["rows"][0]["engine"] == "llamacpp"
