"""A kernel that misreads one end of a format fails, and the message names that range."""

from dataclasses import replace

import pytest
import torch

from quantbench import Unsupported
from quantbench.errors import KernelFault
from quantbench.formats.elements import decode_e4m3, unpack_nibbles
from quantbench.formats.ranges import FLOAT16_SPAN, Span, in_ranges, ranges_of
from support import attention_zoo, moe_zoo
from support.checking import as_kernel, run_probes
from support.probed import BF16, FP16, FP32, attention, linear, misread, moe, product, with_scales
from support.samples import make_layer

WIDE = Span(2.0**-100, 2.0**100)


def with_codes(change):
    return lambda weight: replace(weight, codes=change(weight.codes))


def without_subnormals(stored):
    return torch.where(stored.float().abs() < 2**-6, 0, stored.float()).to(stored.dtype)


def under_the_rows_largest(scales):
    """As when scales are kept in float16, as shares of one for the row."""
    largest = scales.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return torch.where(scales.abs() < largest * 2**-24, 0, scales)


# A way to misread a weight: its format, and the range that shows it
MISREADINGS = {
    "takes a scale's magnitude": ("int4", with_scales(torch.abs), "negative scales"),
    "flushes float16 subnormals": ("int4", with_scales(lambda s: s * ((s == 0) | (s.abs() >= 2**-14))), "smallest"),
    "takes 1 for a scale of 0": ("int8", with_scales(lambda s: torch.where(s == 0, 1.0, s)), "scales of zero"),
    "keeps an 8-bit scale in float16": ("fp8:block", with_scales(lambda s: s * (s.abs() > 2**-25)), "smallest"),
    "negates codes": ("int8:tensor", with_codes(lambda codes: torch.where(codes == -128, 127, codes)), "every code"),
    "flushes subnormal codes": ("fp8", with_codes(without_subnormals), "subnormal codes"),
    "flushes subnormal block scales": ("nvfp4", with_scales(without_subnormals), "smallest"),
    "caps an exponent": ("mxfp4", with_scales(lambda s: s.clamp(max=127)), "largest scales"),
    "borrows at a zero point of 0": ("int4", lambda w: replace(w, zeros=(w.zeros - 1) % 16 + 1), "every code"),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misread_range_fails_and_is_named(name):
    request, change, named = MISREADINGS[name]
    with pytest.raises(KernelFault, match=f"wrong result on weights with [a-z ]*{named}"):
        run_probes(as_kernel(lambda layer: product(misread(layer, change)), BF16), linear(request), name="extreme")


def test_a_code_of_minus_128_taken_for_minus_127_fails_in_float16():
    """In bfloat16 that is one rounding."""
    change = with_codes(lambda codes: codes.clamp(min=-127))
    with pytest.raises(KernelFault, match="wrong result on weights with every code"):
        run_probes(
            as_kernel(lambda layer: product(misread(layer, change)), FP16), linear("int8:tensor"), name="extreme"
        )


def test_a_fault_that_needs_both_ends_in_one_row_fails():
    kernel = as_kernel(lambda layer: product(misread(layer, with_scales(under_the_rows_largest))), BF16)
    with pytest.raises(KernelFault, match="the largest and the smallest scales in one row"):
        run_probes(kernel, linear("int4"), name="extreme")


@pytest.mark.parametrize("where", ["gate_up", "down"])
@pytest.mark.parametrize("name", ["takes a scale's magnitude", "flushes subnormal block scales"])
def test_a_misread_range_fails_in_either_product_of_an_expert(name, where):
    request, change, named = MISREADINGS[name]

    def prepare(layer):
        experts = tuple(replace(e, **{where: misread(getattr(e, where), change)}) for e in layer.experts)
        return moe_zoo.plain_loop(replace(layer, experts=experts))

    with pytest.raises(KernelFault, match=f"wrong result on experts with [a-z ]*{named}"):
        run_probes(as_kernel(prepare, BF16), moe(request), name="extreme")


@pytest.mark.parametrize(
    ("request_", "tensor"),
    [("fp8", "keys"), ("fp8", "values"), ("nvfp4", "key_block_scales"), ("nvfp4", "value_block_scales")],
)
def test_flushed_subnormals_fail_in_a_cache(request_, tensor):
    def prepare(cache):
        return attention_zoo.attention(replace(cache, **{tensor: without_subnormals(getattr(cache, tensor))}))

    with pytest.raises(KernelFault, match=r"a cache with (subnormal codes|the smallest scales)"):
        run_probes(as_kernel(prepare, BF16), attention(request_), name="extreme")


def test_the_ranges_reach_the_ends_that_each_format_defines():
    def drawn(request, name, span=WIDE):
        return in_ranges(make_layer(request, 512, 64).parts[0].weight, [name], span)

    assert set(unpack_nibbles(drawn("int4", "extreme_codes").codes).unique().tolist()) == set(range(16))
    assert {0, 15} <= set(drawn("int4", "extreme_codes").zeros.unique().tolist())
    assert (drawn("int4:sym", "extreme_codes").zeros == 8).all()
    assert drawn("int4", "largest_scales").scales.max() == 65504
    assert drawn("int4", "subnormal_scales").scales.aminmax()[0] == 2**-24
    assert drawn("int4", "subnormal_scales").scales.max() < 2**-14
    assert len(drawn("int8", "extreme_codes").codes.unique()) == 256
    assert len(drawn("fp8", "extreme_codes").codes.view(torch.uint8).unique()) == 254
    assert decode_e4m3(drawn("nvfp4", "scale_spread").scales).aminmax() == (2**-9, 448)
    assert drawn("mxfp4", "zero_scales").scales.min() == 0
    assert drawn("mxfp4", "largest_scales").scales.max() > 127 + 90
    assert drawn("mxfp4", "largest_scales", FLOAT16_SPAN).decode().abs().max() < 256
    assert "negative_scales" not in ranges_of(drawn("nvfp4", "zero_scales"))


def test_a_range_can_be_refused_by_a_declaration_or_by_looking():
    def looks(layer):
        if (layer.parts[0].weight.scales < 0).any():
            raise Unsupported("takes no sign")
        return product(layer)

    declares = as_kernel(
        lambda layer: product(misread(layer, with_scales(torch.abs))), FP32, refuses=("negative_scales",)
    )
    assert run_probes(declares, linear("int4")) == []
    gaps = run_probes(as_kernel(looks, FP32), linear("int4"), name="extreme")
    assert gaps == ["refuses weights with negative scales: takes no sign"]
