"""Ten bugs that shipped in other projects' quantized kernels, rebuilt from their reports. Each has a right twin."""

from functools import cache

import torch
from torch.nn.functional import pad, silu

import quantbench
from quantbench.operands import channel_scales, require_multiples, stacked

TWINS = {"fixed": [0, 1]}
on_a_gpu = quantbench.kernel(formats=["int8"], targets=["sm120"], dtype=torch.float32, params=TWINS)


def through_e4m3(x, scale_of):
    """By blocks of 128. `scale_of` gives the scale that chooses the codes, and the one that is stored."""
    blocks = pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    amax = blocks.abs().amax(-1, keepdim=True)
    choosing, stored = scale_of(torch.where(amax > 0, amax, 1.0))
    return ((blocks / choosing).to(torch.float8_e4m3fn).float() * stored).flatten(1)[:, : x.shape[1]]


@quantbench.kernel(formats=["fp8"], targets=["cpu"], activations="e4m3/128", params=TWINS)
def shipped_half_range(layer, fixed):
    """https://github.com/sgl-project/sglang/pull/30900: the quantizer takes 224 for E4M3's largest value."""
    weight, largest = layer.dequantize(), 448 if fixed else 224
    return lambda x: (through_e4m3(x, lambda amax: (amax / largest,) * 2) @ weight.T).to(x.dtype)


@quantbench.kernel(formats=["fp8"], targets=["cpu"], activations="e4m3/128:ue8m0", params=TWINS)
def shipped_late_rounding(layer, fixed):
    """https://github.com/sgl-project/sglang/pull/28418: a scale is rounded up after it has chosen the codes."""
    weight = layer.dequantize()

    def scale_of(amax):
        rounded = (amax / 448).log2().ceil().exp2()
        return rounded if fixed else amax / 448, rounded

    return lambda x: (through_e4m3(x, scale_of) @ weight.T).to(x.dtype)


@quantbench.kernel(formats=["int8"], targets=["cpu"], activations="int8/token", params=TWINS)
def shipped_saturation(layer, fixed):
    """https://github.com/ikawrakow/ik_llama.cpp/pull/427: AVX2 adds two products of (code + 128) · x in 16 bits."""
    require_multiples(layer, k=2, n=1)
    unsigned, scales = stacked(layer, "codes").float() + 128, channel_scales(layer)

    def call(x):
        amax = x.float().abs().amax(1, keepdim=True)
        scale = torch.where(amax > 0, amax / 127, 1.0)
        codes = (x / scale).round()
        sums = codes.double() @ (unsigned - 128).double().T
        for token, own in enumerate(() if fixed else codes):
            pairs = (unsigned * own).unflatten(1, (-1, 2)).sum(-1)
            sums[token] += (pairs.clamp(-(2**15), 2**15 - 1) - pairs).sum(1)
        return (sums * scale * scales).to(x.dtype)

    return call


@quantbench.kernel(op="moe", formats=["int4"], targets=["cpu"], params=TWINS)
def shipped_few_tokens(layer, fixed):
    """https://github.com/ikawrakow/ik_llama.cpp/pull/446: wrong only for an expert that gets 2 or 3 tokens.

    The report does not say how. Here that path, which takes two rows at a time, stores only the first.
    """

    def call(x, expert_ids, expert_weights):
        y = torch.zeros(x.shape)
        for number in expert_ids[expert_ids >= 0].unique().tolist():
            expert, (tokens, slots) = layer.experts[number], torch.where(expert_ids == number)
            gate, up = (x[tokens].float() @ expert.gate_up.dequantize().T).chunk(2, dim=1)
            output = (silu(gate) * up) @ expert.down.dequantize().T
            if len(tokens) in (2, 3) and not fixed:
                output[:, 1::2] = 0
            y[tokens] += expert_weights[tokens, slots, None] * output
        return y.to(x.dtype)

    return call


@quantbench.kernel(op="attention", formats=["fp8"], targets=["cpu"], params=TWINS)
def shipped_lost_scales(cache, fixed):
    """https://github.com/vllm-project/vllm/pull/42580: a fast path casts the FP8 cache, and drops its scales."""
    key_scale, value_scale = (cache.key_scale, cache.value_scale) if fixed else (1, 1)

    def call(q, page_table, lengths):
        out = torch.empty_like(q)
        for request, length in enumerate(lengths.tolist()):
            tokens = torch.arange(max(0, length - (cache.window or length)), length)
            page, slot = page_table[request, tokens // cache.page_size], tokens % cache.page_size
            keys, values = (stored[page, :, slot].float().transpose(0, 1) for stored in (cache.keys, cache.values))
            scores = q[request].float().unflatten(0, (cache.kv_heads, -1)) @ keys.mT * key_scale * cache.softmax_scale
            out[request] = (scores.softmax(-1) @ values * value_scale).flatten(0, 1)
        return out

    return call


@cache
def compiled(name, tile=128, stored=128, warps=4, tokens_on_y=False):
    defines = {"TILE": tile, "STORED": stored, "WARPS": warps, "TOKENS_ON_Y": tokens_on_y}
    return quantbench.cuda_kernel("cuda/shipped.cu", name, defines)


def product(layer, kernel, columns=128, threads=128, tokens_on_y=False, padding=0):
    codes, scales, n = pad(stacked(layer, "codes"), (0, padding)), channel_scales(layer), layer.out_features

    def call(x):
        y, grid = x.new_empty(len(x), n), (len(x), -(-n // columns))
        if len(x):
            kernel(grid[::-1] if tokens_on_y else grid, threads, (x.contiguous(), codes, scales, y, n, x.shape[1]))
        return y

    return call


@on_a_gpu
def shipped_warp_count(layer, fixed):
    """https://github.com/ggml-org/llama.cpp/issues/25620: for one token, host and device disagree on the warps."""
    for_one = product(layer, compiled("by_warps", warps=8), columns=32, threads=256 if fixed else 32)
    for_more = product(layer, compiled("by_threads"))
    return lambda x: (for_one if len(x) == 1 else for_more)(x)


@on_a_gpu
def shipped_dirty_padding(layer, fixed):
    """https://github.com/ggml-org/llama.cpp/pull/10032: of a buffer's padding, only the last piece is cleared."""
    k = layer.in_features
    multiply = product(layer, compiled("by_threads"), padding=-k % 256)

    def call(x):
        padded = x.new_empty(len(x), k + -k % 256)
        padded[:, :k] = x
        padded[0 if fixed else -1 :, k:] = 0
        return multiply(padded)

    return call


@on_a_gpu
def shipped_narrow_tile(layer, fixed):
    """https://github.com/vllm-project/vllm/issues/7400: the tile of 64 columns stores as many as that of 128."""
    require_multiples(layer, k=1, n=64)
    tile = 64 if layer.out_features % 128 else 128
    return product(layer, compiled("by_threads", tile, stored=tile if fixed else 128), columns=tile)


@on_a_gpu
def shipped_tall_grid(layer, fixed):
    """https://github.com/vllm-project/vllm/pull/45255: tokens are on the grid's y, which ends at 65,535."""
    return product(layer, compiled("by_threads", tokens_on_y=not fixed), tokens_on_y=not fixed)


WORKSPACES = {0: [], 1: []}


@on_a_gpu
def shipped_freed_workspace(layer, fixed):
    """https://github.com/flashinfer-ai/flashinfer/issues/4398: a shared workspace grows, and graphs keep the old."""
    multiply, workspaces = product(layer, compiled("by_threads")), WORKSPACES[fixed]

    def call(x):
        if not workspaces or len(workspaces[-1]) < x.numel():
            if not fixed:
                workspaces.clear()
            workspaces.append(x.new_empty(max(x.numel(), 2**20)))
        return multiply(workspaces[-1][: x.numel()].view(x.shape).copy_(x))

    return call
