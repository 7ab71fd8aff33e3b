"""A repository on the Hugging Face hub. Retries and the cache are huggingface_hub's."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from quantbench.checkpoints.safetensors_file import TensorInfo, read_header, tensors_in_header
from quantbench.errors import InputError, first_line
from quantbench.files.jsonfile import MAX_BYTES, read_object
from quantbench.files.saving import write_atomically
from quantbench.phrases import printable

_FIRST_BYTES = 100_000  # hold nearly every header
_MOST_QUOTED = 500
# With a URL's query, which may be signed.
_ASIDES = re.compile(r"\(Request ID: [^)]*\)|For more (information|details)\b.*|(?<=\w)\?[^\s'\"]+")


class HubRepository:
    """Headers come by range request. A shard is downloaded when one of its tensors is first needed."""

    def __init__(self, repository: str) -> None:
        self.name = repository
        with self._explaining_failure():
            if hub.constants.HF_HUB_OFFLINE:
                self._snapshot = Path(hub.snapshot_download(repository, local_files_only=True, ignore_patterns="*"))
                names = {path.name for path in self._snapshot.glob("*")}
                with suppress(OSError):
                    names |= {path.stem for path in self._headers().glob("*.json")}
                self.files = sorted(names)
            else:
                sizes = {file.path: file.size for file in hub.list_repo_tree(repository) if isinstance(file, RepoFile)}
                self.files = sorted(sizes)
                # One file by branch, so that the cache learns which commit `main` is. The others then come from it.
                first = "config.json" if "config.json" in sizes else min(sizes, key=sizes.__getitem__)
                self._snapshot = Path(hub.hf_hub_download(repository, first)).parent

    def fetch(self, filename: str) -> Path:
        with self._explaining_failure(filename):
            return Path(hub.hf_hub_download(self.name, filename, revision=self._snapshot.name))

    def header(self, filename: str) -> dict[str, TensorInfo]:
        if (self._snapshot / filename).exists():
            return read_header(self._snapshot / filename)
        # Kept, since a model must open offline although the shards that no case needs were never downloaded.
        with suppress(OSError, ValueError, LookupError, TypeError):
            return tensors_in_header(read_object(self._headers() / f"{filename}.json"))
        with self._explaining_failure(filename):
            entries = self._download_header(filename)
            tensors = tensors_in_header(entries)
        with suppress(OSError, InputError):  # a cache that cannot be written only costs time
            write_atomically(self._headers() / f"{filename}.json", json.dumps(entries))
        return tensors

    def _headers(self) -> Path:
        return hub.cached_assets_path("quantbench", self.name, self._snapshot.name)

    def _download_header(self, filename: str) -> dict[str, Any]:
        """huggingface_hub's parse_safetensors_file_metadata does not retry, and a model has up to 200 shards."""

        def first_bytes(count: int) -> bytes:
            url = hub.hf_hub_url(self.name, filename, revision=self._snapshot.name)
            headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
            response = http_backoff("GET", url, headers=headers, timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT)
            hf_raise_for_status(response)
            return response.content

        start = first_bytes(_FIRST_BYTES)
        if (end := 8 + int.from_bytes(start[:8], "little")) > MAX_BYTES:
            raise ValueError("it has no safetensors header")
        return json.loads((start if end <= len(start) else first_bytes(end))[8:end])

    @contextmanager
    def _explaining_failure(self, filename: str | None = None) -> Iterator[None]:
        try:
            yield
        # The hub client's network errors share no base class across its versions.
        except Exception as error:
            subject = f"{filename} of {self.name} is needed" if filename else f"{self.name} is not a local path"
            raise InputError(f"{subject}, and {hub_failure(error) or _undelivered(error)}") from None


def hub_failure(error: BaseException | None) -> str | None:
    """The cause and the fix, if this error or one behind it is the hub's. Libraries wrap it in errors of their own."""
    chain = []
    while error is not None:
        chain.append(error)
        error = error.__cause__ or error.__context__
    if refusal := next((cause for cause in reversed(chain) if isinstance(cause, HfHubHTTPError)), None):
        return _undelivered(refusal)
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in chain):
        return _undelivered(chain[-1])
    return None


def _undelivered(error: BaseException) -> str:
    if hub.constants.HF_HUB_OFFLINE:
        return "the cache lacks it, while HF_HUB_OFFLINE is set: run the same command once without that"
    said = " ".join(printable(_ASIDES.sub("", str(error))).split())[:_MOST_QUOTED] or first_line(error)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub did not deliver it ({said}): check the name, and that HF_TOKEN has access to it"
    fix = "try again later" if status else "check the network"
    return f"the hub did not deliver it ({said}): {fix}, or set HF_HUB_OFFLINE=1 to use what was downloaded"
