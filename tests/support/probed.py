"""Small problems for the probes, and a right linear kernel to spoil."""

from dataclasses import replace

import torch

from quantbench.checkpoints.model import bare_source, inline_source
from quantbench.operations.moe.small import small_model
from support.checking import problem_for

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
LAYERS = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def linear(request, size="512x128+128"):
    return problem_for("linear", bare_source(size), request)


def moe(request, activation="silu"):
    return problem_for("moe", small_model(9, 3, 256, 128, activation), request)


def attention(request, window=None, batch=1):
    model = inline_source(**HEADS, **LAYERS, sliding_window=window, query_pre_attn_scalar=96)
    return problem_for("attention", model, request, options=(("context", 300),), batch=batch)


def misread(layer, change):
    return replace(layer, parts=tuple(replace(part, weight=change(part.weight)) for part in layer.parts))


def product(layer):
    """It rounds the weights to x's type, and sums in float32."""
    parts = [(part, part.weight.decode()) for part in layer.parts]
    return lambda x: torch.cat([p.rotate(x.float()) @ w.to(x.dtype).float().T for p, w in parts], dim=1).to(x.dtype)


def with_scales(change):
    return lambda weight: replace(weight, scales=change(weight.scales))
