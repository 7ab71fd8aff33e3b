import math

import pytest
import torch

from quantbench import InputError, Unsupported
from quantbench.formats.activations import ACTIVATIONS
from quantbench.formats.elements import decode_e2m1, round_to_e2m1, round_to_e4m3
from quantbench.formats.encoding import draw_part, encode_part, format_error
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import FORMATS, choose_scheme
from support.samples import make_layer, random_weight, relative_error

ROTATION_BITS = (16 + 8 * 16 + 8 * 8) / 1024  # per channel: a scale, 8 indices and 8 half angles; over N rows


@pytest.mark.parametrize(
    ("request_", "bits"),
    [
        ("dense", 16),
        ("fp8:tensor", 8 + 32 / 1024 / 512),
        ("fp8", 8 + 32 / 512),
        ("fp8:block", 8 + 32 / 128 / 128),
        ("int8", 8 + 32 / 512),
        ("int4", 4 + 20 / 128),
        ("int4:g32:sym", 4.5),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5 + 32 / 1024 / 512),
        ("paro_int4", 4 + 20 / 128 + ROTATION_BITS),
        ("paro_mxfp4", 4.25 + ROTATION_BITS),
    ],
)
def test_bits_per_weight_count_scales_zero_points_and_rotations(request_, bits):
    assert choose_scheme(request_, 512).bits_per_weight(1024, 512) == pytest.approx(bits, rel=1e-12)


def test_sizes_and_shapes_are_readable_without_torch(command):
    names = "formats.schemes", "formats.splits", "checkpoints.architectures.decoder", "cli"
    modules = ", ".join(f"quantbench.{name}" for name in names)
    assert command("-c", f"import sys, {modules}; print('torch' in sys.modules)").output == "False\n"


@pytest.mark.parametrize(("k", "label"), [(5120, "g128:r128"), (576, "g64:r64"), (96, "g32:r32")])
def test_groups_are_the_largest_that_divide_k(k, label):
    assert choose_scheme("paro_int4", k).label == f"paro_int4:{label}"


def test_a_k_that_no_group_divides_is_refused():
    with pytest.raises(InputError, match="multiple of 32, and K is 80"):
        choose_scheme("int4", 80)


# For normal weights. int8: a step of 3.2 sigma / 127 over sqrt(12). int4: 5.2 sigma / 15 over sqrt(12).
@pytest.mark.parametrize(
    ("request_", "low", "high"),
    [
        ("int8", 0.006, 0.009),
        *((f"fp8:{granularity}", 0.02, 0.03) for granularity in ("tensor", "channel", "block")),
        *((request, 0.09, 0.125) for request in ("int4", "int4:sym", "mxfp4", "nvfp4", "paro_int4", "paro_mxfp4")),
    ],
)
def test_encoding_costs_what_the_format_should(request_, low, high):
    layer, source = make_layer(request_, 512, 200), make_layer("dense", 512, 200)
    x = random_weight(64, 512, seed=9)
    assert low < format_error(layer, source) < high
    assert relative_error(layer.reference(x), source.reference(x)) == pytest.approx(format_error(layer, source), 0.05)


@pytest.mark.parametrize("name", FORMATS)
def test_zero_rows_and_a_zero_matrix_encode_to_zero(name):
    values = random_weight(4, 128)
    values[1] = 0
    assert not encode_part(values, choose_scheme(name, 128)).weight.decode()[1].any()
    assert not encode_part(0 * values, choose_scheme(name, 128)).weight.decode().any()


def test_e2m1_puts_even_k_in_the_low_nibble_and_ties_go_to_even():
    assert decode_e2m1(torch.tensor([[0xF1, 0x5A]], dtype=torch.uint8)).tolist() == [[0.5, -6, -1, 3]]
    assert round_to_e2m1(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9])).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_e4m3_rounding_matches_torch_on_every_float16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    values = values[values.abs() <= 448]
    assert torch.equal(round_to_e4m3(values), values.to(torch.float8_e4m3fn).float())


def test_rotation_is_the_published_loop():
    rotation = make_layer("paro_int4:r32", 64, 2).parts[0].rotation
    x = random_weight(1, 64).double()
    values = (x * rotation.channel_scales)[0].tolist()
    for pairs, angles in zip(rotation.pairs.tolist(), rotation.theta.tolist(), strict=True):
        for t, angle in enumerate(angles):
            i, j = (32 * (t // 16) + index for index in pairs[2 * t : 2 * t + 2])
            cos, sin = math.cos(angle), math.sin(angle)
            values[i], values[j] = cos * values[i] + sin * values[j], cos * values[j] - sin * values[i]
    assert rotation.apply(x)[0].tolist() == pytest.approx(values, abs=1e-15)


@pytest.mark.parametrize("name", FORMATS)
def test_synthetic_weights_are_seeded_realistic_and_have_no_two_rows_alike(name):
    first, again, other = (draw_part(1024, 512, choose_scheme(name, 512), seed).weight.decode() for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert 0.01 < first.std() < 0.05
    assert len(first.unique(dim=0)) == 1024


def quantized(x, activations):
    identity = Linear((encode_part(torch.eye(x.shape[1]), choose_scheme("dense", x.shape[1])),))
    return identity.reference(x, activations=activations)


def test_activation_models_match_torch_and_torchao():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    x = random_weight(4, 128) * 50
    scale = x.abs().amax(1, keepdim=True)
    by_127 = torch.fake_quantize_per_channel_affine(
        x, scale[:, 0] / 127, torch.zeros(4, dtype=torch.int32), 0, -128, 127
    )
    nvfp4 = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / (6 * 448))
    expected = {
        "int8/token": by_127,
        "e4m3/token": (x / scale * 448).to(torch.float8_e4m3fn).float() * scale / 448,
        "mxfp4": MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32),
        "nvfp4": nvfp4.dequantize(torch.float32),
    }
    for name, values in expected.items():
        assert relative_error(quantized(x, name), values) < 1e-6, name


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if "static" not in name])
def test_a_zero_token_quantizes_to_zero(name):
    assert not quantized(torch.zeros(2, 128), name).any()


def test_static_activations_need_a_stored_scale():
    with pytest.raises(Unsupported, match="input scale"):
        quantized(torch.ones(1, 128), "e4m3/static")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("row", 0, 4), r"multiple of 128 \(int4:g128\). World sizes that work: 1, 2, 3, 6$"),
        (("column", 0, 4), r"N=10 does not divide. World sizes that work: 1, 2, 5, 10$"),
        (("row", 2, 2), "no rank 2 of 2"),
        (("rows", 0, 2), "unknown split"),
    ],
)
def test_a_split_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        make_layer("int4", 768, 10).shard(*arguments)
