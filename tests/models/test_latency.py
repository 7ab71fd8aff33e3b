"""The latency client against fakes of each engine, and against captured replies."""

import itertools
import json
import socket
import threading
import time

import pytest

from quantbench.models.latency import discovery
from quantbench.models.latency.metrics import summarize
from quantbench.models.latency.stream import Reply
from support.fake_server import (
    CUT,
    DONE,
    STALL,
    as_json,
    capture,
    completion,
    event,
    fake_server,
    stream,
    token,
    usage,
)
from support.samples import read_records
from support.serving_support import invoke, parsed, printed, refusal

pytest_plugins = ["support.latency_fixtures"]


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


def briefly(server, *options):
    return "latency", "--base-url", server.url, "--input-len=8", "--output-len=3", "--warmup=0", "--iters=2", *options


def measured(server, *options, code=0):
    return parsed(*briefly(server, *options), code=code)["benchmarks"][0]["extra_info"]


@pytest.mark.parametrize(
    ("engine", "version", "settings"),
    [
        ("vllm", "1.2.3", {"max_model_len": 4096}),
        ("sglang", "1.2.3", {"kv_cache_dtype": "fp8_e4m3", "max_total_num_tokens": 999}),
        ("trtllm", "1.2.3", {}),
        (
            "llamacpp",
            "b1-3c585b3",
            {"n_ctx": 1024, "total_slots": 2, "n_vocab": 49152, "n_params": 134515008, "size": 143025408},
        ),
        ("openai", None, {}),
    ],
)
@pytest.mark.usefixtures("no_verdict_on_pace")
def test_each_engine_is_recognized_and_spoken_to_in_its_dialect(engine, version, settings, tmp_path):
    with fake_server(engine) as server:
        text = printed(*briefly(server, "--warmup=1", "--save", tmp_path / "run.json"))
    (info,) = (record["extra_info"] for record in read_records(tmp_path / "run.json"))
    assert (info["engine"], info["server"]["version"], info["server"]["settings"]) == (engine, version, settings)
    assert (info["completed"], info["metrics"]["output_tokens_mean"], info["warnings"]) == (2, 3, [])
    assert [request.get("ignore_eos", False) for request in server.requests] == [engine != "openai"] * 3
    assert all(word in text for word in ("TTFT", "TPOT", "ITL", "E2E", "p99", version or "not reported", *settings))
    assert not any(private in (tmp_path / "run.json").read_text() for private in ("/srv", "own-key", "127.0.0.1"))


def test_the_metrics_are_those_of_vllm_bench_serve():
    slow = Reply(0.0, [0.5, 0.7, 1.1], output_tokens=7, prompt_tokens=10)  # three tokens to a chunk, after the first
    fast = Reply(1.0, [1.1, 1.3, 2.0], output_tokens=4, prompt_tokens=10)
    single = Reply(1.0, [1.3], output_tokens=1, prompt_tokens=10)
    expected = {"ttft_mean_ms": 300, "ttft_p50_ms": 300, "ttft_p90_ms": 460, "ttft_p99_ms": 496, "tpot_mean_ms": 200}
    expected |= {"itl_mean_ms": 375, "itl_p50_ms": 300, "e2e_p50_ms": 1000, "e2e_mean_ms": 800}
    expected |= {"output_tok_per_s": 6, "total_tok_per_s": 21, "requests_per_s": 1.5}
    metrics = summarize([slow, fast, single])
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert summarize([single])["tpot_mean_ms"] is None


@pytest.mark.parametrize(("tokens", "gap"), [(2, 100), (3, 50)])
def test_a_closing_chunk_is_no_gap_unless_it_may_be_a_token(tokens, gap):
    reply = Reply(0.0, [0.1, 0.2, 0.2], ends_without_text=True, output_tokens=tokens)
    assert summarize([reply])["itl_mean_ms"] == pytest.approx(gap)


def test_the_clock_runs_from_the_request_and_not_from_the_headers(server):
    server.answer = lambda _: time.sleep(0.1) or stream(0.1, token(), token("", "length", usage=usage(3)), DONE)
    assert measured(server, "--iters=1")["metrics"]["ttft_mean_ms"] >= 200  # a busy machine can only add to it


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("llamacpp_stream_multibyte", 12), ("llamacpp_stream_usage", 3), ("transformers_stream_usage", 3)],
)
def test_captured_streams_count_tokens_and_not_chunks_however_they_are_cut(server, name, tokens):
    _, _, (body,) = capture(name)
    body = b": keep-alive\r\n\r\n" + body.replace(b"\n", b"\r\n")
    server.answer = lambda _: stream(*(body[i : i + 7] for i in range(0, len(body), 7)))
    metrics = measured(server, "--output-len=12")["metrics"]
    assert metrics["output_tok_per_s"] * metrics["duration_s"] == pytest.approx(2 * tokens)


def test_a_token_may_hold_unicode_line_breaks(server):
    server.answer = lambda _: stream(token("\u2028\x85"), token("\u2029", "length", usage=usage(3)), DONE)
    assert measured(server)["failed"] == 0


def test_no_prompt_is_sent_twice_and_all_are_in_the_vocabulary(server):
    server.routes["/v1/models"] = as_json({"data": [{"id": "tiny", "meta": {"n_vocab": 300}}]})
    for _ in range(2):
        parsed(*briefly(server, "--warmup=1", "--concurrency=1,3", "--input-len=40"))
    prompts = [tuple(request["prompt"]) for request in server.requests]
    assert len({prompt[:8] for prompt in prompts}) == len(prompts) == 2 * (1 + 3) * (1 + 2)
    assert {len(prompt) for prompt in prompts} == {40}
    assert all(0 <= id < 300 for prompt in prompts for id in prompt)


def test_all_clients_are_in_flight_at_once(server):
    everyone = threading.Barrier(120, timeout=30)  # more than httpx's default pool
    server.answer = lambda request: [everyone.wait(), completion("vllm", request)][1]
    assert measured(server, "--concurrency=120", "--iters=1")["completed"] == 120


@pytest.mark.parametrize(
    ("counts", "warning"),
    [
        (usage(2), "2 of 2 replies were short of 3 tokens"),
        (usage(3, cached=7), "2 of 2 replies had a cached prompt"),
        (usage(3, prompt=4), "counted 4 tokens in a prompt, not 8"),
        (None, "chunks are not tokens"),
    ],
)
def test_replies_that_would_mislead_get_a_warning(server, counts, warning):
    server.answer = lambda _: stream(token(), token(finish_reason="length", usage=counts), DONE)
    assert warning in printed(*briefly(server))
    assert (measured(server)["metrics"]["output_tok_per_s"] is None) == (counts is None)


FAILURES = {
    "HTTP 400 (Prompt contains invalid tokens)": capture("llamacpp_err_oov"),
    "exceeds the available context size (1024 tokens)": capture("llamacpp_err_too_long_stream"),
    "HTTP 422 (Unexpected fields in the request": capture("transformers_ignore_eos"),
    "HTTP 500 (out of memory)": as_json({"object": "error", "message": "out of\nmemory", "code": 500}, 500),
    "HTTP 502 (<html> [2J": (502, "text/html", [b"<html>\n\x1b[2J" + b"x" * 9999]),
    "HTTP 200, but no event stream": as_json({"choices": [{"text": "all at once"}]}),
    "an error inside the stream (engine died)": stream(token(), event(error={"message": "engine died"}), DONE),
    "an error inside the stream (flat)": stream(token(), event(object="error", message="flat"), DONE),
    "gave the request up": stream(token(), token("", "abort"), DONE),
    "cut after 2 chunks": stream(token(), token(), CUT),
    "cut after 1 chunks": stream(token(), b'data: {"choi'),
    "a malformed event": stream(token(), b"data: {nope\n\n", DONE),
    "without a token": stream(DONE),
    "stalled: no end within 1 s": stream(token(), STALL),
    "stalled: no end within 1 s, after 0 chunks": stream(*[b": ping\n\n", 0.1] * 100),
}


@pytest.mark.parametrize("line", FAILURES)
def test_each_failure_gets_one_line_and_saves_nothing(server, line, tmp_path, monkeypatch):
    discover = discovery._discover  # on a busy machine, that could take the one second
    monkeypatch.setattr(discovery, "_discover", lambda *arguments: discover(*arguments[:-1], timeout=60))
    server.answer = lambda _: FAILURES[line]
    said = refusal(*briefly(server, "--timeout=1" if "stalled" in line else "--timeout=60", "--save", tmp_path / "run"))
    assert line in said
    assert len(said) < 500
    assert len(server.requests) == (1 if "stalled" in line else 2)
    assert not list(tmp_path.iterdir())


def test_a_refused_connection_gets_one_line():
    with socket.socket() as held:  # bound and not listening, so that nobody else has the port
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        assert f"cannot connect to http://{address} (connection refused)" in refusal("latency", "--base-url", address)


def test_failed_requests_are_counted_and_not_averaged_in(server):
    good = stream(0.05, token(), token("", "length", usage=usage(3)), DONE)
    answers = itertools.cycle(
        [stream(token(usage=usage(99)), CUT), good, as_json({"error": "/srv/m is busy"}, 429), good]
    )
    server.answer = lambda _: next(answers)
    (record,) = parsed(*briefly(server, "--iters=8"), code=1)["benchmarks"]
    info = record["extra_info"]
    assert (info["completed"], info["failed"], info["metrics"]["output_tokens_mean"]) == (4, 4, 3)
    assert [error.split(": ")[:2] for error in info["errors"]] == [
        ["2 failed", "the stream was cut after 1 chunks"],
        ["2 failed", "HTTP 429 (... is busy)"],
    ]
    assert record["stats"]["min"] >= 0.05


def test_earlier_levels_outlive_a_server_that_dies(server, tmp_path):
    server.answer = lambda request: completion("vllm", request) if len(server.requests) <= 2 else stream(CUT)
    result = invoke(*briefly(server, "--concurrency=1,2", "--json", "--save", tmp_path / "run.json"))
    assert (result.exit_code, "no request succeeded at concurrency 2" in result.stderr) == (1, True)
    assert read_records(tmp_path / "run.json") == json.loads(result.stdout)["benchmarks"]


def test_a_server_that_refuses_token_ids_gets_words():
    with fake_server("openai") as server:
        server.routes["/v1/models"] = capture("transformers_models")
        replies = {list: capture("transformers_tokenids"), str: capture("transformers_stream_usage")}
        server.answer = lambda request: replies[type(request["prompt"])]
        info = measured(server)
    assert info["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert info["workload"].startswith("8 words in")
    assert len(server.requests[-1]["prompt"].split()) == 8


@pytest.mark.parametrize(
    ("served", "name"),
    [
        ("/home/someone/models/tiny-fp8/", "tiny-fp8"),
        ("models/tiny-Q8_0.gguf", "tiny-Q8_0"),
        ("C:\\models\\tiny.gguf", "tiny"),
        ("/cache/models--org--tiny/snapshots/0123", "tiny"),
    ],
)
def test_a_models_path_is_sent_and_not_kept(server, served, name):
    server.routes["/v1/models"] = as_json({"data": [{"id": served}, {"id": "adapter", "parent": served}]})
    assert measured(server)["model"] == name
    assert server.requests[0]["model"] == served


def test_the_model_and_the_engine_are_never_guessed_silently(server):
    assert "does not list other" in measured(server, "--model=other")["warnings"][0]
    assert "says that it is vllm" in measured(server, "--engine=llama.cpp")["warnings"][0]
    server.routes["/v1/models"] = as_json({"data": [{"id": "one"}, {"id": "two"}]})
    assert "several models (one, two)" in refusal(*briefly(server))
    server.routes.clear()
    assert "no model" in refusal(*briefly(server))
    assert measured(server, "--model=one")["completed"] == 2


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/completions"])
def test_the_url_may_be_written_as_for_other_clients(server, ending):
    assert measured(server, "--base-url", server.url + ending)["engine"] == "vllm"
    assert server.seen[-1][0] == "/v1/completions"


@pytest.mark.parametrize(
    "option",
    [
        *("--input-len=0", "--output-len=-1", "--iters=0", "--warmup=-1", "--timeout=nan", "--timeout=0"),
        *("--concurrency=1,0", "--concurrency=", "--concurrency=many", "--concurrency=9999", "--vocab-size=1"),
        *("--engine=tgi", "--save=.", "--base-url=", "--base-url=ftp://", "--api-key-env=QUANTBENCH_UNSET"),
        "--input-len=9000000 --concurrency=64",
    ],
)
def test_bad_options_are_refused_before_any_request(server, option):
    refusal(*briefly(server, *option.split()))
    assert not server.seen


@pytest.mark.slow
def test_the_serving_case_gates_a_server(server, command, tmp_path):
    def case(*options):
        fixed = ["-m", "serving", "-p", "no:cacheprovider", f"--benchmark-storage={tmp_path}", "--serving-warmup=0"]
        lengths = ["--serving-input-len=8", "--serving-output-len=3", "--serving-iters=3"]
        return command("-m", "pytest", "bench/test_serving.py", *fixed, *lengths, *options)

    assert "add --serving-url" in case().output
    saved = case(f"--serving-url={server.url}", "--serving-concurrency=1,2", "--benchmark-save=first")
    assert (saved.code, saved.output.count("TTFT")) == (0, 2), saved.output

    def slow_and_then_short(request):
        is_short = len(server.requests) > 4 * 3  # once the first case has used up its retries
        return stream(0.0 if is_short else 0.2, token(), token("", "length", usage=usage(3 - is_short)), DONE)

    server.requests.clear()
    server.answer = slow_and_then_short
    gated = case(f"--serving-url={server.url}", "--serving-concurrency=1,2", "--benchmark-compare")
    assert gated.code == 1
    assert all(said in gated.output for said in ("slower than 0001_first.json", "short of 3 tokens", "2 failed"))
