"""The texts that a language model is calibrated and judged on, and how they are cut into windows."""

import json
import lzma
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import InputError, first_line
from quantbench.files.resources import SUITE_ROOT
from quantbench.files.userfile import read_utf8
from quantbench.models.language.tokenizing import token_ids

MAX_BYTES = 16 * 2**20
_CALIBRATION = SUITE_ROOT / "fixtures" / "texts" / "calibration.txt.xz"
_EVALUATION = _CALIBRATION.with_name("evaluation.txt")
_EXCERPTS, _EXCERPT_LENGTH, _MOST_SHARED = 50, 200, 0.2


def read_texts(calibration: str | Path | None, evaluation: str | Path | None) -> tuple[str, str]:
    """The user's files or the bundled ones. The second must not be part of the first."""
    seen = read_text(calibration) if calibration else lzma.decompress(_CALIBRATION.read_bytes()).decode()
    unseen = read_text(evaluation) if evaluation else _EVALUATION.read_bytes().decode()
    first, second = (" ".join(text.split()) for text in (seen, unseen))
    if max(_share_within(first, second), _share_within(second, first)) > _MOST_SHARED:
        raise InputError(
            "the text for accuracy overlaps the calibration text, which would flatter the result: "
            "split your text in two, and give one part to each"
        )
    return seen, unseen


def _share_within(part: str, whole: str) -> float:
    last = max(len(part) - _EXCERPT_LENGTH, 0)
    starts = (last * index // _EXCERPTS for index in range(_EXCERPTS))
    return sum(part[start : start + _EXCERPT_LENGTH] in whole for start in starts) / _EXCERPTS


def read_text(file: str | Path) -> str:
    """Plain text, or JSON Lines with its documents joined by blank lines."""
    path = Path(file).expanduser()
    text = re.sub(r"\r\n?", "\n", read_utf8(path, MAX_BYTES, "a text", "give a part of it"))
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8 text or JSON Lines")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith('{"'):
        # Not splitlines(), which also cuts at separators that JSON allows inside a string.
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        text = "\n\n".join(filter(None, (_document(line, f"{path}, line {number},") for number, line in lines)))
    if not text.strip():
        raise InputError(f"{path} holds no text: check the file")
    return text.strip()


def _document(line: str, where: str) -> str:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({first_line(error)}): write one object to a line") from None
    if isinstance(entry, dict):
        entry = next((value for key, value in entry.items() if key.strip().lower() == "text"), None)
    if not isinstance(entry, str):
        raise InputError(f'{where} has no text: write each line as {{"text": "..."}}')
    # JSON can spell half of a surrogate pair, which a tokenizer refuses.
    return entry.strip().encode(errors="replace").decode()


class TokenizedText:
    """A text's tokens, from which windows are taken without replacement."""

    def __init__(self, text: str, tokenizer: Any, purpose: str) -> None:
        self._ids = token_ids(text, tokenizer)
        # Models that were trained with a start token are much worse without it.
        starts = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self._start = torch.tensor([tokenizer.bos_token_id] if starts else [], dtype=torch.long)
        self._purpose = purpose

    def __len__(self) -> int:
        return len(self._ids)

    def take(self, count: int, length: int) -> Tensor:
        """[at most count, length], spread evenly over what is left of the text."""
        body = length - len(self._start)
        available = len(self) // body
        if not available:
            raise InputError(f"the {self._purpose} text is too short to fill windows of {length} tokens: add to it")
        count = min(count, available)
        places = (torch.arange(count) * available // count * body)[:, None] + torch.arange(body)
        windows, is_left = self._ids[places], torch.ones(len(self), dtype=torch.bool)
        is_left[places] = False
        self._ids = self._ids[is_left]
        return torch.cat([self._start.expand(count, -1), windows], dim=1)
