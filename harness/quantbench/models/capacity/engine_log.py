"""The KV cache that an engine says it allocated, from its start-up log."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass, replace
from pathlib import Path

from quantbench.errors import InputError
from quantbench.files.userfile import read_bytes

MAX_BYTES = 256 * 2**20

_COUNT, _SIZE = r"([1-9][\d,]{0,18})", r"(\d{1,9}\.\d+)"
_BANNER = r"Initializing an? (?:V\d )?LLM engine|server_args=|llama_context: constructing"
_KV_NAMES = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "float8_e5m2": "fp8"}


@dataclass(frozen=True)
class LoggedCache:
    """On one card."""

    engine: str
    tokens: int
    kv_bytes: int | None = None
    kv: str | None = None  # its format
    context_len: int | None = None
    warnings: tuple[str, ...] = ()


def read_engine_log(path: Path) -> LoggedCache:
    """Of the last start in the log."""
    content = read_bytes(path, MAX_BYTES, "a log", "keep its start-up lines")
    text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8", errors="replace")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as when it is copied from a web page
    # A start reaches from one banner to the next. A log that was cut down to its KV lines has none.
    found = [allocation for start in re.split(_BANNER, text) for allocation in _allocations(start)]
    if not found:
        raise InputError(
            f"{path} has no KV line: it needs vLLM's 'KV cache size: N tokens', SGLang's 'max_total_num_tokens=N' "
            "or llama.cpp's 'size = N MiB (N cells', which llama-server prints with -lv 4"
        )
    last = found[-1]
    if others := {allocation.engine for allocation in found} - {last.engine}:
        warning = f"the log also has an earlier start of {' and '.join(sorted(others))}: only the last is used"
        return replace(last, warnings=(*last.warnings, warning))
    return last


def _allocations(text: str) -> list[LoggedCache]:
    """The last of each engine, in the order of the log."""
    by_offset = dict(filter(None, (read(text) for read in (_vllm, _sglang, _llamacpp))))
    return [by_offset[offset] for offset in sorted(by_offset)]


def _last(pattern: str, text: str, start: int = 0) -> re.Match[str] | None:
    return next(reversed(list(re.compile(pattern).finditer(text, start))), None)


def _whole(count: str) -> int:
    return int(count.replace(",", ""))


def _vllm(text: str) -> tuple[int, LoggedCache] | None:
    if not (lines := list(re.finditer(rf"KV cache size: {_COUNT} tokens", text))):
        return None
    last, tokens = lines[-1], _whole(lines[-1][1])
    start = max((line.end() for line in lines if line[1] != last[1]), default=0)  # each rank may repeat the line
    # The available memory is provisional where the cache is extended after the warm-up.
    memory = _last(rf"(?:Available KV cache memory: |Extended KV cache to [\d,]+ blocks \(){_SIZE} GiB", text, start)
    fits = _last(rf"Maximum concurrency for {_COUNT} tokens per request(?:: {_SIZE}x)?", text, start)
    found = LoggedCache("vllm", tokens, memory and round(float(memory[1]) * 2**30), None, fits and _whole(fits[1]))
    if fits and fits[2] and found.context_len:
        by_concurrency = round(float(fits[2]) * found.context_len)
        if by_concurrency and abs(by_concurrency - tokens) > 0.01 * (found.context_len + tokens):
            warning = (
                f"the log's two lines disagree, as they do for hybrid models: it says {tokens:,} tokens, and "
                f"{fits[2]} requests of {found.context_len:,}. The second is used"
            )
            found = replace(found, tokens=by_concurrency, warnings=(warning,))
    return last.start(), found


def _sglang(text: str) -> tuple[int, LoggedCache] | None:
    # Where it sizes the pool again after capturing its graphs, the first line says "VA upper bound".
    heading = r"(KV Cache is allocated|KV Cache VA upper bound|Post-capture KV sizing: KV cache allocated)\. "
    sizes = rf"#tokens: {_COUNT}, KV? size: {_SIZE} GB(?:, V size: {_SIZE} GB)?"
    pool = _last(rf"{heading}(?:dtype: torch\.(\w+), )?{sizes}", text)
    total = _last(rf"max_total_num_tokens={_COUNT}", text)
    context = _last(rf"\bcontext_len={_COUNT}", text)
    if pool and "upper bound" in pool[1]:
        pool = None
    is_final = pool and (not total or pool[1].startswith("Post") or pool.start() > total.start())
    if not (line := pool if is_final else total):
        return None
    tokens = _whole(line[3] if is_final else line[1])
    # Its GB are GiB. A model with windows has two pools, and the size of one says nothing of the whole.
    size = round((float(pool[4]) + float(pool[5] or 0)) * 2**30) if pool and _whole(pool[3]) == tokens else None
    kv = pool and _KV_NAMES.get(pool[2])
    return line.start(), LoggedCache("sglang", tokens, size, kv, context and _whole(context[1]))


def _llamacpp(text: str) -> tuple[int, LoggedCache] | None:
    line = rf"size = +{_SIZE} MiB \( *{_COUNT} cells, +\d+ layers, +\d+(?:/(\d{{1,4}}))? seqs[^)\n]*\)"
    if not (caches := list(re.finditer(rf"{line}, K \((\w+)\):[^,\n]*, V \((\w+)\)", text))):
        return None
    # A model with windows has two caches, the full one first.
    has_two = len(caches) > 1 and " SWA KV cache" in text[caches[-2].end() : caches[-1].start()]
    caches = caches[-2:] if has_two else caches[-1:]
    _, cells, streams, keys, values = caches[0].groups()
    context = _whole(cells)  # of one stream; slots share a stream or have one each
    states = _last(rf"{line}, R \(", text, caches[-1].end())
    size = round(sum(float(cache[1]) for cache in [*caches, states] if cache) * 2**20)
    kv = _KV_NAMES.get(keys, keys) if keys == values else None
    return caches[-1].start(), LoggedCache("llamacpp", context * max(int(streams or 1), 1), size, kv, context)
