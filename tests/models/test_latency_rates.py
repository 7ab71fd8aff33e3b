"""The open loop, and the search for the highest rate within limits."""

import json
import threading

import numpy as np
import pytest
from scipy import stats

from quantbench.models.latency.arrivals import Arrivals, is_falling_behind, load_metrics, most_in_flight, usual_requests
from quantbench.models.latency.search import Sweep, highest_within
from quantbench.models.latency.stream import Reply
from quantbench.report.latency_table import latency_sheets
from quantbench.results.details import LatencyLimits
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run
from support.fake_server import fake_server
from support.serving_support import parsed, printed, refusal


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


def latency(server, *options):
    return "latency", "--base-url", server.url, "--input-len=8", "--output-len=3", "--warmup=0", *options


def test_the_gaps_are_exponential_at_the_exact_rate_and_follow_the_seed():
    times = Arrivals(8, 4000, seed=0).times()
    assert times[-1] == pytest.approx(4000 / 8)
    assert stats.kstest(np.diff(times), "expon", args=(0, 1 / 8)).pvalue > 0.01
    assert times == Arrivals(8, 4000, seed=0).times() != Arrivals(8, 4000, seed=1).times()
    assert (usual_requests(0.1), usual_requests(8)) == (20, 240)


def test_no_request_waits_for_a_reply(server):
    """The server answers none until all have come, which no closed loop of fewer clients survives."""
    everyone, answer = threading.Barrier(6), server.answer
    server.answer = lambda request: (everyone.wait(30), answer(request))[1]
    (record,) = parsed(*latency(server, "--request-rate=100", "--num-prompts=6", "--seed=3"))["benchmarks"]
    info = record["extra_info"]
    assert (record["name"], info["workload"]) == ("serving[org/model-r100]", "8 tokens in, 3 out, 100 requests/s")
    assert [info[name] for name in ("request_rate", "arrival_seed", "completed", "concurrency")] == [100, 3, 6, 6]
    assert len({tuple(request["prompt"]) for request in server.requests}) == 6


def test_no_request_leaves_before_its_time(server, monkeypatch):
    sent = []
    monkeypatch.setattr(
        "quantbench.models.latency.load_generator.most_in_flight", lambda replies: sent.extend(replies) or 1
    )
    parsed(*latency(server, "--request-rate=50", "--iters=5"))
    gaps = np.diff(Arrivals(50, 5, 0).times())
    assert np.diff(sorted(reply.due for reply in sent)) == pytest.approx(gaps, abs=1e-6)  # after a year's uptime too
    assert all(reply.sent >= reply.due for reply in sent)


def test_an_infinite_rate_sends_all_at_once(server):
    (record,) = parsed(*latency(server, "--request-rate=inf", "--iters=3"))["benchmarks"]
    assert (record["extra_info"]["concurrency"], len(server.requests)) == (3, 3)


def queued(arrivals, seconds_a_request):
    """The replies of a server that takes one request at a time."""
    replies, free = [], 0.0
    for due in arrivals.times():
        free = max(free, due) + seconds_a_request
        replies.append(Reply(due, [free], due=due))
    return replies


@pytest.mark.parametrize(("rate", "falls_behind"), [(2, False), (5, False), (8, False), (13, True), (20, True)])
def test_a_queue_that_grows_is_told_from_one_that_comes_and_goes(rate, falls_behind):
    arrivals = Arrivals(rate, usual_requests(rate), 0)
    metrics = load_metrics(queued(arrivals, 0.1), arrivals)
    assert is_falling_behind(metrics) == falls_behind
    if falls_behind:  # each second brings rate x 0.1 s of work, and takes one away
        assert metrics["ttft_growth"] == pytest.approx(rate * 0.1 - 1, abs=0.1)


def test_the_most_requests_in_flight():
    assert most_in_flight([Reply(0, [3]), Reply(1, [2]), Reply(1.5, [5]), Reply(4, [6])]) == 3


def made_up(rate, label="fp8", **more):
    """TTFT is 100 ms for each request a second."""
    metrics = {"ttft_p90_ms": 100 * rate, "e2e_p50_ms": 100 * rate, "output_tok_per_s": 5 * rate, "load_s": 300} | more
    details = {"kind": "serving", "label": label, "concurrency": 7, "request_rate": rate, "metrics": metrics}
    return Record.from_samples(f"{label}{rate}", [1.0], details)


@pytest.mark.parametrize("first", [0.5, 13.5, 100])
def test_the_search_ends_within_a_tenth_of_the_highest_rate(first):
    sweep = Sweep(made_up, LatencyLimits(ttft_ms=1350))
    sweep.search_rates(first, 1024)
    within, past = highest_within(sweep.outcomes)
    assert within <= 13.5 < past <= 1.1 * within
    assert len(sweep.records) <= 10


@pytest.mark.parametrize(("limit", "expected"), [(1e6, (12, None)), (1, (0, 0.5))])
def test_the_search_has_a_ceiling_and_a_floor(limit, expected):
    sweep = Sweep(made_up, LatencyLimits(ttft_ms=limit))
    sweep.search_rates(4, 12)
    assert highest_within(sweep.outcomes) == expected


@pytest.mark.parametrize(
    ("above_4", "said"),
    [
        ({"ttft_growth": 0.2}, "is 4 a second, at 20.0 output tokens/s; 4.36 is past"),
        ({"late_p90_ms": 20_000}, "is at least 4 a second, at 20.0 output tokens/s; 4.36 is past, but this client"),
        ({"load_s": 0.1}, "no higher one was measured. That load was too brief"),
    ],
)
def test_a_rate_counts_only_if_it_was_sent_and_borne(above_4, said):
    sweep = Sweep(lambda rate: made_up(rate, **above_4 if rate > 4 else {}), LatencyLimits(ttft_ms=1e6))
    sweep.search_rates(4, 8)
    for result in sweep.results:  # which the table of each load wants
        names = [
            f"{time}_{kind}_ms" for time in ("ttft", "tpot", "itl", "e2e") for kind in ("mean", "p50", "p90", "p99")
        ]
        result.metrics = (
            dict.fromkeys([*names, "total_tok_per_s", "requests_per_s", "output_tokens_mean"]) | result.metrics
        )
    assert said in latency_sheets(sweep.records)[-1].title


def test_the_command_searches_from_one_rate_and_measures_several(server, tmp_path):
    def rates(*options, code=0):
        text = printed(*latency(server, "--iters=1", "--save", tmp_path / "run.json", *options), code=code)
        saved = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
        return [record["extra_info"]["request_rate"] for record in saved], text

    found, text = rates("--request-rate=100", "--max-request-rate=300", "--max-ttft=60000")
    assert (found, "request rate within p90 TTFT 60000 ms is at least 300 a second" in text) == ([100, 200, 300], True)
    assert rates("--request-rate=300,100", "--max-ttft=60000")[0] == [100, 300]
    assert "No request rate is within" in rates("--request-rate=800", "--max-ttft=0.001", code=1)[1]


def test_the_report_compares_at_the_same_rate_and_never_with_a_concurrency(tmp_path):
    sweep = Sweep(made_up, LatencyLimits(ttft_ms=850))
    sweep.search_rates(4, 1024)
    closed = Record.from_samples("c", [1.0], made_up(8, "bf16").extra_info() | {"request_rate": None, "concurrency": 8})
    base = [made_up(4, "bf16", e2e_p50_ms=600), closed]
    files = write_run(tmp_path / "fp8.json", Run.of(sweep.records)), write_run(tmp_path / "bf16.json", Run.of(base))
    rows = [row for row in parsed("report", *files)["rows"] if row["label"] == "fp8"]
    assert {row["request_rate"]: row["speedup"] for row in rows if row["speedup"]} == {4: 1.5}
    assert {(row["highest_request_rate_within_limits"], row["concurrency"]) for row in rows} == {(8, None)}
    assert "fp8 p90 TTFT 850 ms 8 40.0" in [" ".join(line.split()) for line in printed("report", *files).splitlines()]

    (tmp_path / "report.json").write_text(printed("report", *files, "--json"))
    again = parsed("report", tmp_path / "report.json")["rows"]
    assert [row["speedup"] for row in again] == [row["speedup"] for row in parsed("report", *files)["rows"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((f"--request-rate={rate}", "--request-rate cannot be") for rate in ("0", "-1", "nan", "fast", "5000")),
        ("--request-rate=2 --concurrency=4", "has no concurrency"),
        ("--request-rate=2 --max-concurrency=4", "has no concurrency"),
        ("--request-rate=2,inf", "beside other rates"),
        ("--request-rate=inf --iters=2000", "--iters cannot be 2000"),
        ("--request-rate=2 --iters=0", "iters cannot be 0"),
        ("--request-rate=2 --max-request-rate=4", "ends a search"),
        ("--request-rate=2 --max-request-rate=1 --max-ttft=5", "--max-request-rate cannot be 1"),
    ],
)
def test_bad_options_get_one_line_before_any_request(server, options, message):
    assert message in refusal(*latency(server, *options.split()))
    assert not server.seen
