"""One streamed completion: when its chunks came and how many tokens they held, or why it failed."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import httpx

from quantbench.models.latency.client_limits import limit_behind, own_limit
from quantbench.models.latency.endpoint import Endpoint

MAX_BODY = 16 * 2**20  # of a reply that is no stream, and of one line in a stream

_ADVICE = {
    400: "check the lengths against the server's context, and the engine",
    404: "check the URL and the model's name",
    422: "check the engine; `openai` sends standard fields only",
    429: "lower the concurrency",
    503: "wait until it has loaded the model",
}


class Failure(Exception):
    """The message is one line, free of secrets."""

    def __init__(self, message: str, status: int = 0, is_stall: bool = False) -> None:
        super().__init__(message)
        self.status, self.is_stall = status, is_stall


@dataclass
class Reply:
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had choices
    ends_without_text: bool = False
    leading_empty: int = 0  # chunks without text, before the first that had some
    finish_reason: str | None = None
    is_finished: bool = False
    # From the server's usage, if it sends any.
    output_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    due: float = 0.0  # in an open loop: when it was to be sent


async def complete(client: httpx.AsyncClient, endpoint: Endpoint, body: bytes, timeout: float, asked: int) -> Reply:
    """`asked` is the request's max_tokens."""
    reply = Reply(perf_counter())

    async def start_clock(event: str, _: object) -> None:
        # Connecting, and waiting for our other streams to be set up, are the client's time.
        if event.endswith("send_request_body.started"):
            reply.sent = perf_counter()

    request = {"content": body, "headers": {"Content-Type": "application/json"}, "extensions": {"trace": start_clock}}
    has_begun = False
    try:
        async with (
            asyncio.timeout(timeout),
            client.stream("POST", endpoint.url("v1/completions"), **request) as response,  # type: ignore[arg-type]
        ):
            if response.status_code != 200 or "text/event-stream" not in response.headers.get("content-type", ""):
                raise failure_of_response(endpoint, response.status_code, await read_body(response))
            has_begun = True
            await _read_events(response, reply, endpoint)
    except TimeoutError:
        raise Failure(
            f"stalled: no end within {timeout:g} s, after {len(reply.arrivals)} chunks: "
            "see the server's log, or raise the timeout",
            is_stall=True,
        ) from None
    except httpx.HTTPError as error:
        if not has_begun:
            raise unreachable(endpoint, error) from None
        reply.is_finished = False
    if not reply.is_finished:
        raise Failure(f"the stream was cut after {len(reply.arrivals)} chunks: see the server's log")
    if not reply.arrivals or reply.output_tokens == 0:
        raise Failure("the stream ended without a token: see the server's log")
    if not reply.finish_reason and reply.output_tokens is None and len(reply.arrivals) - reply.leading_empty < asked:
        raise Failure(
            f"the stream ended after {len(reply.arrivals)} chunks for {asked} tokens, with no finish reason or usage: "
            "see the log of the server, and of any proxy"
        )
    return reply


async def read_body(response: httpx.Response, most_bytes: int = MAX_BODY) -> bytes:
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > most_bytes:
            break
    return bytes(body)


def unreachable(endpoint: Endpoint, error: httpx.HTTPError) -> Failure:
    """Raises InputError if the cause is on this side."""
    causes = _root_causes(error)
    if limit := limit_behind(causes):
        raise own_limit(limit) from None
    cause = causes[0]
    said = os.strerror(cause.errno).lower() if isinstance(cause, ConnectionError) and cause.errno else error
    if isinstance(error, httpx.ConnectError):
        return Failure(f"cannot connect to {endpoint.address} ({endpoint.clean(said)}): start it, or check the URL")
    return Failure(f"{endpoint.address} sent no HTTP reply ({endpoint.clean(said)}): check the URL and its log")


def _root_causes(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [cause for member in error.exceptions for cause in _root_causes(member)]
    return _root_causes(deeper) if (deeper := error.__cause__ or error.__context__) else [error]


def failure_of_response(endpoint: Endpoint, status: int, body: bytes, expected: str = "event stream") -> Failure:
    # Neither of the first two is quoted: a refusal may show part of the key, and a redirect may carry a token.
    if status in (401, 403):
        return Failure(f"HTTP {status}, not authorized: put the server's API key in {endpoint.key_variable}", status)
    if 300 <= status < 400:
        return Failure(f"HTTP {status}, a redirect, which is never followed: give the final URL", status)
    said = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        said = _error_in(json.loads(said)) or said
    if status == 200:
        return Failure(f"HTTP 200, but no {expected} ({endpoint.clean(said)}): check the URL", status)
    return Failure(f"HTTP {status} ({endpoint.clean(said)}): {_ADVICE.get(status, 'see its log')}", status)


def _error_in(event: Any) -> str | None:
    """vLLM and llama.cpp nest it, SGLang and TensorRT-LLM do not, and FastAPI has its own."""
    if not isinstance(event, dict):
        return None
    error = event if event.get("object") == "error" else event.get("error") or event.get("detail")
    return str(error.get("message") or error) if isinstance(error, dict) else error and str(error)


async def _read_events(response: httpx.Response, reply: Reply, endpoint: Endpoint) -> None:
    # Lines are cut as bytes: httpx's own aiter_lines also cuts at U+2028 and U+0085, which tokens can hold.
    rest = b""
    pieces: AsyncIterator[bytes] = response.aiter_bytes()
    async with aclosing(pieces):  # type: ignore[type-var]
        async for piece in pieces:
            now = perf_counter()
            *lines, rest = (rest + piece).split(b"\n")
            if any(_take_line(line, now, reply, endpoint) for line in lines):
                return
            if len(rest) > MAX_BODY:
                raise Failure(f"the stream has a line over the {MAX_BODY >> 20} MiB limit: check the URL")
    if rest.rstrip().endswith(b"[DONE]"):
        reply.is_finished = True


def _take_line(line: bytes, now: float, reply: Reply, endpoint: Endpoint) -> bool:
    """True at the end of the stream."""
    name, _, data = line.partition(b":")
    if name not in (b"data", b"error") or not (text := data.strip().decode(errors="replace")):
        return False  # the gap between events, or a comment that keeps the connection alive
    if text == "[DONE]":
        reply.is_finished = True
        return True
    try:
        event = json.loads(text)
        if error := _error_in(event) or (name == b"error" and text):
            raise Failure(f"an error inside the stream ({endpoint.clean(error)}): see the server's log")
        _take_event(event, now, reply)
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        raise Failure(f"a malformed event in the stream ({endpoint.clean(text)}): check the engine") from None
    return False


def _take_event(event: dict[str, Any], now: float, reply: Reply) -> None:
    if choices := event.get("choices"):
        reply.ends_without_text = not choices[0].get("text")
        if reply.ends_without_text and reply.leading_empty == len(reply.arrivals):
            reply.leading_empty += 1
        reply.arrivals.append(now)
        if (reason := choices[0].get("finish_reason")) in ("abort", "error", "cancelled", "timeout"):
            raise Failure(f"the server gave the request up (finish_reason {reason}): see its log")
        if reason:
            reply.is_finished, reply.finish_reason = True, str(reason)
    # llama.cpp sends it with the last choice, the others after it.
    if usage := event.get("usage"):
        reply.output_tokens = _count(usage.get("completion_tokens"))
        reply.prompt_tokens = _count(usage.get("prompt_tokens"))
        reply.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))


def _count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None
