"""Streams whose times would mislead, and the search for the highest concurrency within limits."""

import json

import pytest

from fake_server import DONE, event, fake_server, stream, token, usage
from quantbench.records.files import write_run
from quantbench.records.record import Record
from quantbench.records.run import Run
from quantbench.serving.metrics import summarize
from quantbench.serving.search import LatencyLimits, Sweep, highest_within
from quantbench.serving.stream import Reply
from serving_support import invoke, parsed, printed, refusal

END = (event(choices=[], usage=usage(16)), DONE)


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


def latency(server, *pieces):
    if pieces:
        server.answer = lambda request: stream(*pieces)
    return "latency", "--base-url", server.url, "--input-len=8", "--output-len=16", "--warmup=0", "--iters=1"


def info(*command):
    return parsed(*command)["benchmarks"][0]["extra_info"]


def test_a_stream_that_just_ends_is_a_failure(server):
    assert "after 2 chunks for 16 tokens" in refusal(*latency(server, token(), token(), DONE))
    assert info(*latency(server, *[token()] * 16, DONE))["completed"] == 1
    assert info(*latency(server, token(), token(finish_reason="stop"), DONE))["short"] == 1


def test_an_empty_first_chunk_is_not_the_first_token(server):
    measured = info(*latency(server, token(""), 0.1, *[token(), 0.001] * 16, *END))
    assert measured["metrics"]["ttft_p50_ms"] >= 100
    assert "not taken for a token" in measured["warnings"][0]


@pytest.mark.parametrize(
    ("arrivals", "tokens", "ttft", "tpot"),
    [
        ([0.001, 0.2, 0.22, 0.24], 3, 200, 20),  # more chunks than tokens
        ([0.001, 0.2, 0.28, 0.36], 9, 200, 20),  # several tokens to a chunk
        ([0.2, 0.22, 0.24, 0.26], 4, 200, 20),  # a token that has no text
    ],
)
def test_the_first_token_is_told_from_an_empty_chunk(arrivals, tokens, ttft, tpot):
    metrics = summarize([Reply(0.0, arrivals, leading_empty=1, output_tokens=tokens)])
    assert (metrics["ttft_p50_ms"], metrics["tpot_p50_ms"]) == pytest.approx((ttft, tpot))


@pytest.mark.parametrize(
    ("arrivals", "has_tpot"),
    [
        ([0.5] * 64, False),
        ([0.5], False),
        ([0.5 + 0.4 * (i // 20) + 1e-5 * i for i in range(64)], False),  # a buffer that fills
        ([9 + 0.001 * i for i in range(64)], True),  # a long prompt on a fast server
        ([0.5 + 0.08 * (i // 4) for i in range(64)], True),  # speculation
    ],
)
def test_chunks_that_were_held_back_give_no_tpot(arrivals, has_tpot):
    assert (summarize([Reply(0.0, arrivals, output_tokens=64)])["tpot_mean_ms"] is not None) == has_tpot


def test_a_buffering_proxy_is_named_and_meets_no_limit(server):
    command = latency(server, 0.2, token() * 16 + b"".join(END))
    assert "a proxy that buffers" in printed(*command)
    assert "--max-tpot needs a TPOT" in invoke(*command, "--max-tpot=50").stderr


def made_up(level, label="fp8"):
    """TTFT is 100 ms a client, and TPOT 10 ms more than one a client."""
    metrics = {"ttft_p90_ms": 100 * level, "tpot_p90_ms": 10 + level, "e2e_p50_ms": 1, "output_tok_per_s": 5 * level}
    details = {"kind": "serving", "label": label, "concurrency": level, "metrics": metrics}
    return Record.from_samples(f"{label}{level}", [1.0], details | {"failed": int(level > 50)})


@pytest.mark.parametrize(
    ("limits", "ceiling", "expected"),
    [
        (LatencyLimits(ttft_ms=1350), 1024, (13, 14)),
        (LatencyLimits(ttft_ms=1350, tpot_ms=16), 1024, (6, 7)),
        (LatencyLimits(tpot_ms=1000), 1024, (50, 51)),  # requests fail
        (LatencyLimits(tpot_ms=1000), 12, (12, None)),
        (LatencyLimits(ttft_ms=99), 1024, (0, 1)),
    ],
)
def test_the_search_finds_the_last_concurrency_within_the_limits(limits, ceiling, expected):
    sweep = Sweep(made_up, limits)
    sweep.search(ceiling)
    assert highest_within(sweep.outcomes) == expected
    assert len(sweep.records) == len(sweep.outcomes) <= 12


def test_the_command_searches_and_says_what_it_found(server, tmp_path):
    text = printed(*latency(server), "--max-ttft=60000", "--max-concurrency=3", "--save", tmp_path / "run.json")
    assert "within p90 TTFT 60000 ms is at least 3" in text
    saved = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert [record["extra_info"]["concurrency"] for record in saved] == [1, 2, 3]
    assert "No concurrency is within p50" in printed(*latency(server), "--max-ttft=0.001", "--percentile=50", code=1)
    assert "--max-tpot cannot be" in refusal(*latency(server), "--max-tpot=nan")


def test_the_report_sets_it_beside_the_capacity(tmp_path):
    sweep = Sweep(made_up, LatencyLimits(ttft_ms=1350))
    sweep.search(1024)
    write_run(tmp_path / "run.json", Run.of(sweep.records))
    (row,) = parsed("plan", "--config=llama-3.1-8b", "--weights=fp8", "--kv=bf16", "--save", tmp_path / "plan")["rows"]
    files = tmp_path / "run.json", tmp_path / "plan"
    expected = f"fp8 p90 TTFT 1350 ms 13 65.0 {int(row['concurrency'])} {row['tokens']:,}"
    assert expected in [" ".join(line.split()) for line in printed("report", *files).splitlines()]
    assert {each["highest_concurrency_within_limits"] for each in parsed("report", *files)["rows"]} == {13}
