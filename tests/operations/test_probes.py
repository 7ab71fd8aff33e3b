"""Each kind of shipped bug fails a probe or is a hazard, and its right twin is neither."""

from dataclasses import replace

import pytest
import torch

from quantbench import Unsupported
from quantbench.checkpoints.model import bare_source, inline_source
from quantbench.errors import KernelFault
from quantbench.formats.elements import decode_e4m3, unpack_nibbles
from quantbench.formats.ranges import FLOAT16_SPAN, Span, in_ranges, ranges_of
from quantbench.kernels.registry import load_kernels
from quantbench.operations.moe.small import small_model
from quantbench.operations.probe import Subject
from quantbench.operations.trial import Arithmetic
from support import attention_zoo, moe_zoo
from support.checking import as_kernel, built_in, check_and_time, problem_for, run_probes
from support.samples import make_layer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDE = Span(2.0**-100, 2.0**100)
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


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("request_", ["int4:g32:sym", "fp8:tensor", "fp8:block", "int8", "mxfp4", "nvfp4", "paro_int4"])
def test_a_right_linear_kernel_passes(request_, dtype):
    assert run_probes(as_kernel(product, dtype), linear(request_), ("check", "hazard")) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("request_", "activation"),
    [("int4", "silu"), ("fp8:tensor", "gelu_tanh"), ("mxfp4", "gpt_oss"), ("nvfp4", "relu2")],
)
def test_a_right_moe_kernel_passes(request_, activation, dtype):
    assert run_probes(as_kernel(moe_zoo.plain_loop, dtype), moe(request_, activation), ("check", "hazard")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "window", "dtype"), [("dense", 100, BF16), ("fp8", None, FP16), ("nvfp4", 100, FP16)]
)
def test_right_attention_kernels_pass(request_, window, dtype):
    for prepare in attention_zoo.RIGHT.values():
        kernel = as_kernel(lambda cache, prepare=prepare: prepare(cache, dtype=dtype), dtype)
        assert run_probes(kernel, attention(request_, window), selected_rows=(1, 8, 64)) == []


def summing_in_bfloat16(x, weight, block=128):
    total = x.new_zeros(len(x), len(weight))
    for left, right in zip(x.float().split(block, 1), weight.split(block, 1), strict=True):
        total = (total + left @ right.T).bfloat16()
    return total


def test_a_bfloat16_accumulator_fails_on_a_layer_that_is_too_short_to_show_it():
    kernel = as_kernel(lambda layer: lambda x: summing_in_bfloat16(x, layer.dequantize()), BF16)
    check_and_time(kernel, make_layer("int4", 512, 64), 8)
    with pytest.raises(KernelFault, match="An accumulator in bfloat16"):
        run_probes(kernel, linear("int4"), name="long sum")


@pytest.mark.parametrize(("where", "size"), [("gate_up", "H=8192"), ("down", "I=8192")])
def test_a_bfloat16_accumulator_fails_in_either_product_of_an_expert(where, size):
    def multiply(expert, name, x):
        weight = getattr(expert, name).dequantize()
        return summing_in_bfloat16(x, weight) if name == where else (x.float() @ weight.T).bfloat16()

    def prepare(layer):
        def one(x, ids, weights):
            experts = (layer.experts[number] for number in ids)
            outputs = [multiply(e, "down", layer.activate(multiply(e, "gate_up", x[None]))) for e in experts]
            return (weights @ torch.cat(outputs).float()).bfloat16()

        return lambda *inputs: torch.stack(list(map(one, *inputs)))

    with pytest.raises(KernelFault, match=f"a long sum .*{size}"):
        run_probes(as_kernel(prepare, BF16), moe("int4"), name="long sum")


def test_a_prefill_path_is_checked_with_usual_and_with_extreme_weights():
    def prepare(layer, change):
        decode, prefill = product(layer), product(misread(layer, change))
        return lambda x: prefill(x) if len(x) > 256 else decode(x)

    with pytest.raises(KernelFault, match="wrong result on M=259"):
        run_probes(as_kernel(lambda layer: prepare(layer, with_scales(lambda s: 2 * s)), FP32), linear("int4"))
    with pytest.raises(KernelFault, match="negative scales"):
        run_probes(as_kernel(lambda layer: prepare(layer, with_scales(torch.abs)), FP32), linear("int4"))


def test_a_ragged_last_chunk_of_tokens_is_checked():
    def prepare(layer):
        call = product(layer)
        return lambda x: call(x) * (len(x) < 1024 or len(x) % 1024 == 0)

    with pytest.raises(KernelFault, match="wrong result on M=1027"):
        run_probes(as_kernel(prepare, FP32), linear("int4"), name="prefill")


@pytest.mark.parametrize(
    "largest_of",
    [lambda x: x.abs().amax(1).clamp(min=1 if x.shape[1] > 256 else 0), lambda x: x[:, : 2**14].abs().amax(1)],
    ids=["counts padding as 1", "stops early"],
)
def test_a_quantizer_must_find_the_largest_value_of_a_long_and_faint_token(largest_of):
    def kernel(largest_of):
        def prepare(layer):
            def call(x):
                scale = largest_of(x)[:, None] / 127
                return ((x / scale).round().clamp(-127, 127) * scale) @ layer.dequantize().T

            return call

        return as_kernel(prepare, FP32, "int8/token")

    assert run_probes(kernel(lambda x: x.abs().amax(1)), linear("int8"), name="faint") == []
    with pytest.raises(KernelFault, match="wrong result on faint tokens"):
        run_probes(kernel(largest_of), linear("int8"), name="faint")


def test_a_kernel_for_one_size_is_checked_at_that_size_and_not_failed_at_ours():
    def prepare(layer, most_rows):
        assert layer.in_features == 512
        call = product(layer)
        return lambda x: call(x) * (len(x) <= most_rows)

    gaps = run_probes(as_kernel(lambda layer: prepare(layer, 4096), FP32), linear("int4"), name="prefill")
    assert gaps[1].startswith("was not checked on M=2048, K=256 and N=256: it refuses M=3")
    with pytest.raises(KernelFault, match="wrong result on M=259, K=512"):
        run_probes(as_kernel(lambda layer: prepare(layer, 256), FP32), linear("int4"), name="prefill")


def planned_at_first_sight(plan, apply):
    """For `route`: the plan is kept for as long as the tensor is the same one."""
    kept = {"ids": None}

    def route(ids, weights):
        if kept["ids"] is not ids:
            kept.update(ids=ids, plan=plan(ids))
        return apply(ids, kept["plan"]), weights

    return route


def without_tokens_past(ids, capacity):
    place_in_expert = torch.nn.functional.one_hot(ids.long()).sum(1).cumsum(0).gather(1, ids.long())
    return ids.masked_fill(place_in_expert > capacity, -1)


@pytest.mark.parametrize(
    ("plan", "apply", "message"),
    [
        (torch.unique, lambda ids, hit: ids.masked_fill(~torch.isin(ids, hit), -1), "spreads out"),
        (lambda ids: ids.flatten().bincount().max(), without_tokens_past, "narrows"),
    ],
)
def test_a_plan_of_an_earlier_routing_fails(plan, apply, message):
    kernel = as_kernel(lambda layer: moe_zoo.plain_loop(layer, route=planned_at_first_sight(plan, apply)), BF16)
    with pytest.raises(KernelFault, match=f"a routing that {message}.* in call 2"):
        run_probes(kernel, moe("int4"), name="routings")


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("stale", "call"), [("longest", 2), ("table while the lengths stay", 6), ("no shrinking", 5)])
def test_a_plan_of_earlier_requests_fails(stale, call, window):
    def prepare(cache):
        attend, kept = attention_zoo.attention(cache), {}

        def planned(q, table, lengths):
            if stale == "longest":
                return attend(q, table, lengths.clamp(max=kept.setdefault(0, int(lengths.max()))))
            if stale == "no shrinking":
                kept[0] = lengths.maximum(kept.get(0, lengths))
                return attend(q, table, kept[0])
            return attend(q, kept.setdefault(str(lengths), table.clone()), lengths)

        return planned

    with pytest.raises(KernelFault, match=f"requests that grow.* in call {call}"):
        run_probes(as_kernel(prepare, BF16), attention("dense", window), name="change")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("name", moe_zoo.BROKEN)
def test_a_broken_moe_kernel_fails_whichever_m_is_selected(name, rows):
    fault, layer = moe_zoo.BROKEN[name]
    kernel = as_kernel(lambda layer: moe_zoo.plain_loop(layer, **fault()), BF16)
    model = small_model(9, 3, 256, 128, layer.get("activation", "silu"))
    problem = problem_for("moe", model, layer.get("request", "int4"), layer.get("world", 1), layer.get("options", ()))

    def whole_case():
        check_and_time(kernel, problem.operation.load(problem), rows, timing=moe_zoo.FEW_SAMPLES)
        run_probes(kernel, problem, selected_rows=[rows])

    with pytest.raises(KernelFault, match="wrong result"):
        whole_case()


@pytest.mark.parametrize("name", attention_zoo.BROKEN)
def test_a_broken_attention_kernel_fails_the_probes_of_a_single_request(name):
    with pytest.raises(KernelFault, match="wrong result"):
        run_probes(as_kernel(attention_zoo.BROKEN[name], BF16), attention("fp8"), selected_rows=[1])


def in_int32(index, stride):
    return int(torch.tensor(index * stride).int()) // stride


def test_a_page_offset_in_int32_fails():
    def prepare(cache, page_of):
        def attend(q, table, lengths):
            pages, table = table.unique(return_inverse=True)
            pages = [page_of(page, cache.keys.stride(0)) for page in pages.tolist()]
            used = replace(cache, keys=cache.keys[pages], values=cache.values[pages])
            return attention_zoo.attention(used)(q, table, lengths)

        return attend

    assert (
        run_probes(as_kernel(lambda cache: prepare(cache, lambda page, _: page), BF16), attention("dense"), ["far"])
        == []
    )
    with pytest.raises(KernelFault, match=r"past 2\^31 elements of the pool"):
        run_probes(as_kernel(lambda cache: prepare(cache, in_int32), BF16), attention("dense"), ["far"])


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["int4", "fp8"])
def test_an_experts_offset_in_int32_fails(request_):
    def prepare(layer):
        stride = sum(part.weight.codes.numel() for part in layer.experts[0].gate_up.parts)

        def call(x, ids, weights):
            hit = tuple(layer.experts[in_int32(number, stride)] for number in ids[0].tolist())
            return moe_zoo.plain_loop(replace(layer, experts=hit))(x, torch.arange(len(hit))[None], weights)

        return call

    with pytest.raises(KernelFault, match="the last of 256 experts"):
        run_probes(as_kernel(prepare, FP32), moe(request_), ["far"])


def test_the_last_tile_of_a_full_grid_of_pairs_lies_past_2_to_the_31():
    problem = moe("int4")
    (probe,) = (probe for probe in problem.operation.probes(problem) if probe.name.startswith("pairs"))
    subject = Subject(problem.operation.load(problem), Arithmetic(BF16))
    assert list(probe.feeds(subject)) == []
    (feed,) = probe.feeds(replace(subject, device="simulated"))
    x, ids, _ = feed.trials[0].inputs
    assert len(x) <= 2**17
    assert (ids.numel() - 2**16) * x.shape[1] > 2**31
    assert (ids.flatten().bincount() % 256).tolist() == [1] * 8


def test_a_kernel_that_would_expand_the_whole_pool_is_not_given_it(monkeypatch):
    monkeypatch.setattr("quantbench.runner.checks.feeding.host_bytes", lambda: 6e9)
    (gap,) = run_probes(as_kernel(attention_zoo.attention, BF16), attention("dense"), ["far"])
    assert gap.endswith("GB, and there is room for 4.00")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("native_int4", linear("int4:g32", "128x65536")),
        ("native_moe_int4", moe("int4")),
        ("native_attention", attention("fp8")),
    ],
    ids=["output", "experts", "pool"],
)
def test_our_cpu_kernels_reach_past_2_to_the_31(name, problem, monkeypatch):
    monkeypatch.setattr("quantbench.runner.checks.feeding._MOST_SECONDS", 600)
    assert run_probes(built_in(name), problem, ["far"]) == []


def asserts_rows(call):
    def checked(x):
        assert len(x)
        assert x.is_contiguous()
        return call(x)

    return checked


def test_an_assertion_is_a_refusal_of_a_hazard_and_an_accident_is_not():
    gaps = run_probes(as_kernel(lambda layer: asserts_rows(product(layer)), FP32), linear("int8"), ["hazard"])
    assert [gap.partition(":")[0] for gap in gaps] == [
        "refuses M=0",
        "refuses an input that is a slice of a wider tensor",
    ]
    with pytest.raises(KernelFault, match="ZeroDivisionError"):
        run_probes(
            as_kernel(lambda layer: lambda x: product(layer)(x) * (len(x) / len(x)), FP32), linear("int8"), ["hazard"]
        )


CPU_KERNELS = [kernel for kernel in load_kernels() if "cpu" in kernel.targets and not kernel.backend.is_absent]


@pytest.mark.parametrize("kernel", CPU_KERNELS, ids=lambda kernel: kernel.name)
def test_no_built_in_cpu_kernel_has_a_hazard(kernel):
    for request in kernel.formats if kernel.op == "attention" else kernel.formats[:1]:
        problem = {"linear": linear, "moe": moe, "attention": attention}[kernel.op](request)
        assert all(
            gap.startswith("refuses an input that is a slice") for gap in run_probes(kernel, problem, ["hazard"])
        )
