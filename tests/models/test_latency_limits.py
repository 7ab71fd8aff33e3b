"""Streams whose times would mislead, and the search for the highest concurrency within limits."""

import errno
import itertools
import json
import socket
import time

import pytest

from quantbench.models.latency.metrics import summarize
from quantbench.models.latency.search import Sweep, highest_within
from quantbench.models.latency.stream import Reply
from quantbench.results.details import LatencyLimits
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run
from support.fake_server import DONE, event, fake_server, stream, token, usage
from support.serving_support import invoke, parsed, printed, refusal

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
    assert {row["highest_concurrency_within_limits"] for row in parsed("report", *files)["rows"]} == {13}


@pytest.mark.parametrize(("chunks", "has_speedup"), [(16, True), (4, False), (15, False), (32, False)])
def test_uncounted_replies_have_a_speed_up_only_if_their_chunks_show_the_length(server, tmp_path, chunks, has_speedup):
    printed(*latency(server), "--label=whole", "--save", tmp_path / "whole.json")
    pieces = [*[token()] * (chunks - 1), token(finish_reason="length"), DONE]
    silent = info(*latency(server, *pieces), "--label=silent", "--save", tmp_path / "silent.json")
    assert silent["short"] == (chunks < 16)
    for base in ("whole", "silent"):
        rows = parsed("report", tmp_path / "whole.json", tmp_path / "silent.json", "--base", base)["rows"]
        assert (rows[1]["speedup"] is not None) == has_speedup


UNDER_A_LIMIT = """
import resource, sys
from quantbench.cli import app

resource.setrlimit(resource.RLIMIT_NOFILE, (32, int(sys.argv[1])))
app(sys.argv[2:])
"""


def test_the_soft_limit_on_open_files_is_raised_and_the_hard_one_is_named(server, command):
    search = *latency(server, 0.05, *[token()] * 16, *END), "--max-ttft=60000", "--max-concurrency=64"
    outcome = command("-c", UNDER_A_LIMIT, 64, *search)
    assert "this client's hard limit on open files is 64" in outcome.error_line()
    assert "60000 ms is at least 32" in outcome.output
    assert "FAILED" not in outcome.output


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (OSError(errno.EMFILE, "Too many open files"), "open files"),
        (OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address"), "local ports"),
        (RuntimeError("can't start new thread"), "threads"),
    ],
)
def test_a_limit_of_the_client_is_never_a_failed_request(server, monkeypatch, error, named):
    connect, calls = socket.socket.connect, itertools.count()

    def connect_until_the_limit(*arguments):
        if server.requests and next(calls):  # the second client at concurrency 2
            raise error
        return connect(*arguments)

    monkeypatch.setattr(socket.socket, "connect", connect_until_the_limit)
    result = invoke(*latency(server), "--max-ttft=60000")
    assert f"this client, not the server, has reached its limit on {named}" in result.stderr
    assert (result.exit_code, "is at least 1" in result.stdout, "FAILED" in result.stdout) == (1, True, False)


def test_a_search_that_the_client_held_back_gives_a_lower_bound(server, tmp_path, monkeypatch):
    monkeypatch.setattr("quantbench.models.latency.workload.MAX_PROMPT_TOKENS", 16)
    assert "the search stopped at this client's limit of 16" in printed(*latency(server), "--max-ttft=60000")

    sweep = Sweep(made_up, LatencyLimits(ttft_ms=250))
    sweep.search(1024)
    sweep.results[2].is_client_bound = True
    assert "at least 2" in printed("report", write_run(tmp_path / "run.json", Run.of(sweep.records)))


def test_a_client_that_waits_for_a_core_says_that_the_delay_is_its_own(server, monkeypatch):
    monkeypatch.setattr("quantbench.models.latency.sending.seconds_waited", time.perf_counter)  # it always waits
    assert "busy, so the times include its own delay" in printed(*latency(server, token(), 1.1, token(), *END))


def test_a_finished_run_outlives_a_server_that_dies_under_the_next(server, tmp_path):
    printed(*latency(server), "--save", tmp_path / "run.json")
    finished, whole = (tmp_path / "run.json").read_text(), server.answer
    server.answer = lambda request: whole(request) if len(server.requests) < 3 else stream()
    assert "run.partial.json" in invoke(*latency(server), "--concurrency=1,2", "--save", tmp_path / "run.json").stderr
    assert (tmp_path / "run.json").read_text() == finished
