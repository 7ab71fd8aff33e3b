"""The requests of a latency run."""

import json
import random
from dataclasses import dataclass

from quantbench.errors import InputError
from quantbench.models.latency.engines import ENGINES
from quantbench.models.options import listed, require_within

MAX_CONCURRENCY = 1024
MAX_PROMPT_TOKENS = 50_000_000  # at one concurrency, since all its prompts are made before the clock starts

# Chat models have 32,000 ids or more, and keep their special tokens in the first thousand or at the top.
_HIGHEST_ID = 20_000
# For a server that takes no ids. Each is one token, after a space, in the usual vocabularies.
_WORDS = (
    "time year way day man world life hand part child eye place work week case point group number problem fact water "
    "room mother area money story month book job word business issue side kind head house service friend father power "
    "hour game line end member law car city name team minute idea body face level office door health person art war"
)


@dataclass(frozen=True)
class Workload:
    input_len: int = 1024
    output_len: int = 128
    warmup: int = 3  # this and `iters` are requests of each concurrent client
    iters: int = 10
    timeout: float = 300
    concurrencies: tuple[int, ...] = (1,)
    vocab_size: int | None = None
    as_text: bool = False

    def __post_init__(self) -> None:
        require_within("the input length", self.input_len, 1, 10_000_000)
        require_within("the output length", self.output_len, 1, 1_000_000)
        require_within("warmup", self.warmup, 0, 10_000)
        require_within("iters", self.iters, 1, 10_000)
        require_within("the timeout", self.timeout, 0.001, 86_400)
        if self.vocab_size is not None:
            require_within("the vocabulary's size", self.vocab_size, 2, 10_000_000)
        if (tokens := max(self.warmup, self.iters) * max(self.concurrencies) * self.input_len) > MAX_PROMPT_TOKENS:
            raise InputError(
                f"that is {tokens:,} prompt tokens at one concurrency, and the limit is {MAX_PROMPT_TOKENS:,}: "
                "lower iters, the concurrency or the input length"
            )

    def describe(self, load: str) -> str:
        prompt = "words" if self.as_text else "tokens"
        return f"{self.input_len} {prompt} in, {self.output_len} out, {load}"

    def bodies(self, count: int, engine: str, model: str) -> list[bytes]:
        """Never seeded: a second run must not find its prompts in the server's prefix cache."""
        draw, top = random.Random(), min(self.vocab_size or _HIGHEST_ID, _HIGHEST_ID)
        choices = _WORDS.split() if self.as_text else range(top // 20, top)
        fields = {"model": model, "max_tokens": self.output_len, "temperature": 0, **ENGINES[engine].extensions}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        prompts = (draw.choices(choices, k=self.input_len) for _ in range(count))
        return [json.dumps(fields | {"prompt": " ".join(map(str, p)) if self.as_text else p}).encode() for p in prompts]


def load_words(concurrency: float | None, request_rate: float | None) -> str:
    return f"{request_rate:g} requests/s" if request_rate else f"concurrency {concurrency or 1}"


def parse_concurrencies(option: str, given: list[str]) -> tuple[int, ...]:
    words = listed(option, given) or ["1"]
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= MAX_CONCURRENCY):
            raise InputError(f"{option} cannot be {word!r}: use whole numbers from 1 to {MAX_CONCURRENCY}")
    return tuple(dict.fromkeys(map(int, words)))
