"""A closed loop of a fixed number of clients: each sends its next request when its last has ended."""

import asyncio
import gc
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import httpx
from tqdm import tqdm

from quantbench.errors import InputError
from quantbench.models.latency.client_limits import allow_connections, naming_thread_limit
from quantbench.models.latency.discovery import Server
from quantbench.models.latency.metrics import end_to_end, first_token, is_buffered, reply_length, summarize
from quantbench.models.latency.stream import Failure, Reply, complete
from quantbench.models.latency.workload import Workload
from quantbench.results.conditions import Conditions
from quantbench.results.details import ServerInfo, ServingResult
from quantbench.results.record import Record

_BUSY_SHARE = 0.8  # of one core, above which chunks wait to be read
_NOTICEABLE = 0.05  # of a prompt or a reply; a few tokens match by chance, or are a BOS
_URL_OR_PATH = re.compile(r"[^\s(]*[/\\]\S*[/\\][^\s)]*")  # runs are shared


def measure_latency(server: Server, workload: Workload, concurrency: int, label: str | None = None) -> Record:
    """The samples are the end-to-end times. Raises InputError if no request succeeds."""
    if workload.vocab_size is None and type(vocabulary := server.settings.get("n_vocab")) is int and vocabulary > 1:
        workload = replace(workload, vocab_size=vocabulary)
    allow_connections(concurrency)
    try:
        _, cold_failures, _ = _send_all(server, workload, concurrency, workload.warmup, "warming up")
        replies, failures, busy = _send_all(server, workload, concurrency, workload.iters, "measuring")
    except Failure as failure:
        if server.engine == "openai" and failure.status in (400, 422) and not workload.as_text:
            return measure_latency(server, replace(workload, as_text=True), concurrency, label)
        raise InputError(f"no request succeeded at concurrency {concurrency}: {failure}") from None

    label = server.endpoint.clean(label or server.model, is_name=True)
    metrics = summarize(replies)
    result = ServingResult(
        label=label,
        engine=server.engine,
        model=server.model,
        concurrency=concurrency,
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
    result.warnings = server.warnings + _warnings(result, workload, len(cold_failures)) + _chunk_warnings(replies)
    samples, conditions = list(map(end_to_end, replies)), Conditions(workload=workload.describe(concurrency))
    return Record.of(f"serving[{label}-c{concurrency}]", samples, conditions, serving=result)


def _send_all(
    server: Server, workload: Workload, concurrency: int, rounds: int, doing: str
) -> tuple[list[Reply], list[Failure], float]:
    """The replies, the failures, and the share of the time that this thread was computing."""
    if not rounds:
        return [], [], 0.0
    bodies = workload.bodies(rounds * concurrency, server.engine, server.model_id)
    replies: list[Reply] = []
    failures: list[Failure] = []

    async def one_client(client: httpx.AsyncClient, own: Sequence[bytes], advance: Callable[[], object]) -> None:
        async with client:
            for body in own:
                try:
                    replies.append(await complete(client, server.endpoint, body, workload.timeout, workload.output_len))
                except Failure as failure:
                    failures.append(failure)
                    if failure.is_stall and not replies:
                        return  # a server that hangs costs one timeout, not one for each request
                advance()

    async def all_clients(advance: Callable[[], object]) -> float:
        # A pool for each, since httpx searches the whole of a pool for every request.
        clients = [server.endpoint.client() for _ in range(concurrency)]
        wall, cpu = time.perf_counter(), time.thread_time()
        await asyncio.gather(*(one_client(c, bodies[i::concurrency], advance) for i, c in enumerate(clients)))
        return (time.thread_time() - cpu) / (time.perf_counter() - wall)

    pace = 0.2 if sys.stderr.isatty() else 20
    title = f"{doing} at concurrency {concurrency}"
    with tqdm(total=len(bodies), desc=title, unit="request", delay=pace, mininterval=pace) as progress:
        gc.freeze()  # a collection that walks all of torch's objects, under pytest, would pass for a slow token
        try:
            with naming_thread_limit():
                busy = asyncio.run(all_clients(progress.update))
        finally:
            gc.unfreeze()
    if not replies:
        raise failures[0]
    return replies, failures, busy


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
