"""Our CUDA kernels, on the edges that bench/test_triton.py does not reach. With a GPU, each also runs there."""

from dataclasses import replace

import pytest
import torch

from quantbench.checkpoints.model import open_model
from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.product import require_indexable
from quantbench.kernels.cuda.tiling import ProductTiling, choose_tiling
from quantbench.kernels.cuda.turns import pack_rotation
from quantbench.kernels.registry import load_kernels
from quantbench.operations import operation_named
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.moe.small import small_model
from quantbench.operations.operation import Problem
from quantbench.runner.devices import gpu_device
from support.absent_gpu import CARDS, CPU, check, stand_in
from support.checking import built_in
from support.samples import make_layer

slow = pytest.mark.slow


@pytest.fixture(params=["executor", pytest.param("device", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    if request.param == "executor":
        stand_in(monkeypatch, "sm90")
        return CPU
    if not (gpu := gpu_device()):
        pytest.skip("needs a GPU")
    return gpu.torch_device


@pytest.fixture(params=["executor", pytest.param("device", marks=pytest.mark.gpu)])
def place_on(request, monkeypatch):
    """For a test of one target's own code."""

    def place(target):
        if request.param == "executor":
            stand_in(monkeypatch, target)
            return CPU
        if not (gpu := gpu_device()) or gpu.target != target:
            pytest.skip(f"needs an {target} GPU")
        return gpu.torch_device

    return place


def linear(request, k, *part_rows):
    return LinearOperands(make_layer(request, k, *part_rows))


def experts(request, *sizes, world=1, options=()):
    operation, model = operation_named("moe"), open_model(small_model(*sizes))
    return operation.load(Problem(operation, model, world, operation.sites(model)[0], request, options))


def with_each(layer, field, change):
    return Linear(tuple(replace(part, **{field: change(getattr(part, field))}) for part in layer.parts))


@pytest.mark.parametrize("variant", ["int4:g32", "int4:g64:sym", "int4:g256", "int4:channel"])
def test_each_group_size_gets_its_own_scales(place, variant):
    check("cuda_int4", linear(variant, 512, 24, 24), 3, place)


def test_more_than_64_tokens_end_in_a_ragged_block(place):
    check("cuda_nvfp4", linear("nvfp4", 640, 48, 32), 131, place)


def test_each_part_and_each_block_of_tokens_gets_its_own_input_and_scales(place):
    check("cuda_paro_mxfp4_single", linear("paro_mxfp4", 256, 64, 128, 16), 67, place)


def test_a_block_never_spans_two_rotated_parts(place):
    check("cuda_paro_int4", linear("paro_int4", 128, 48, 16, 32), 2, place)


def test_a_rotation_of_fewer_rounds_is_filled_up(place):
    layer = with_each(
        make_layer("paro_int4", 128, 16, 16),
        "rotation",
        lambda rotation: replace(rotation, theta=rotation.theta[:3], pairs=rotation.pairs[:3]),
    )
    check("cuda_paro_int4", LinearOperands(layer), 2, place)


def test_an_nvfp4_scale_of_zero_gives_zero(place):
    def without_first_row(weight):
        scales = weight.scales.view(torch.uint8).clone()
        scales[0] = 0
        return replace(weight, scales=scales.view(weight.scales.dtype))

    check("cuda_nvfp4", LinearOperands(with_each(make_layer("nvfp4", 128, 16), "weight", without_first_row)), 65, place)


@pytest.mark.parametrize(
    ("target", "name"), [("sm70", "cuda_nvfp4"), ("sm90", "cuda_nvfp4"), ("sm120", "cuda_nvfp4_w4a4")]
)
def test_every_e4m3_number_can_be_an_nvfp4_scale(place_on, target, name):
    """Each is a whole row's, so that no larger one hides it."""

    def with_all_scales(weight):
        numbers = torch.arange(256, dtype=torch.uint8)
        scales = torch.where(numbers % 128 == 127, 0, numbers)[:, None].repeat(1, 8)  # but the two NaN
        return replace(weight, scales=scales.view(weight.scales.dtype), global_scale=torch.tensor(2.0**-5))

    layer = with_each(make_layer("nvfp4", 128, 256), "weight", with_all_scales)
    check(name, LinearOperands(layer), 3, place_on(target))


@pytest.mark.parametrize("request_", ["fp8", "int8"])
def test_sm70_decodes_every_byte(place_on, request_):
    def with_all_codes(weight):
        numbers = torch.arange(256, dtype=torch.uint8)
        codes = torch.where((numbers % 128 == 127) & (request_ == "fp8"), 0, numbers)[:, None].repeat(1, 128)
        return replace(weight, codes=codes.view(weight.codes.dtype), scales=torch.full_like(weight.scales, -0.125))

    layer = with_each(make_layer(request_, 128, 256), "weight", with_all_codes)
    check(f"cuda_{request_}", LinearOperands(layer), 3, place_on("sm70"))


@pytest.mark.parametrize("exponent", [-28, 17])
@pytest.mark.parametrize("request_", ["int4", "mxfp4"])
def test_sm70_takes_scales_that_float16_cannot_hold(place_on, request_, exponent):
    def rescaled(weight):
        return replace(
            weight, scales=torch.full_like(weight.scales, 2.0**exponent if request_ == "int4" else 127 + exponent)
        )

    layer = with_each(make_layer(request_, 128, 16), "weight", rescaled)
    factor = 2.0 ** (9 if exponent < 0 else -13)  # so that float16 holds x and the result
    check(f"cuda_{request_}", LinearOperands(layer), 3, place_on("sm70"), edit=lambda inputs: (inputs[0] * factor,))


@slow
@pytest.mark.parametrize(
    ("target", "name", "layer", "m"),
    [
        ("sm70", "cuda_int4", ("int4:g32", 1408, 48, 32), 15),
        ("sm70", "cuda_int4", ("int4:g64:sym", 640, 80), 67),  # three blocks of tokens
        ("sm70", "cuda_int4", ("int4:channel", 1408, 48), 3),
        ("sm70", "cuda_nvfp4", ("nvfp4", 640, 48, 32), 67),
        ("sm70", "cuda_fp8", ("fp8:block", 640, 144, 16), 9),
        ("sm70", "cuda_int8", ("int8:tensor", 640, 48, 32), 9),
        ("sm70", "cuda_paro_mxfp4_two_pass", ("paro_mxfp4", 2176, 64, 64), 3),  # a warp takes two groups
        ("sm70", "cuda_paro_mxfp4_single", ("paro_mxfp4", 2176, 48, 16, 32), 3),
        ("sm80", "cuda_paro_mxfp4_fused", ("paro_mxfp4", 256, 32, 32), 3),
        ("sm89", "cuda_fp8", ("fp8:block", 1408, 144, 16), 9),
        ("sm120", "cuda_int8", ("int8:block", 1408, 144, 16), 9),
        ("sm120", "cuda_fp8", ("fp8:tensor", 2176, 48, 32), 67),
        ("sm120", "cuda_mxfp4_w4a4", ("mxfp4", 640, 48, 32), 67),
        ("sm120", "cuda_nvfp4_w4a4", ("nvfp4", 4224, 16), 67),  # two clusters look for the global scale
    ],
)
def test_variants_and_edges_of_the_other_products(place_on, target, name, layer, m):
    check(name, linear(*layer), m, place_on(target))


@slow
@pytest.mark.parametrize(("target", "name"), [("sm80", "cuda_int8"), ("sm89", "cuda_fp8")])
def test_w8a8_meets_the_probes_on_its_oldest_card(outcomes_of, target, name):
    selection = "-m", target, "-k", name, "--shape=256x128", "--batch=8", "-W", "error::quantbench.HazardWarning"
    outcomes, run, _ = outcomes_of(*selection, file="bench/test_linear.py")
    assert (run.code, list(outcomes.values())) == (0, [("passed", "")]), run.output
    assert "Not checked" not in run.output


@pytest.mark.parametrize("input_scales", [(0.02, 0.02), (0.02, 0.001)])
def test_each_part_quantizes_x_under_its_stored_scale(place_on, input_scales):
    scales = map(torch.tensor, input_scales)
    layer = with_each(make_layer("nvfp4", 384, 64, 48), "weight", lambda w: replace(w, input_scale=next(scales)))
    check("cuda_nvfp4_w4a4", LinearOperands(layer), 3, place_on("sm120"))


def test_a_packed_rotation_has_the_same_turns_and_meets_no_bank_twice():
    rotation = make_layer("paro_int4", 1024, 16).parts[0].rotation
    turns = pack_rotation(rotation)[0].permute(1, 3, 0, 4, 2, 5).flatten(0, 1)  # [round, group, pair, lane, bytes]
    assert ((turns[..., :2] % 32).sort(dim=3).values == torch.arange(32)[:, None]).all()
    pairs, theta = turns[..., :2].flatten(1).short(), turns[..., 2:].flatten(1).view(torch.float16)
    x = torch.eye(1024, dtype=torch.float64)[::37]
    torch.testing.assert_close(replace(rotation, pairs=pairs, theta=theta).apply(x), rotation.apply(x))


def test_overlapped_fetches_are_waited_for_across_uneven_splits(place):
    check("cuda_mxfp4_overlapped", linear("mxfp4", 1664, 144), 8, place, tiling=ProductTiling(2, 4, 1, 3, splits=3))


@slow
@pytest.mark.parametrize("target", ["sm89", "sm90"])
@pytest.mark.parametrize("m", [8, 16, 64])
def test_the_tilings_of_real_layers_are_right(monkeypatch, target, m):
    """A small layer would get other tilings. These have two blocks and an edge, and go round their ring."""
    stand_in(monkeypatch, target)
    for tiling in {choose_tiling(CARDS[target], 1088, n, 5120, m) for n in (5120, 8192, 17408)}:
        k = 128 * (tiling.splits * tiling.k_warps * (tiling.stages + 1) + 1)
        check("cuda_int4", linear("int4", k, tiling.rows + 16), m - 1, tiling=tiling)


@pytest.mark.parametrize(
    ("request_", "sizes", "m"),
    [
        ("int4", (5, 3, 256, 128), 5),
        ("mxfp4", (3, 2, 160, 96, "gpt_oss"), 9),  # biases, and neither K whole tiles
        pytest.param("nvfp4", (3, 2, 1040, 48, "gelu_tanh"), 2, marks=slow),  # K is split
    ],
)
def test_grouped_experts(place, request_, sizes, m):
    check(f"cuda_moe_{request_}", experts(request_, *sizes), m, place)


def test_one_expert_takes_every_token_in_several_blocks_and_another_ranks_are_passed_over(place):
    def crowded(inputs):
        x, ids, weights = inputs
        ids = torch.tensor([[2, -1, 7]], dtype=ids.dtype).repeat(len(x), 1)
        ids[3], ids[4:, 2] = -1, -1
        return x, ids, weights

    operands = experts("int4", 32, 3, 128, 128, world=2, options=(("expert_parallel", 1),))
    check("cuda_moe_int4", operands, 21, place, edit=crowded)


@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("cuda_int4", ("int4", 192, 16), "K to be a multiple of 128"),
        ("cuda_mxfp4", ("mxfp4", 128, 24), "N to be a multiple of 16"),
        ("cuda_int4", ("int4:g16", 128, 16), "multiples of 32"),
        ("cuda_paro_int4", ("paro_int4:r64", 128, 16), "groups of 128"),
        ("cuda_paro_int4", ("paro_int4", 128, 8, 8), "each with a multiple of 16 rows"),
        ("cuda_paro_mxfp4_single", ("paro_mxfp4", 128, 16, 16, 16, 16), "at most 3 rotated parts"),
        ("cuda_paro_mxfp4_fused", ("paro_mxfp4", 16512, 16), "only up to K=16384"),
        ("cuda_int8", ("int8", 132224, 16), "K of up to 132104"),
    ],
)
def test_what_is_not_taken_is_refused_before_any_launch(monkeypatch, name, layer, reason):
    recorder = stand_in(monkeypatch, "sm90", executes=False)
    with pytest.raises(Unsupported, match=reason):
        built_in(name).prepare(make_layer(*layer), "sm90")(torch.zeros(1, layer[1], dtype=torch.bfloat16))
    assert recorder.seen == []


def test_act_order_and_angles_beyond_float16_are_refused(monkeypatch):
    stand_in(monkeypatch, "sm90")
    ordered = with_each(
        make_layer("int4", 128, 16), "weight", lambda w: replace(w, scheme=replace(w.scheme, act_order=True))
    )
    with pytest.raises(Unsupported, match="act-order"):
        TileFormat.of(ordered)
    fine = with_each(make_layer("paro_int4", 128, 16), "rotation", lambda r: replace(r, theta=r.theta.float() + 1e-5))
    with pytest.raises(Unsupported, match="float16"):
        built_in("cuda_paro_int4").prepare(fine, "sm90")


def test_sizes_past_32_bits_and_past_a_grid_are_refused(monkeypatch):
    stand_in(monkeypatch, "sm90", executes=False)
    require_indexable(n=262144, k=65536)
    for n, k in ((16, 2**24), (2**31 - 16, 128), (2**24, 2**18)):
        with pytest.raises(Unsupported, match="32 bits"):
            require_indexable(n, k)
    for name, m, reason in (
        ("int4", 2**22, "a grid has"),
        ("paro_int4", 2**18, "a grid has"),
        ("paro_int4", 2**26, "32"),
    ):
        call = built_in(f"cuda_{name}").prepare(make_layer(name, 128, 16), "sm90")
        with pytest.raises(Unsupported, match=reason):
            call(torch.empty(m, 128, dtype=torch.bfloat16, device="meta"))


@pytest.mark.parametrize(("ending", "overlaps"), [("", False), ("_overlapped", True)])
def test_only_the_overlapped_forms_overlap(monkeypatch, ending, overlaps):
    recorder = stand_in(monkeypatch, "sm90", executes=False)
    call = built_in(f"cuda_paro_int4{ending}").prepare(make_layer("paro_int4", 128, 16, 16), "sm90")
    call(torch.zeros(1, 128, dtype=torch.bfloat16))
    assert [launch.overlaps for launch in recorder.seen] == [overlaps] * 2
    assert recorder.seen[-1].arguments[-1] == overlaps
    assert {kernel.overlaps for kernel in load_kernels() if kernel.backend.name == f"cuda{ending}"} == {overlaps}
