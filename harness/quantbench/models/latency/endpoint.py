"""A server's address and credentials. All that the server or a library says goes through `clean` first."""

import base64
import ipaddress
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from ssl import SSLContext
from urllib.parse import quote, quote_plus

import httpx

from quantbench.errors import InputError, first_line
from quantbench.phrases import printable

KEY_VARIABLE = "OPENAI_API_KEY"

_MOST_QUOTED = 300
_SHORTEST_SECRET = 4  # hiding a shorter one would garble messages, and give it away by the gaps
_SHORTEST_SECRET_PATH = 12
_SHORTEST_PART = 6  # of a secret that a server has cut or masked


class Endpoint:
    def __init__(self, base_url: str, key_variable: str | None = None) -> None:
        self.key_variable = key_variable or KEY_VARIABLE
        self._key = os.environ.get(self.key_variable, "").strip()
        # Neither message quotes what it was given, which may be the key itself.
        if key_variable and not self._key:
            raise InputError("the API key's environment variable is not set: export it, and give its name, not the key")
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InputError(f"{self.key_variable} holds a character that HTTP cannot carry: set it to the key alone")
        self._url = url = _parse(base_url.strip())
        self.address = f"{url.scheme}://{url.netloc.decode()}"  # safe to print
        self.port = url.port or (443 if url.scheme == "https" else 80)

    def url(self, route: str) -> httpx.URL:
        root = re.sub(r"(/v1(/(chat/)?completions|/models)?)?/*$", "", self._url.path)
        return self._url.copy_with(path=f"{root}/{route}", username="", password="")

    def client(self) -> httpx.AsyncClient:
        """It keeps no connection: one that the server has closed meanwhile would count as a failed request."""
        url = self._url
        try:
            return httpx.AsyncClient(
                auth=(url.username, url.password) if url.userinfo else None,
                headers={"Accept-Encoding": "identity"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                verify=self._trust,
                timeout=None,
                follow_redirects=False,
                limits=httpx.Limits(max_keepalive_connections=0),
                trust_env=not _is_local(url.host),
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise InputError(
                f"the proxy or certificate variables are unusable ({type(error).__name__}): correct or unset them"
            ) from None

    def clean(self, said: object, is_name: bool = False) -> str:
        """One short, printable line without the secrets. A gateway's path may hold a token, or a model's name."""
        text = first_line(said) if isinstance(said, BaseException) else str(said)
        in_path = [] if is_name else [part for part in self._url.path.split("/") if len(part) >= _SHORTEST_SECRET_PATH]
        for secret in self._secrets + [spelling for part in in_path for spelling in (part, quote(part))]:
            text = text.replace(secret, "***")
        text = self._without_parts(text[: 8 * _MOST_QUOTED], _SHORTEST_SECRET_PATH if is_name else _SHORTEST_PART)
        text = " ".join(printable(text[: 4 * _MOST_QUOTED]).split())
        return text if len(text) <= _MOST_QUOTED else text[:_MOST_QUOTED] + "..."

    def _without_parts(self, text: str, length: int) -> str:
        parts = {secret[i : i + length].lower() for secret in self._secrets for i in range(len(secret) - length + 1)}
        starts = (i for i in range(len(text)) if text[i : i + length].lower() in parts)
        hidden = {i for start in starts for i in range(start, start + length)}
        return "".join(c if i not in hidden else "" if i - 1 in hidden else "***" for i, c in enumerate(text))

    @cached_property
    def _trust(self) -> SSLContext:
        return httpx.create_ssl_context()  # slow enough to be shared

    @cached_property
    def _secrets(self) -> list[str]:
        url = self._url
        plain = [self._key, url.password or url.username, *(value for _, value in url.params.multi_items())]
        plain += [base64.b64encode(f"{url.username}:{url.password}".encode()).decode(), url.query.decode()]
        spelled = {
            spelling
            for secret in plain
            if len(secret) >= _SHORTEST_SECRET
            for spelling in (secret, quote(secret, safe=""), quote_plus(secret), json.dumps(secret)[1:-1])
        }
        return sorted(spelled, key=len, reverse=True)


def _parse(base_url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(base_url if "://" in base_url else f"http://{base_url}")
        if url.scheme in ("http", "https") and url.host and 0 < (80 if url.port is None else url.port) < 2**16:
            return url
    raise InputError("the server's URL is not valid: write it as http://HOST:PORT")  # unquoted: it may hold a secret


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
