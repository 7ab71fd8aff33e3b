"""The log-probability that a server gives each token of a prompt, asked for with `echo` as lm-eval does."""

from typing import Any

from quantbench.errors import InputError
from quantbench.models.latency.discovery import Server, ask
from quantbench.models.latency.stream import Failure
from quantbench.models.perplexity.result import LARGEST_LOSS

_PROBE = [10, 11, 12, 13]  # ids that any vocabulary has
_REFUSALS = (400, 422, 500, 501)  # older builds of llama.cpp answer `echo` with 500
_ROUNDING = 1e-3  # by which a log-probability in 16 bits may pass 0


def require_prompt_logprobs(server: Server, timeout: float) -> None:
    try:
        if _echoed(server, _PROBE, timeout) is not None:
            return
        said = ""
    except Failure as failure:
        if failure.status not in _REFUSALS:
            raise InputError(str(failure)) from None
        said = f" ({str(failure).rpartition(': ')[0]})"
    instead = (
        "`quantbench choose --gguf FILE`" if server.engine == "llamacpp" else "`quantbench choose --checkpoint DIR`"
    )
    raise InputError(
        f"{server.engine} at {server.endpoint.address} gives no log-probabilities of the prompt{said}, so it has no "
        f"perplexity: score its model with {instead}, or serve it with vLLM or SGLang"
    )


def token_losses(server: Server, window: list[int], timeout: float) -> list[float]:
    """In nats, of each token but the first."""
    try:
        logprobs = _echoed(server, window, timeout)
    except Failure as failure:
        raise InputError(f"a window of {len(window)} tokens and a reply of one failed: {failure}") from None
    if logprobs is None or not all(type(logprob) in (int, float) for logprob in logprobs):
        raise InputError(
            "the server left out log-probabilities of the prompt: turn its prefix caching off, and see its log"
        )
    if any(logprob > _ROUNDING for logprob in logprobs):
        raise InputError("the server's log-probabilities are above 0: start vLLM without --logprobs-mode")
    if not all(logprob > -LARGEST_LOSS for logprob in logprobs):  # vLLM writes minus infinity as -9999
        raise InputError("the server's output is not finite on this text: check the checkpoint, and its --dtype")
    return [max(-logprob, 0.0) for logprob in logprobs]


def _echoed(server: Server, prompt: list[int], timeout: float) -> list[Any] | None:
    """The reply's entries for prompt[1:], or None if it has none."""
    # SGLang scores the prompt only if `logprobs` is above 0, and not every server takes a `max_tokens` of 0.
    request = {"model": server.model_id, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    reply = ask(server.endpoint, "v1/completions", request | {"echo": True}, timeout)
    match reply:
        case {"choices": [{"logprobs": {"token_logprobs": list(logprobs)}}]} if len(logprobs) >= len(prompt):
            pass
        case _:
            return None
    # A start token of the server's own would shift them all.
    counted = usage.get("prompt_tokens") if isinstance(usage := reply.get("usage"), dict) else None
    if counted not in (None, len(prompt)) or len(logprobs) > len(prompt) + 1:
        raise InputError(f"the server added tokens to a prompt of {len(prompt)} ids: have it take ids as they are")
    return logprobs[1 : len(prompt)]
