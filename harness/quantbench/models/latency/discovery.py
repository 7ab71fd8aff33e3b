"""Asking a server what it is and what it serves."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from quantbench.checkpoints.architectures.decoder import model_name
from quantbench.errors import InputError
from quantbench.models.latency.client_limits import naming_thread_limit
from quantbench.models.latency.endpoint import Endpoint
from quantbench.models.latency.engines import ENGINES, engine_name
from quantbench.models.latency.stream import MAX_BODY, Failure, failure_of_response, read_body, unreachable
from quantbench.models.options import one_of

_LONGEST_WAIT = 30.0
# Only these are kept: SGLang's reply also holds its API key, its paths and its command line.
_SETTINGS = (
    *("max_model_len", "n_ctx", "total_slots", "n_vocab", "n_params", "size"),
    *("dtype", "quantization", "kv_cache_dtype", "tp_size", "dp_size", "context_length", "max_total_num_tokens"),
    *("max_running_requests", "chunked_prefill_size", "attention_backend", "disable_radix_cache"),
    "speculative_algorithm",
)


@dataclass
class Server:
    endpoint: Endpoint
    engine: str
    model_id: str = field(repr=False)  # what requests must say; it may be a path
    model: str
    version: str | None
    settings: dict[str, Any]
    warnings: list[str]


def find_server(
    engine: str | None, base_url: str | None, model: str | None, key_variable: str | None, timeout: float
) -> Server:
    name = None if engine is None else one_of("engine", engine_name(engine), ENGINES)
    usual = f"http://127.0.0.1:{ENGINES[name or 'openai'].port}"
    endpoint = Endpoint(usual if base_url is None else base_url, key_variable)
    try:
        with naming_thread_limit():
            return asyncio.run(_discover(endpoint, name, model, min(timeout, _LONGEST_WAIT)))
    except Failure as failure:
        raise InputError(str(failure)) from None


async def _discover(endpoint: Endpoint, engine: str | None, model: str | None, timeout: float) -> Server:
    try:
        listing = (await _answer(endpoint, "v1/models", timeout)).get("data")
    except Failure as failure:
        # A server need not list its models, but it must be there and let us in.
        if failure.status not in (200, 404, 405, 500, 501):
            raise
        listing = None
    cards = [card for card in listing if isinstance(card, dict)] if isinstance(listing, list) else []
    served = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
    model_id = model or _only_model(endpoint, served)
    card = served.get(model_id, {})

    warnings = []
    owners = [card.get("owned_by") for card in cards]
    found = next((name for name, known in ENGINES.items() if known.owner and known.owner in owners), "openai")
    engine = engine or found
    if found not in (engine, "openai") and engine != "openai":
        warnings.append(f"the engine was given as {engine}, and the server says that it is {found}")
    if served and not card:
        warnings.append(f"the server does not list {_name(endpoint, model_id)}; it has {_names(endpoint, served)}")

    info = await _first_answer(endpoint, ENGINES[engine].info_routes, timeout)
    facts = card | (card["meta"] if isinstance(card.get("meta"), dict) else {}) | info
    settings = {name: facts[name] for name in _SETTINGS if isinstance(facts.get(name), str | int)}
    settings |= {name: endpoint.clean(value) for name, value in settings.items() if isinstance(value, str)}
    version = info.get("version") or info.get("build_info")
    version = endpoint.clean(version) if version else None
    return Server(endpoint, engine, model_id, _name(endpoint, model_id), version, settings, warnings)


def _only_model(endpoint: Endpoint, served: dict[str, dict[str, Any]]) -> str:
    bases = [name for name, card in served.items() if not card.get("parent")]  # an adapter has a parent
    if len(bases) != 1:
        listed = f"several models ({_names(endpoint, served)})" if bases else "no model at /v1/models"
        raise InputError(f"{endpoint.address} lists {listed}: name the model, or check the URL")
    return bases[0]


def _names(endpoint: Endpoint, served: dict[str, Any]) -> str:
    return endpoint.clean(", ".join(_name(endpoint, name) for name in served))


def _name(endpoint: Endpoint, model_id: str) -> str:
    """A hub id stays whole, and a path loses its folders."""
    name = endpoint.clean(model_id, is_name=True).replace("\\", "/")
    if re.fullmatch(r"(\w[^/]*/)?[^/]+", name) and not name.lower().endswith(".gguf"):
        return name
    return model_name(Path(re.sub(r"(?i)\.gguf$", "", name)))


async def _first_answer(endpoint: Endpoint, routes: tuple[str, ...], timeout: float) -> dict[str, Any]:
    for route in routes:
        with suppress(Failure):
            return await _answer(endpoint, route, timeout)
    return {}


def ask(
    endpoint: Endpoint, route: str, request: dict[str, Any], timeout: float, most_bytes: int = MAX_BODY
) -> dict[str, Any]:
    """Posts one request whose reply is no stream. Raises Failure."""
    with naming_thread_limit():
        return asyncio.run(_answer(endpoint, route, timeout, request, most_bytes))


async def _answer(
    endpoint: Endpoint, route: str, timeout: float, request: dict[str, Any] | None = None, most_bytes: int = MAX_BODY
) -> dict[str, Any]:
    method, url = "POST" if request else "GET", endpoint.url(route)
    try:
        async with (
            asyncio.timeout(timeout),
            endpoint.client() as client,
            client.stream(method, url, json=request) as response,
        ):
            status, body = response.status_code, await read_body(response, most_bytes)
    except TimeoutError:
        raise Failure(f"{endpoint.address} stalled: no reply to /{route} within {timeout:g} s: see its log") from None
    except httpx.HTTPError as error:
        raise unreachable(endpoint, error) from None
    with suppress(ValueError, RecursionError):
        if status == 200 and isinstance(answer := json.loads(body), dict):
            return answer
    raise failure_of_response(endpoint, status, body, "JSON object")
