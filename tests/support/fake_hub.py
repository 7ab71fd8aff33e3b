"""A fake Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0123"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files  # name -> bytes
        self.refusal = lambda request: None  # or (status, headers)
        self.requests = []  # (method, path, whether it has a range)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.requests.append(request := (self.command, path, "Range" in self.headers))
        if refusal := self.server.refusal(request):
            return self._send(*refusal)
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            return self._send(200, {}, json.dumps(listing).encode())
        if (content := files.get(path.rpartition("/")[2])) is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, headers, content[int(wanted[1]) : int(wanted[2]) + 1])
        self._send(200, headers, content)

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_hub(files):
    with FakeHub(files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
