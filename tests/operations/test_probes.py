"""Each kind of shipped bug fails a probe or is a hazard, and its right twin is neither."""

import ctypes

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.kernels.registry import load_kernels
from quantbench.operations.attention.requests import Requests, slots_of
from quantbench.operations.moe.small import small_model
from quantbench.runner.checks.margins import GuardedInputs
from support import attention_zoo, moe_zoo
from support.checking import as_kernel, check_and_time, problem_for, run_probes
from support.probed import BF16, FP16, FP32, attention, linear, misread, moe, product, with_scales
from support.samples import make_layer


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


def test_a_split_of_the_context_that_is_wrong_after_the_first_request_fails():
    def prepare(cache):
        attend = attention_zoo.attention(cache)

        def call(q, table, lengths):
            out, is_split = attend(q, table, lengths), len(q) < 4 and lengths.min() > 140
            return out[:1].expand_as(out) if is_split else out

        return call

    with pytest.raises(KernelFault, match="wrong result on 2 long requests"):
        run_probes(as_kernel(prepare, BF16), attention("dense"))


@pytest.mark.parametrize("window", [None, 100])
def test_a_timed_request_reads_the_last_slot_of_the_pool(window):
    requests = Requests(300, 4, window)
    pages, slots = slots_of(requests.page_table[0], requests.attended(0))
    assert (requests.pages - 1, 15) in zip(pages.tolist(), slots.tolist(), strict=True)
    assert requests.page_table.unique().tolist() == list(range(requests.pages))


def test_an_id_past_the_end_is_no_expert_of_another_rank():
    (ids,) = (inputs := GuardedInputs((torch.zeros(2, 3, dtype=torch.int32),), torch.device("cpu"))).tensors
    assert ctypes.c_int32.from_address(ids.data_ptr() + ids.nbytes).value > 2**30
    assert inputs.margins_are_intact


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
