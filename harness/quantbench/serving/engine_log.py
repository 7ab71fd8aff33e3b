"""The KV cache that an engine says it allocated, from its start-up log."""

import re
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError

MAX_BYTES = 256 * 2**20

_COUNT, _SIZE = r"([1-9][\d,]{0,18})", r"(\d{1,9}\.\d+)"
_KV_NAMES = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "float8_e5m2": "fp8"}


@dataclass(frozen=True)
class Allocation:
    """On one card."""

    engine: str
    tokens: int
    kv_bytes: int | None = None
    kv: str | None = None  # its format
    context_len: int | None = None


def read_engine_log(path: Path) -> Allocation:
    """Of the last start in the log."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES).decode(errors="replace")
            if file.read(1):
                raise InputError(f"{path} is over the {MAX_BYTES >> 20} MiB limit for a log: keep its start-up lines")
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
    if found := _vllm(text) or _sglang(text) or _llamacpp(text):
        return found
    raise InputError(
        f"{path} has no KV line: it needs vLLM's 'KV cache size: N tokens', SGLang's 'max_total_num_tokens=N' "
        "or llama.cpp's 'size = N MiB (N cells', which llama-server prints with -lv 4"
    )


def _last(pattern: str, text: str) -> tuple[str, ...]:
    return next((match.groups() for match in reversed(list(re.finditer(pattern, text)))), ())


def _count(pattern: str, text: str) -> int | None:
    return int(found[0].replace(",", "")) if (found := _last(pattern, text)) else None


def _vllm(text: str) -> Allocation | None:
    if not (tokens := _count(rf"KV cache size: {_COUNT} tokens", text)):
        return None
    memory = _last(rf"Available KV cache memory: {_SIZE} GiB", text)
    context = _count(rf"Maximum concurrency for {_COUNT} tokens per request", text)
    return Allocation("vllm", tokens, round(float(memory[0]) * 2**30) if memory else None, None, context)


def _sglang(text: str) -> Allocation | None:
    pool = rf"KV Cache is allocated\. (?:dtype: torch\.(\w+), )?#tokens: {_COUNT}, KV? size: {_SIZE} GB"
    dtype, pooled, keys, values = _last(rf"{pool}(?:, V size: {_SIZE} GB)?", text) or ("", "0", "0", "")
    in_pool = int(pooled.replace(",", ""))
    if not (tokens := _count(rf"max_total_num_tokens={_COUNT}", text) or in_pool):
        return None
    # Its GB are GiB. A model with windows has two pools, and the size of one says nothing of the whole.
    size = round((float(keys) + float(values or 0)) * 2**30) if in_pool == tokens else None
    return Allocation("sglang", tokens, size, _KV_NAMES.get(dtype), _count(rf"\bcontext_len={_COUNT}", text))


def _llamacpp(text: str) -> Allocation | None:
    line = rf"size = +{_SIZE} MiB \( *{_COUNT} cells, +\d+ layers, +\d+(?:/(\d{{1,4}}))? seqs\)"
    caches = re.findall(rf"{line}, K \((\w+)\):[^,\n]*, V \((\w+)\)", text)
    if not caches:
        return None
    # A model with windows has two caches, the full one first.
    caches = caches[-2:] if "non-SWA KV cache" in text else caches[-1:]
    _, cells, streams, keys, values = caches[0]
    context = int(cells.replace(",", ""))  # of one stream; slots share a stream or have one each
    size = round(sum(float(cache[0]) for cache in caches) * 2**20)
    kv = _KV_NAMES.get(keys, keys) if keys == values else None
    return Allocation("llamacpp", context * max(int(streams or 1), 1), size, kv, context)
