"""FlashInfer's paged decode, through the call that takes a page table and needs no plan on the host."""

import functools
from importlib import import_module

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import HOPPER_ON
from quantbench.operations.attention.cache import PagedCache

_HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 2**28


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """One for all copies, as an engine has one for all layers. Its semaphores must start at zero."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


@kernel(op="attention", formats=["dense", "fp8"], targets=HOPPER_ON, overlaps=True)
def flashinfer_attention(cache: PagedCache, target: str) -> Call:
    if cache.head_dim not in _HEAD_DIMS:
        raise Unsupported(f"it takes a head dim of {', '.join(map(str, _HEAD_DIMS))}")
    if cache.format == "fp8" and target == "sm90":
        raise Unsupported("on sm90 it rounds q and the probabilities to FP8, for which there is no reference")
    decode, workspace = import_module("flashinfer.decode"), _workspace(cache.keys.device)
    score_scale, value_scale = cache.softmax_scale * float(cache.key_scale), float(cache.value_scale)

    def call(q: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
        return decode.trtllm_batch_decode_with_kv_cache(
            query=q,
            kv_cache=(cache.keys, cache.values),
            workspace_buffer=workspace,
            block_tables=page_table,
            seq_lens=lengths,
            max_seq_len=page_table.shape[1] * cache.page_size,
            bmm1_scale=score_scale,
            bmm2_scale=value_scale,
            window_left=cache.window - 1 if cache.window else -1,  # it does not count the last token
            kv_layout="HND",
        )

    return call
