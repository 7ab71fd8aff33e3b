"""choose, export, serve, verify: replayed from a real vLLM that served SmolLM2 as W8A8. See fixtures/wire."""

import hashlib
import json
import lzma

import pytest

from support.fake_server import WIRE, as_json, capture, fake_server
from support.samples import ROOT, write_json
from support.serving_support import parsed, printed, refusal

RUNS = ROOT / "fixtures" / "runs"
CHOICE = RUNS / "choice3.json"  # that made the export
BENCH = json.loads((WIRE / "vllm_bench_serve.json").read_text())


def captured(name):
    return json.loads(lzma.decompress((WIRE / f"{name}.json.xz").read_bytes()))


@pytest.fixture
def replies():
    return captured("vllm_perplexity")


@pytest.fixture
def server(replies):
    """It answers only the very requests that vLLM was sent."""

    def answer(request):
        digest = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:12]
        return as_json(replies[digest]) if digest in replies else as_json({"error": "never captured"}, 418)

    with fake_server() as running:
        running.routes, running.answer = (
            {route: as_json(replies[route]) for route in ("/v1/models", "/version")},
            answer,
        )
        yield running


def test_the_export_is_scored_on_the_windows_of_its_choice(server, tmp_path):
    found = parsed("perplexity", "--base-url", server.url, "--tokens=2048", "--save", tmp_path / "found.json")
    choice, then = (json.loads(path.read_text()) for path in (CHOICE, RUNS / "perplexity1.json"))
    assert (found["inputs_sha256"], found["tokens"]) == (choice["inputs_sha256"], choice["tokens"])
    assert found["window_losses"] == pytest.approx(then["window_losses"])

    choice["export"]["folder"] = "/models/smollm2-w8a8"  # as it was served
    (row,) = parsed("report", write_json(tmp_path / "choice.json", choice), tmp_path / "found.json")["rows"]
    assert (row["label"], row["choice_row"]) == ("smollm2-w8a8", "int8")  # by the export's folder
    assert row["perplexity_gap"] == pytest.approx(then["perplexity"] / choice["rows"][0]["cost"]["perplexity"] - 1)
    text = printed("report", CHOICE, RUNS / "perplexity1.json")
    assert "without VNNI" in text  # as that server's CPU was
    assert "1% off by chance" in text


def test_the_export_for_that_cpu_is_within_a_hundredth_of_its_prediction(server, replies, tmp_path):
    replies |= captured("vllm_perplexity_seven_bits")
    printed("perplexity", "--base-url", server.url, "--label=w8a8", "--save", tmp_path / "found.json")
    (row,) = parsed("report", WIRE / "vllm_perplexity_seven_bits_choice.json", tmp_path / "found.json")["rows"]
    assert row["choice_row"] == "int8"
    assert abs(row["perplexity_gap"]) < 0.01 < row["predicted_rise"]


def test_its_stream_and_its_refusal_are_read(server):
    command = "latency", "--base-url", server.url, "--input-len=8", "--output-len=3", "--warmup=0", "--iters=2"
    server.answer = lambda request: capture("vllm_stream_usage")
    info = parsed(*command, "--request-rate=100")["benchmarks"][0]["extra_info"]
    assert (info["engine"], info["server"]["version"], info["completed"], info["short"]) == ("vllm", "0.32.0", 2, 0)
    assert (info["metrics"]["input_tokens_mean"], info["metrics"]["output_tokens_mean"]) == (8, 3)
    server.answer = lambda request: capture("vllm_err_too_long")
    assert "cannot be greater than max_model_len=2048" in refusal(*command)


@pytest.mark.slow
def test_one_page_has_the_choice_the_perplexity_the_latency_and_the_plan(tmp_path):
    (planned,) = parsed("plan", "--config=llama-3.1-8b", "--weights=int8", "--kv=bf16", "--save", tmp_path / "plan")[
        "rows"
    ]
    files = CHOICE, RUNS / "perplexity1.json", RUNS / "serving4.json", tmp_path / "plan"
    printed("report", *files, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    shown = "Which format for SmolLM2", "Predicted and measured", ">44.129<", ">44.784<", ">+1.48%<", ">at least 1<"
    assert [words for words in (*shown, f">{planned['tokens']:,}<") if words not in page] == []


def test_the_samples_of_the_newest_formats_open():
    for sample in ("serving4", "report2"):
        assert [row["request_rate"] for row in parsed("report", RUNS / f"{sample}.json")["rows"]] == [0.25, 0.5, 1]


def bench_row(tmp_path, name="w8a8.json", without=(), **changes):
    fields = {field: value for field, value in (BENCH | changes).items() if field not in without}
    report = parsed("report", write_json(tmp_path / name, fields))
    return report["rows"][0] | {"notes": " ".join(report["notes"])}


def test_a_result_of_vllm_bench_serve_is_an_arm_at_its_rate():
    rows = parsed("report", WIRE / "vllm_bench_serve.json", RUNS / "serving4.json", "--base=int8")["rows"]
    ours, theirs = (row for row in rows if row["request_rate"] == 0.25)
    names = {"ttft_p50_ms": "median_ttft_ms", "tpot_mean_ms": "mean_tpot_ms", "e2e_p50_ms": "median_e2el_ms"}
    assert [theirs[name] for name in names] == [BENCH[name] for name in names.values()]
    assert (theirs["label"], theirs["output_tok_per_s"]) == ("vllm_bench_serve", BENCH["output_throughput"])
    assert theirs["speedup"] == ours["e2e_p50_ms"] / BENCH["median_e2el_ms"]


def test_it_has_no_speed_up_over_another_workload(tmp_path):
    for change in ({"total_output_tokens": 96}, {"burstiness": 0.5}, {"max_concurrency": 2}):
        other = write_json(tmp_path / "other.json", BENCH | change)
        rows = parsed("report", RUNS / "serving4.json", other)["rows"]
        assert [row["speedup"] for row in rows if row["label"] == "other"] == [None]


def test_what_its_options_change(tmp_path):
    assert bench_row(tmp_path, label="fp8")["label"] == "fp8"
    assert bench_row(tmp_path, "vllm-0.25qps-smollm2-w8a8-20261231-092432.json")["label"] == "smollm2-w8a8"
    assert bench_row(tmp_path, request_rate="inf")["concurrency"] == 6
    assert bench_row(tmp_path, request_rate="inf", max_concurrency=4)["concurrency"] == 4
    assert bench_row(tmp_path, without=["median_e2el_ms"])["e2e_p50_ms"] == pytest.approx(BENCH["median_e2el_ms"])
    failing = bench_row(tmp_path, without=["median_e2el_ms"], completed=4, failed=2)
    assert failing["e2e_p50_ms"] is None
    assert all(words in failing["notes"] for words in ("2 requests failed", "--percentile-metrics"))

    (tmp_path / "appended.json").write_text("\n".join(json.dumps(BENCH | {"request_rate": rate}) for rate in (1, 2.5)))
    assert [row["request_rate"] for row in parsed("report", tmp_path / "appended.json")["rows"]] == [1, 2.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completed": 0}, "no request of that run got a token"),
        ({"median_ttft_ms": "fast"}, "median_ttft_ms is 'fast'"),
        ({"request_rate": -1}, "not as `vllm bench serve` saves"),
        ({"ramp_up_strategy": "linear"}, "ramps up"),
    ],
)
def test_a_result_that_has_no_figures_gets_one_line(tmp_path, change, message):
    assert message in refusal("report", write_json(tmp_path / "bench.json", BENCH | change))
