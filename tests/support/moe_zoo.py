"""A plain MoE kernel that can be given one fault at a time, and the layers that it is tried on."""

from functools import cache

import torch
from torch.nn import functional

from quantbench.checkpoints.model import open_model
from quantbench.operations import operation_named
from quantbench.operations.moe.small import small_model
from quantbench.operations.operation import Problem
from quantbench.runner.timing.timers import Timing

MOE = operation_named("moe")
BY_EXPERT = (("expert_parallel", 1),)
FEW_SAMPLES = Timing(max_seconds=0, min_samples=3)


def problem_of(model, request="int4", world=1, options=()):
    opened = open_model(str(model))
    return Problem(MOE, opened, world, MOE.sites(opened)[0], request, options)


@cache
def small_experts(request="int4", activation="silu", world=1, options=(), experts=9, top_k=3, hidden=256, width=128):
    return MOE.load(problem_of(small_model(experts, top_k, hidden, width, activation), request, world, options))


def gating(activation, gate, up=1):
    """Written out, apart from the code under test. With no gate, the one argument is up."""
    if activation in ("relu2", "gated_relu2"):
        return gate.clamp(min=0) * gate.clamp(min=0) * up
    if activation == "gpt_oss":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return (up + 1) * (gate * torch.sigmoid(1.702 * gate))
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up


def in_blocks(x, size, largest, to_codes):
    blocks = x.float().unflatten(1, (-1, size or x.shape[1]))
    scales = blocks.abs().amax(-1, keepdim=True) / largest
    return (to_codes((blocks / scales).nan_to_num()) * scales).flatten(1)


def power_of_two_blocks(x):
    blocks = x.float().unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).exp2()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = ((blocks / scales).nan_to_num().abs()[..., None] - grid).abs().argmin(-1)
    return (grid[nearest] * blocks.sign() * scales).flatten(1)


QUANTIZERS = {
    None: lambda x: x,
    "int8/32": lambda x: in_blocks(x, 32, 127, torch.round),
    "e4m3/token": lambda x: in_blocks(x, None, 448, lambda values: values.to(torch.float8_e4m3fn).float()),
    "mxfp4": power_of_two_blocks,
}


def same(value, *_):
    return value


def plain_loop(
    layer,
    quantize=QUANTIZERS[None],
    *,
    route=lambda ids, weights: (ids, weights),
    taken=same,
    activate=gating,
    on_hidden=None,
    down_of=same,
    weigh=lambda output, bias, weight: (output + bias) * weight,
    start=torch.zeros_like,
):
    """It rounds to x's type wherever torch would: the weights, every product, the gating and each partial sum."""
    decoded = [
        [[(p, p.weight.decode()) for p in linear.parts] for linear in (e.gate_up, e.down)] for e in layer.experts
    ]

    def product(parts, x, quantize):
        if quantize is QUANTIZERS[None]:
            return torch.cat([part.rotate(x) @ weight.to(x.dtype).T for part, weight in parts], dim=1)
        return torch.cat([quantize(part.rotate(x.float())) @ weight.T for part, weight in parts], dim=1).to(x.dtype)

    def call(x, ids, weights):
        y, (ids, weights) = start(x), route(ids, weights)
        for number, expert in enumerate(layer.experts):
            tokens, slots = taken((ids == number).nonzero()).T
            biases = [0 if bias is None else bias.to(x.dtype) for bias in (expert.gate_up_bias, expert.down_bias)]
            if len(tokens):
                merged = product(decoded[number][0], x[tokens], quantize) + biases[0]
                hidden = activate(layer.activation, *merged.split(layer.intermediate_size, dim=1))
                output = product(decoded[down_of(number)][1], hidden, on_hidden or quantize)
                y[tokens] += weigh(output, biases[1], weights[tokens, slots, None].to(x.dtype))
        return y

    return call


def remembering_the_routing():
    seen = {}
    return lambda ids, weights: (seen.setdefault(ids.data_ptr(), ids.clone()) if len(ids) == 8 else ids, weights)


def by_one_buffer():
    buffers = {}
    return lambda x: buffers.setdefault(x.shape, torch.zeros_like(x))


def without_the_last_channel(activation, gate, up):
    return gating(activation, gate, up).index_fill(1, torch.tensor(gate.shape[1] - 1), 0)


def without_the_last_slot(ids, weights):
    return ids.index_fill(1, torch.tensor(ids.shape[1] - 1), -1), weights


def shifted_past_empty_experts(ids, weights):
    """As when groups are numbered by those that got a token."""
    return ids.unique(return_inverse=True)[1], weights


def stale_where_no_expert_is_here(ids, weights):
    """Such a token's row is not cleared, and holds something other than zeros."""
    return torch.where((ids < 0).all(1, keepdim=True) & (torch.arange(ids.shape[1]) == 0), 0, ids), weights


def with_at_least_one_pair(ids, weights):
    """As when a launch of no blocks is avoided by rounding up."""
    return stale_where_no_expert_is_here(ids, weights) if (ids < 0).all() else (ids, weights)


GPT_OSS = {"activation": "gpt_oss", "request": "mxfp4"}
ON_RANKS = {"world": 2, "options": BY_EXPERT}

# Its name -> the arguments of `plain_loop`, and those of `small_experts`
BROKEN = {
    "swaps gate and up": (lambda: {"activate": lambda name, gate, up: gating(name, up, gate)}, {}),
    "gelu for silu": (lambda: {"activate": lambda _, *both: gating("gelu_tanh", *both)}, {}),
    "drops the last channel": (lambda: {"activate": without_the_last_channel}, {}),
    "drops the last slot": (lambda: {"route": without_the_last_slot}, {}),
    "renormalizes the weights": (lambda: {"route": lambda ids, w: (ids, w / w.sum(1, keepdim=True))}, {}),
    "sorts the ids and not the weights": (lambda: {"route": lambda ids, w: (ids.sort(1).values, w)}, {}),
    "misnumbers after an empty expert": (lambda: {"route": shifted_past_empty_experts}, {}),
    "remembers the routing": (lambda: {"route": remembering_the_routing()}, {}),
    "has room for only 64 tokens an expert": (lambda: {"taken": lambda pairs: pairs[:64]}, {}),
    "takes the last down from the one before": (lambda: {"down_of": lambda number: min(number, 7)}, {}),
    "adds to its last output": (lambda: {"start": by_one_buffer()}, {}),
    "is 5% large": (lambda: {"weigh": lambda output, bias, weight: 1.05 * output * weight}, {}),
    "takes another rank's expert for its last": (lambda: {"route": lambda ids, w: (ids % 5, w)}, ON_RANKS),
    "does not clear a token with no expert here": (
        lambda: {"route": stale_where_no_expert_is_here},
        ON_RANKS | {"experts": 16, "top_k": 8},
    ),
    "cannot do nothing": (lambda: {"route": with_at_least_one_pair}, ON_RANKS),
    "adds the bias after the weight": (lambda: {"weigh": lambda output, bias, w: output * w + bias}, GPT_OSS),
    "forgets the clamp": (
        lambda: {"activate": lambda _, gate, up: (up + 1) * gate * torch.sigmoid(1.702 * gate)},
        GPT_OSS,
    ),
}
