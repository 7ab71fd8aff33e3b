"""A fake engine on loopback. Its dialects follow each engine's source; its captures are replayed byte for byte."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.samples import ROOT

WIRE = ROOT / "fixtures" / "wire"
DONE = b"data: [DONE]\n\n"
CUT = object()  # in place of a piece: drop the connection
STALL = object()  # in place of a piece: send nothing more

_STANDARD = {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options"}
_STRICT = {"trtllm": _STANDARD | {"ignore_eos"}, "openai": _STANDARD}  # the others let unknown fields pass


def capture(name):
    """(status, content type, pieces)"""
    text = (WIRE / f"{name}.txt").read_text(encoding="utf-8")
    status, kind = re.search(r"^# HTTP (\d+) (.*)", text, re.M).groups()
    return int(status), kind, [re.sub(r"(?m)^#.*\n", "", text).encode()]


def as_json(content, status=200):
    return status, "application/json", [json.dumps(content).encode()]


def event(**content):
    return f"data: {json.dumps(content, ensure_ascii=False)}\n\n".encode()


def token(text=" a", finish_reason=None, **more):
    return event(choices=[{"index": 0, "text": text, "finish_reason": finish_reason}], **more)


def usage(output, prompt=8, cached=0):
    return {"completion_tokens": output, "prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}


def stream(*pieces):
    """A piece is bytes, seconds to wait, CUT or STALL."""
    return 200, "text/event-stream", pieces


def routes_of(engine):
    if engine == "llamacpp":
        return {"/v1/models": capture("llamacpp_models"), "/props": capture("llamacpp_props")}
    card = {"id": "org/model", "owned_by": {"trtllm": "tensorrt_llm", "openai": "somebody"}.get(engine, engine)}
    card |= {"root": "/srv/weights/model", "max_model_len": 4096} if engine == "vllm" else {}
    routes = {"/v1/models": as_json({"object": "list", "data": [card]})}
    if engine in ("vllm", "trtllm"):
        routes["/version"] = as_json({"version": "1.2.3"})
    if engine == "sglang":
        info = {"version": "1.2.3", "kv_cache_dtype": "fp8_e4m3", "context_length": None, "max_total_num_tokens": 999}
        routes["/server_info"] = as_json(info | {"api_key": "servers-own-key", "model_path": "/srv/weights/model"})
    return routes


def echoed(prompt, logprobs):
    """`logprobs` are those of prompt[1:]. The first token has none, and the one that was generated comes last."""
    choice = {"index": 0, "text": "", "logprobs": {"token_logprobs": [None, *logprobs, -0.25]}}
    return as_json({"choices": [choice], "usage": usage(1, len(prompt))})


def completion(engine, request):
    if "add_special_tokens" in request:  # to /tokenize. Each byte is a token
        return as_json({"tokens": list(request["prompt"].encode())})
    if request.get("echo"):
        return echoed(request["prompt"], [-token / 50 for token in request["prompt"][1:]])
    if unknown := request.keys() - _STRICT.get(engine, request.keys()):
        return as_json({"object": "error", "message": f"extra inputs are not permitted: {unknown}", "code": 400}, 400)
    count, prompt = request["max_tokens"], len(request["prompt"])
    if engine == "llamacpp":
        return stream(*[token()] * count, token("", "length", usage=usage(count, prompt)), DONE)
    # TensorRT-LLM puts the count so far in every chunk.
    so_far = [{"usage": usage(i + 1, prompt) if engine == "trtllm" else None} for i in range(count)]
    tokens = [token(finish_reason="length" if i == count - 1 else None, **so_far[i]) for i in range(count)]
    closing = [event(choices=[], usage=usage(count, prompt))] * request["stream_options"]["include_usage"]
    return stream(*tokens, *closing, DONE)


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes = routes_of(engine)
        self.answer = lambda request: completion(engine, request)
        self.extra_headers = {}
        self.requests = []  # the bodies of the completions
        self.seen = []  # (path, Authorization) of every request
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(*self.server.routes.get(self.path.partition("?")[0], as_json({"detail": "Not Found"}, 404)))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self._send(*self.server.answer(request))

    def _send(self, status, kind, pieces):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        self.close_connection = True
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Transfer-Encoding": "chunked", **self.server.extra_headers}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            for piece in pieces:
                if piece is CUT or (piece is STALL and self.server.closing.wait()):
                    return
                if isinstance(piece, float):
                    time.sleep(piece)
                else:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_server(engine="vllm"):
    with FakeServer(engine) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
