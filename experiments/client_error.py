"""The latency client's own error, against a mock whose delays are known.

    python experiments/client_error.py --concurrency 64

The mock runs in a process of its own and sends each token at a fixed time after its request came. All streams start
at once, so tokens come in bursts, as from a batching engine. The error includes whatever the mock itself is late by.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket

from quantbench.models.latency.discovery import find_server
from quantbench.models.latency.load_generator import measure_latency
from quantbench.models.latency.workload import Workload
from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet

FIRST_TOKEN_MS = 200
TOKEN_MS = (20, 10, 5)
TOKENS = 128


def event(**content: object) -> bytes:
    data = f"data: {json.dumps({'id': 'cmpl-mock', 'object': 'text_completion', **content})}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


TOKEN, LAST_TOKEN = (event(choices=[{"index": 0, "text": " a", "finish_reason": end}]) for end in (None, "length"))
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TAIL = event(choices=[], usage={"completion_tokens": TOKENS}) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


def serve(listener: socket.socket, token_ms: float) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop, head = asyncio.get_running_loop(), await reader.readuntil(b"\r\n\r\n")
        if length := re.search(rb"(?i)content-length: (\d+)", head):
            await reader.readexactly(int(length[1]))
            first = loop.time() + FIRST_TOKEN_MS / 1e3
            writer.write(HEAD)
            for i in range(TOKENS):
                await asyncio.sleep(first + i * token_ms / 1e3 - loop.time())
                writer.write(TOKEN if i < TOKENS - 1 else LAST_TOKEN + TAIL)
        else:
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def forever() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(forever())


def errors(concurrency: int, token_ms: float) -> list[str]:
    # With the protocol named, asyncio switches Nagle's algorithm off.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        mock = multiprocessing.Process(target=serve, args=(listener, token_ms), daemon=True)
        mock.start()
        server = find_server("openai", f"http://127.0.0.1:{listener.getsockname()[1]}", "mock", None, 30)
        result = measure_latency(server, Workload(output_len=TOKENS, warmup=1, iters=3), concurrency).serving
        mock.kill()
    assert not result.failed, result.errors
    metrics, whole = result.metrics, FIRST_TOKEN_MS + (TOKENS - 1) * token_ms
    return [
        f"{token_ms}",
        f"{metrics['output_tok_per_s']:,.0f}",
        *(f"{metrics[f'tpot_{statistic}_ms'] - token_ms:+.3f}" for statistic in ("mean", "p99")),
        f"{(metrics['e2e_mean_ms'] - whole) / TOKENS:+.3f}",
        *(f"{metrics[f'itl_{statistic}_ms'] - token_ms:+.2f}" for statistic in ("p50", "p99")),
        *(f"{metrics[f'ttft_{statistic}_ms'] - FIRST_TOKEN_MS:+.1f}" for statistic in ("p50", "p99")),
        f"{result.client_cpu_share:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--concurrency", type=int, default=64)
    concurrency = parser.parse_args().concurrency
    headers = ["ms a token", "tokens/s", "TPOT mean", "TPOT p99", "E2E a token", "ITL p50", "ITL p99"]
    print(f"Measured less true, in ms, at concurrency {concurrency}")
    rows = [errors(concurrency, token_ms) for token_ms in TOKEN_MS]
    print(as_text([Sheet("", [*headers, "TTFT p50", "TTFT p99", "client busy"], rows)]))


if __name__ == "__main__":
    main()
