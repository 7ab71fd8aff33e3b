"""Whose tokenizer cuts the text: the server's own, unless another is named or it offers none."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from quantbench.checkpoints.architectures.decoder import model_name
from quantbench.errors import InputError
from quantbench.models.language.loading import explaining_failure
from quantbench.models.language.settings import require_extra
from quantbench.models.latency.discovery import Server, ask
from quantbench.models.latency.stream import Failure

_MOST_REPLY_BYTES = 256 * 2**20  # the ids of a text of 16 MiB
_NO_SUCH_ROUTE = (200, 400, 404, 405, 422, 501)  # or one that takes other fields


class ServerTokenizer:
    """As much of a tokenizer of transformers as `TokenizedText` uses, through /tokenize. Raises Failure."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        plain, whole = (self._ids("a", add_special_tokens) for add_special_tokens in (False, True))
        self.bos_token_id = whole[0] if whole[0] != plain[0] else None

    def __call__(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> SimpleNamespace:
        try:
            return SimpleNamespace(input_ids=self._ids(text, add_special_tokens))
        except Failure as failure:
            raise InputError(f"the server did not tokenize the text ({failure}): add --tokenizer") from None

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        request = {"model": self._server.model_id, "prompt": text, "add_special_tokens": add_special_tokens}
        ids = ask(self._server.endpoint, "tokenize", request, self._timeout, _MOST_REPLY_BYTES).get("tokens")
        if not (ids and isinstance(ids, list) and all(type(token) is int and 0 <= token < 2**31 for token in ids)):
            raise Failure("/tokenize gave no token ids", 200)
        return ids


def find_tokenizer(server: Server, named: str | None, timeout: float) -> tuple[Any, str]:
    """With whose it is."""
    if named is not None:
        return _loaded(named)
    try:
        return ServerTokenizer(server, timeout), "the server's"
    except Failure as failure:
        if failure.status not in _NO_SUCH_ROUTE:
            raise InputError(str(failure)) from None
    try:
        return _loaded(server.model_id)
    except InputError:
        raise InputError(
            f"the server has no /tokenize, and no tokenizer was found under the name {server.model}: "
            "give the model's folder or hub id to --tokenizer"
        ) from None


def _loaded(source: str) -> tuple[Any, str]:
    path = Path(source).expanduser()
    if not source or not (path.is_dir() or source.strip("./~").count("/") == 1):
        raise InputError(f"--tokenizer {source!r} is no folder and no hub id: give that of the served model")
    require_extra("transformers", "models")
    with explaining_failure(source):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
    return tokenizer, f"{model_name(path)}'s"
