"""The native kernels against the reference, on every instruction set that this machine can run or stand in for."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantbench import InputError, open_checkpoint
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import Q8_0, choose_scheme
from quantbench.kernels.native import library
from quantbench.kernels.native.packed_layer import PackedLayer
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.linear.reference import make_trials
from quantbench.operations.linear.settling import settle
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.devices import torch_threads
from support.checking import built_in
from support.native_builds import core  # noqa: F401 - a fixture
from support.samples import (
    DOWN_PROJ,
    GOLDEN,
    make_layer,
    random_weight,
)

REQUESTS = {
    "native_int4": ["int4:g32", "int4:g64", "int4:g128", "int4:g128:sym"],
    "native_mxfp4": ["mxfp4"],
    "native_nvfp4": ["nvfp4"],
    "native_fp8": ["fp8:tensor", "fp8:channel", "fp8:block"],
    "native_int8": ["int8:tensor", "int8:channel", "int8:block"],
    "native_bf16": ["dense"],
    "native_paro_int4": ["paro_int4:g32:r32", "paro_int4:g128:r64", "paro_int4:g128:r128"],
    **{f"native_paro_mxfp4_{way}": ["paro_mxfp4:r32", "paro_mxfp4:r128"] for way in ("two_pass", "fused", "single")},
}


def check(name, layer, x):
    kernel = built_in(name)
    layer, x = LinearOperands(layer).cast(kernel.dtype_on("cpu")).layer, x.to(kernel.dtype_on("cpu"))
    x = settle(x, layer, kernel.activations, torch.Generator().manual_seed(0))
    return check_output(make_trials(layer, [x], kernel.arithmetic_on("cpu"))[0], kernel.prepare(layer.copy(), "cpu")(x))


@st.composite
def problems(draw, requests):
    request = draw(st.sampled_from(requests))
    scheme = choose_scheme(request, 128)
    k = draw(st.integers(1, 300)) if scheme.code_bits >= 8 else scheme.column_alignment * draw(st.integers(1, 5))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    # int4 keeps its scales in fp16, and a rotation's are found from sums of squares.
    extremes = [1e-6, 1e4] if scheme.base == "int4" or scheme.rotation_group else [1e-20, 1e20]

    def matrix(rows, sizes):
        values = torch.randn(rows, k, generator=generator)
        if draw(st.booleans()):
            values = values.sign() if draw(st.booleans()) else torch.ones_like(values)  # every code saturates
        values *= torch.tensor(draw(st.lists(st.sampled_from([1.0, 0.0, *sizes]), min_size=rows, max_size=rows)))[
            :, None
        ]
        return values

    rows = draw(st.lists(st.integers(1, 40) | st.just(137), min_size=1, max_size=3))
    parts = tuple(encode_part(matrix(n, extremes), scheme, seed) for seed, n in enumerate(rows))
    return Linear(parts), matrix(draw(st.integers(1, 19) | st.just(35)), [1e-12, 1e12])


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("name", REQUESTS)
@settings(max_examples=30)
@given(data=st.data(), threads=st.sampled_from([1, 2, 3]))
def test_matches_the_reference(name, data, threads):
    with torch_threads(threads):
        check(name, *data.draw(problems(REQUESTS[name])))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("name", ["native_int4", "native_mxfp4", "native_nvfp4", "native_fp8", "native_int8"])
def test_takes_more_tokens_than_one_decoding_serves(name):
    check(name, make_layer(REQUESTS[name][-1], 384, 137), random_weight(64 + 13, 384))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "int8"])
def test_an_integer_product_gives_a_token_the_same_bits_at_any_m(name):
    call, x = built_in(f"native_{name}").prepare(make_layer(name, 512, 40), "cpu"), random_weight(35, 512)
    assert torch.equal(call(x), torch.cat([call(token) for token in x.split(1)]))


def with_tensors(request, n, k, **tensors):
    part = make_layer(request, k, n).parts[0]
    return Linear((replace(part, weight=replace(part.weight, **tensors)),))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_int8_code_saturates(sign, rows):
    codes = torch.arange(-128, 128, dtype=torch.int8)[:, None].repeat(1, 256)
    check("native_int8", with_tensors("int8", 256, 256, codes=codes), torch.full((rows, 256), sign * 1.0))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_int8_takes_the_blocks_of_a_gguf(rows):
    part = encode_part(random_weight(21, 160), Q8_0, 0)
    check("native_int8", Linear((part,)), random_weight(rows, 160))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("least", [0, 1, 120, 200])
@pytest.mark.parametrize("spread", [14, 15, 16])
def test_mxfp4_scales_may_be_too_far_apart_for_16_bits(spread, least):
    scales = torch.full((37, 2), least, dtype=torch.uint8)
    scales[20:, 1] += spread  # so that a narrow panel is read beside a wide one
    codes = pack_nibbles(torch.arange(37)[:, None].expand(37, 64) % 16)
    check("native_mxfp4", with_tensors("mxfp4", 37, 64, scales=scales, codes=codes), torch.full((9, 64), 100.0))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("size", [1e-33, 1.0, 1e33])
@pytest.mark.parametrize("rows", [1, 9])
def test_subnormal_fp8_codes_survive_any_x_and_a_thread_that_flushes(rows, size):
    codes = torch.arange(1, 8, dtype=torch.uint8)[:, None].repeat(1, 8).view(torch.float8_e4m3fn)
    layer = with_tensors("fp8", 7, 8, codes=codes, scales=torch.ones(7, 1))
    call, x = built_in("native_fp8").prepare(layer, "cpu"), torch.full((rows, 8), size)
    torch.set_flush_denormal(True)
    try:
        y = call(x)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(y, (8 * size * 2.0**-9 * torch.arange(1, 8)).expand(rows, 7), rtol=1e-6, atol=0)


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4"])
def test_the_largest_sums_do_not_overflow_16_bits(name, sign):
    part = make_layer(name, 256, 16).parts[0]
    every_code = pack_nibbles(torch.arange(16)[:, None].expand(16, 256))
    check(
        f"native_{name}",
        Linear((replace(part, weight=replace(part.weight, codes=every_code)),)),
        torch.full((3, 256), sign * 1.0),
    )


@pytest.mark.usefixtures("core")
def test_every_scale_byte_and_fp8_code_decodes():
    finite = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)[:, None]
    e4m3, exponents = finite.view(torch.float8_e4m3fn), torch.arange(240, dtype=torch.uint8)[:, None]
    # In each byte of a word.
    check("native_fp8", with_tensors("fp8", 254, 4, codes=torch.cat([e4m3.roll(k) for k in range(4)], 1)), torch.eye(4))
    check("native_nvfp4", with_tensors("nvfp4", 254, 16, scales=e4m3), random_weight(1, 16))
    check("native_mxfp4", with_tensors("mxfp4", 240, 32, scales=exponents), random_weight(1, 32) * 50)
    check("native_mxfp4", with_tensors("mxfp4", 12, 32, scales=exponents[:12] + 240), random_weight(9, 32) / 50)


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize(
    "name", ["awq_gemm", "ct_int4_asym", "ct_int4_sym", "ct_fp8_block_ragged", "ct_nvfp4", "paroquant_int4"]
)
def test_runs_what_the_makers_wrote(name):
    layer = open_checkpoint(GOLDEN / name).linear(DOWN_PROJ)
    assert check(f"native_{layer.format}", layer, random_weight(5, layer.in_features)) < 1e-5


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize("rows", [1, 13])
def test_fused_and_two_pass_give_identical_bytes(rows):
    packed, x = PackedLayer(make_layer("paro_mxfp4", 576, 24, 8, 8)), random_weight(rows, 576)
    assert torch.equal(packed.encode(x), packed.encode_rotated(packed.rotate(x)))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize(
    "request_", ["int4", "int4:g32:sym", "mxfp4", "nvfp4", "fp8:tensor", "fp8", "fp8:block", "int8", "dense"]
)
def test_weights_are_kept_at_the_formats_own_size(request_):
    layer = LinearOperands(make_layer(request_, 1024, 256)).cast(torch.bfloat16).layer
    (packed,) = PackedLayer(layer).packed_parts
    kept = packed.panels.nbytes + (0 if packed.row_scales is None else packed.row_scales.nbytes)
    assert kept == pytest.approx(LinearOperands(layer).stored_bytes, rel=0.004)


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("name", ["mxfp4", "fp8", "int8"])
def test_a_nan_reaches_the_output_of_its_own_token_only(name, rows):
    x = random_weight(rows, 128)
    x[1, 5] = torch.nan
    y = built_in(f"native_{name}").prepare(make_layer(name, 128, 8), "cpu")(x)
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [row == 1 for row in range(rows)]


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(2, 64),
        torch.ones(128),
        torch.ones(2, 128).half(),
        torch.ones(128, 2).T,
        torch.ones(2, 128, device="meta"),
    ],
    ids=["narrow", "flat", "half", "strided", "elsewhere"],
)
@pytest.mark.parametrize("name", ["native_paro_mxfp4_single", "native_paro_mxfp4_two_pass"])
def test_a_wrong_tensor_never_becomes_a_pointer(name, x):
    with pytest.raises(InputError, match=r"needs contiguous torch\.float32"):
        built_in(name).prepare(make_layer("paro_mxfp4", 128, 8), "cpu")(x)


def test_a_layer_that_would_index_out_of_bounds_is_refused():
    part = make_layer("paro_mxfp4", 128, 8).parts[0]
    with pytest.raises(InputError, match="no permutation"):
        PackedLayer(Linear((replace(part, rotation=replace(part.rotation, pairs=part.rotation.pairs + 100)),)))
    with pytest.raises(InputError, match="needs contiguous"):
        PackedLayer(Linear((make_layer("mxfp4", 256, 8).parts[0], replace(part, rotation=None))))


@pytest.mark.usefixtures("core")
@pytest.mark.parametrize(("streams", "threads"), [(2, 1), (8, 2)])
def test_the_bandwidth_probe_reads_every_word(streams, threads):
    values = random_weight(37, 101)
    with torch_threads(threads):
        assert library.read_all(values, streams) == np.bitwise_xor.reduce(values.numpy().view(np.uint32), axis=None)
