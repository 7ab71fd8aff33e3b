"""A long text's tokens, a piece at a time. In one call, a tokenizer takes hundreds of bytes for each character."""

from typing import Any

import torch
from torch import Tensor

_PIECE, _OVERLAP = 2**17, 2**12  # characters
_AGREEING = 32  # tokens on each side of a seam


def token_ids(text: str, tokenizer: Any) -> Tensor:
    """The same as from one call.

    A cut changes the tokens near it. So pieces overlap, and are joined in the middle, where both give the same tokens.

        piece      |------------------[==:==]--|
        following                  |--[==:==]------------------|
    """
    if not getattr(tokenizer, "is_fast", False):  # it gives no offsets
        return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)

    def encode(start: int, end: int) -> Tensor:
        """[tokens, 2]: each one's id, and where in `text` it starts"""
        found = tokenizer(text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start + offset for offset, _ in found.offset_mapping]
        return torch.tensor([found.input_ids, starts], dtype=torch.long).T

    start, end, first = 0, _PIECE, 0
    piece, ids = encode(start, end), []
    while end < len(text):
        following, seam = encode(end - _OVERLAP, end + _PIECE), end - _OVERLAP // 2
        last, next_first = (int((tokens[:, 1] < seam).sum()) for tokens in (piece, following))
        ours, theirs = _around(piece, last), _around(following, next_first)
        if len(ours) == 2 * _AGREEING and ours.equal(theirs):
            ids.append(piece[first:last, 0].clone())
            piece, start, end, first = following, end - _OVERLAP, end + _PIECE, next_first
        else:  # as inside one very long word
            end += end - start
            piece = encode(start, end)
    return torch.cat([*ids, piece[first:, 0]])


def _around(tokens: Tensor, index: int) -> Tensor:
    return tokens[max(index - _AGREEING, 0) : index + _AGREEING]
