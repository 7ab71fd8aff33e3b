"""Broken kernels, each with one fault, and the pieces that they are made of."""

import ctypes
import itertools
import threading
from dataclasses import replace

import torch

from quantbench.formats.linear import Linear

BROKEN = {}


def broken(request="int4", activations=None):
    def add(function):
        BROKEN[function.__name__] = (function, request, activations)
        return function

    return add


def right(layer):
    weight = layer.dequantize()
    return lambda x: (x.float() @ weight.T).to(x.dtype)


def with_weights(layer, change):
    return right(Linear(tuple(replace(p, weight=replace(p.weight, **change(p.weight))) for p in layer.parts)))


def then(layer, change):
    call = right(layer)
    return lambda x: change(call(x))


def on_input(layer, change):
    weight = layer.dequantize()
    return lambda x: (change(x.float()) @ weight.T).to(x.dtype)


def rotating(layer, change=lambda rotation: rotation, before_product=lambda x: x):
    parts = [(change(part.rotation), part.weight.decode()) for part in layer.parts]
    return lambda x: torch.cat([before_product(r.apply(x.float())) @ w.T for r, w in parts], dim=1).to(x.dtype)


def int8_tokens(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).nan_to_num().round() * scale


def e4m3_tokens(x):
    scale = x.float().abs().amax(1, keepdim=True) / 448
    return (x / scale).nan_to_num().to(torch.float8_e4m3fn).float() * scale


@broken()
def drops_the_last_k(layer):
    return on_input(layer, lambda x: x.index_fill(1, torch.tensor([x.shape[1] - 1]), 0))


@broken()
def drops_eight_ks_in_the_middle(layer):
    return on_input(layer, lambda x: x.index_fill(1, torch.arange(2000, 2008), 0))


@broken()
def output_2_percent_large(layer):
    return then(layer, lambda y: y * 1.02)


@broken()
def output_doubled(layer):
    return then(layer, lambda y: y * 2)


@broken()
def stale_scale_in_the_last_group(layer):
    return with_weights(layer, lambda w: {"scales": torch.cat([w.scales[:, :-1], w.scales[:, -2:-1]], dim=1)})


@broken()
def zero_point_off_by_one_in_the_last_group(layer):
    return with_weights(layer, lambda w: {"zeros": torch.cat([w.zeros[:, :-1], w.zeros[:, -1:] + 1], dim=1)})


@broken("mxfp4")
def swaps_nibbles(layer):
    return with_weights(layer, lambda w: {"codes": w.codes << 4 | w.codes >> 4})


@broken("nvfp4")
def one_global_scale_for_all_parts(layer):
    return with_weights(layer, lambda w: {"global_scale": layer.parts[1].weight.global_scale})


@broken()
def undeclared_int8_activations(layer):
    return on_input(layer, int8_tokens)


@broken()
def undeclared_fp8_activations(layer):
    return on_input(layer, e4m3_tokens)


@broken(activations="int8/token")
def truncates_its_activations(layer):
    return on_input(layer, lambda x: (x / (s := x.abs().amax(1, keepdim=True) / 127)).nan_to_num().trunc() * s)


@broken("paro_mxfp4", "e4m3/token")
def undeclared_bf16_before_the_quantizer(layer):
    return rotating(layer, before_product=lambda x: e4m3_tokens(x.bfloat16()))


@broken("paro_int4")
def reverses_the_rounds(layer):
    return rotating(layer, lambda r: replace(r, theta=r.theta.flip(0), pairs=r.pairs.flip(0)))


@broken()
def accumulates_in_bf16(layer):
    weights = layer.dequantize().split(16, dim=1)
    return lambda x: sum((a.float() @ w.T).bfloat16() for a, w in zip(x.split(16, dim=1), weights, strict=True))


@broken()
def one_nan(layer):
    return then(layer, lambda y: y.index_put((torch.tensor([0]), torch.tensor([5])), y.new_tensor(torch.nan)))


@broken()
def returns_zeros(layer):
    return then(layer, torch.zeros_like)


@broken()
def returns_another_dtype(layer):
    return then(layer, torch.Tensor.float)


@broken()
def returns_a_shape_that_broadcasts(layer):
    return then(layer, lambda y: y[0])


@broken()
def returns_its_first_result(layer):
    call, results = right(layer), []
    return lambda x: results[0] if results else results.append(call(x)) or results[0]


@broken()
def caches_by_address(layer):
    call, results = right(layer), {}
    return lambda x: results.setdefault(x.data_ptr(), call(x))


@broken()
def keeps_reading_its_first_buffer(layer):
    call, buffers = right(layer), []
    return lambda x: buffers.append(x) or call(buffers[0])


@broken()
def leaves_recycled_memory_unwritten(layer):
    call, recycled = right(layer), []

    def run(x):
        y = call(x)
        recycled.append(y)
        recycled[0][:, :-1] = y[:, :-1]
        return recycled[0]

    return run


@broken()
def changes_its_input(layer):
    call = right(layer)
    return lambda x: (call(x), x.mul_(2))[0]


@broken()
def finishes_on_another_thread(layer):
    """The CPU's side stream. tests/runner/test_timers.py has the same fault on a GPU."""
    call = right(layer)

    def run(x):
        y = x.new_zeros(len(x), layer.out_features)
        threading.Timer(0.2, y.copy_, [call(x)]).start()
        return y

    return run


@broken()
def goes_wrong_after_the_first_calls(layer):
    calls = itertools.count()
    return then(layer, lambda y: y if next(calls) < 4 else y * 1.05)


@broken()
def is_wrong_once_in_the_middle_of_timing(layer):
    calls = itertools.count()
    return then(layer, lambda y: y * 1.05 if next(calls) == 7 else y)


@broken()
def drops_the_rows_past_its_last_whole_tile(layer):
    return then(layer, lambda y: y if len(y) == 1 else y.index_fill(0, torch.arange(len(y) // 8 * 8, len(y)), 0))


@broken()
def reads_the_first_tile_of_64_tokens_again(layer):
    return on_input(layer, lambda x: x[torch.arange(len(x)) % 64])


@broken()
def divides_by_the_size_of_a_zero_row(layer):
    return on_input(layer, lambda x: x / x.abs().amax(1, keepdim=True) * x.abs().amax(1, keepdim=True))


@broken()
def clamps_its_input(layer):
    return on_input(layer, lambda x: x.clamp(-1024, 1024))


def past_the_end(x, count):
    return torch.frombuffer((ctypes.c_char * (count * x.itemsize)).from_address(x.data_ptr() + x.nbytes), dtype=x.dtype)


@broken()
def reads_past_its_input_against_zero_weights(layer):
    call = right(layer)
    return lambda x: call(x) + (past_the_end(x, 16) * 0).sum()


@broken()
def writes_past_its_input(layer):
    call = right(layer)
    return lambda x: (past_the_end(x, 16).zero_(), call(x))[1]


_kept = {}


@broken()
def keeps_one_set_of_weights(layer):
    return _kept.setdefault(layer.in_features, right(layer))


@broken("fp8:block")
def keeps_the_newest_copy_of_one_part(layer):
    first, _kept["second"] = (part.weight.decode() for part in layer.parts)
    return lambda x: (x.float() @ torch.cat([first, _kept["second"]]).T).to(x.dtype)
