"""One load on a server, from its warm-up to its record."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from quantbench.errors import InputError
from quantbench.models.latency.arrivals import Arrivals, load_metrics, load_warnings, most_in_flight, usual_requests
from quantbench.models.latency.client_limits import allow_connections
from quantbench.models.latency.discovery import Server
from quantbench.models.latency.metrics import end_to_end, first_token, is_buffered, reply_length, summarize
from quantbench.models.latency.sending import send_load
from quantbench.models.latency.stream import Failure, Reply
from quantbench.models.latency.workload import MAX_PROMPT_TOKENS, Workload, load_words
from quantbench.results.conditions import Conditions
from quantbench.results.details import ServerInfo, ServingResult
from quantbench.results.record import Record

_BUSY_SHARE = 0.8  # of one core, above which chunks wait to be read
_NOTICEABLE = 0.05  # of a prompt or a reply; a few tokens match by chance, or are a BOS
_URL_OR_PATH = re.compile(r"[^\s(]*[/\\]\S*[/\\][^\s)]*")  # runs are shared


def measure_latency(server: Server, workload: Workload, load: int | Arrivals, label: str | None = None) -> Record:
    """The load is a number of clients, or an open loop. The samples are the end-to-end times.

    Raises InputError if no request succeeds.
    """
    if workload.vocab_size is None and type(vocabulary := server.settings.get("n_vocab")) is int and vocabulary > 1:
        workload = replace(workload, vocab_size=vocabulary)
    arrivals, clients = (load, 1) if isinstance(load, Arrivals) else (None, load)
    rate, seed = (arrivals.rate, arrivals.seed) if arrivals else (None, None)
    words = load_words(clients, rate)
    allow_connections(clients)
    try:
        cold = send_load(server, workload, clients, workload.warmup, f"warming up for {words}")
        traffic = send_load(server, workload, load, workload.iters, f"measuring at {words}")
    except Failure as failure:
        if server.engine == "openai" and failure.status in (400, 422) and not workload.as_text:
            return measure_latency(server, replace(workload, as_text=True), load, label)
        raise InputError(f"no request succeeded at {words}: {failure}") from None

    label = server.endpoint.clean(label or server.model, is_name=True)
    replies, failures, busy = traffic.replies, traffic.failures, traffic.busy
    metrics = summarize(replies) | (load_metrics(replies, arrivals) if arrivals else {})
    result = ServingResult(
        label=label,
        engine=server.engine,
        model=server.model,
        concurrency=most_in_flight(replies) if arrivals else clients,
        request_rate=rate,
        arrival_seed=seed,
        input_len=workload.input_len,
        output_len=workload.output_len,
        metrics=metrics,
        completed=len(replies),
        failed=len(failures),
        short=sum(_is_short(reply, workload.output_len) for reply in replies),
        length_mean=statistics.fmean(map(reply_length, replies)),
        cached=sum((reply.cached_tokens or 0) > max(1, _NOTICEABLE * workload.input_len) for reply in replies),
        errors=[_URL_OR_PATH.sub("...", line) for line in _by_cause(failures)],
        server=ServerInfo(server.version, server.endpoint.port, server.settings),
        client_cpu_share=busy,
        is_client_bound=busy > _BUSY_SHARE and (metrics["duration_s"] or 0) > 1,
    )
    result.warnings = server.warnings + _warnings(result, workload, len(cold.failures)) + _chunk_warnings(replies)
    result.warnings += load_warnings(metrics)
    samples, conditions = list(map(end_to_end, replies)), Conditions(workload=workload.describe(words))
    name = f"r{rate:g}" if rate else f"c{clients}"
    return Record.of(f"serving[{label}-{name}]", samples, conditions, serving=result)


def measure_rate(
    server: Server, workload: Workload, rate: float, requests: int | None, seed: int, label: str | None = None
) -> Record:
    requests = requests or min(usual_requests(rate), MAX_PROMPT_TOKENS // workload.input_len)
    return measure_latency(server, workload, Arrivals(rate, requests, seed), label)


def _is_short(reply: Reply, asked: int) -> bool:
    """Without a count, "length" is no proof: the server's own cap or its context ends a reply in the same way."""
    if reply.output_tokens is not None:
        return reply.output_tokens < asked
    if reply.finish_reason not in (None, "length"):
        return len(reply.arrivals) < asked
    return len(reply.arrivals) < asked * (1 - _NOTICEABLE)  # half a character waits for the next token


def _chunk_warnings(replies: Sequence[Reply]) -> list[str]:
    warnings, of_all = [], f"of {len(replies)} replies began with a chunk without text"
    if skipped := sum(first_token(reply) > 0 for reply in replies):
        warnings.append(f"{skipped} {of_all}, which is not taken for a token; `vllm bench serve` would take it")
    taken = (reply for reply in replies if reply.leading_empty and not first_token(reply))
    if count := sum(len(reply.arrivals) != reply.output_tokens for reply in taken):
        warnings.append(f"{count} {of_all}, which is taken for a token: if it was none, TTFT is too low")
    if is_buffered(replies):
        warnings.append(
            "the chunks came many at once, as through a proxy that buffers: there is no TPOT or ITL, and TTFT "
            "includes that wait. Turn the buffering off, or measure the server itself"
        )
    return warnings


def _by_cause(failures: Sequence[Failure]) -> list[str]:
    """The commonest causes. Messages that differ only in a count or an id are one cause."""
    causes = [(failure.status, re.sub(r"\w*\d\w*", "", str(failure))) for failure in failures]
    return [f"{count} failed: {failures[causes.index(cause)]}" for cause, count in Counter(causes).most_common(5)]


def _warnings(result: ServingResult, workload: Workload, cold_failures: int) -> list[str]:
    metrics, of_all = result.metrics, f"of {result.completed} replies"
    prompt, output = metrics["input_tokens_mean"], metrics["output_tokens_mean"]
    warnings = []
    if cold_failures:
        warnings.append(f"{cold_failures} of the warm-up requests failed")
    if workload.as_text:
        warnings.append("the server refused token ids, so the prompts are random words")
    if prompt is not None and abs(prompt - workload.input_len) > max(2, _NOTICEABLE * workload.input_len):
        warnings.append(f"the server counted {prompt:.0f} tokens in a prompt, not {workload.input_len}")
    if output is None:
        warnings.append("the server did not count its tokens, and chunks are not tokens: no TPOT or tokens a second")
    if result.short and output is None:
        warnings.append(
            f"{result.short} {of_all} had too few chunks for {workload.output_len} tokens (the mean is "
            f"{result.length_mean:.1f}), so they count as short: have the server send its usage"
        )
    elif result.short:
        cause = "a standard server stops at end of text" if result.engine == "openai" else "check its context length"
        mean = f" (the mean is {output:.1f})"
        warnings.append(f"{result.short} {of_all} were short of {workload.output_len} tokens{mean}: {cause}")
    if result.cached:
        warnings.append(f"{result.cached} {of_all} had a cached prompt, so TTFT is too low: turn prefix caching off")
    if result.is_client_bound:
        warnings.append(f"this client was {result.client_cpu_share:.0%} busy, so the times include its own delay")
    return warnings
