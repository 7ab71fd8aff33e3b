"""The public timer and accuracy asserts, and the fixture that gates any callable."""

import pytest
import torch

import quantbench
from support.busy_core import work_for
from support.manual import PAGES
from support.samples import make_layer, random_weight

X = torch.randn(32, 512, generator=torch.Generator().manual_seed(1)).bfloat16()
WEIGHT = (random_weight(256, 512) * torch.logspace(-1, 1, 256)[:, None]).bfloat16()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_right_product_passes_and_three_percent_fails(dtype):
    x, weight = X.to(dtype), WEIGHT.to(dtype)
    checks = [
        lambda y: quantbench.assert_accurate(y, x.double() @ weight.double().T),
        lambda y: quantbench.assert_product_accurate(y, x, weight),
    ]
    for check in checks:
        assert 0 < check(x @ weight.T) < 0.004
        with pytest.raises(AssertionError, match=r"1\.03 times the reference"):
            check(x @ weight.T * 1.03)


def test_a_layer_is_a_weight_too():
    layer = make_layer("paro_int4", 512, 64)
    assert quantbench.assert_product_accurate(layer.reference(X).bfloat16(), X, layer) < 0.004
    with pytest.raises(AssertionError):
        quantbench.assert_product_accurate((X.float() @ layer.dequantize().T).bfloat16(), X, layer)


def quantized_silu(x, dtype, to_grid=lambda values: values, gain=1):
    values = torch.nn.functional.silu(x)
    scales = values.abs().amax(1, keepdim=True) / (127 if dtype == torch.int8 else 448)
    codes = to_grid(values / scales * gain)
    return (codes.round().clamp(-128, 127) if dtype == torch.int8 else codes.clamp(-448, 448)).to(dtype), scales.float()


def toward_zero(values):
    step = values.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    return (values / step).trunc() * step


@pytest.mark.parametrize(("dtype", "truncate"), [(torch.int8, torch.trunc), (torch.float8_e4m3fn, toward_zero)])
def test_codes_may_flip_at_a_boundary_and_not_otherwise(dtype, truncate):
    expected = quantized_silu(X.double(), dtype)
    rounded = quantized_silu(X, dtype)
    assert not torch.equal(rounded[0].float(), expected[0].float())
    assert quantbench.assert_accurate(rounded, expected, dtype=torch.bfloat16) > 0
    for wrong in (quantized_silu(X.float(), dtype, truncate), quantized_silu(X.float(), dtype, gain=0.95)):
        with pytest.raises(AssertionError, match="in output 0"):
            quantbench.assert_accurate(wrong, expected, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (X[:1], X, AssertionError),
        (None, X, AssertionError),
        (X, (X, X), AssertionError),
        (X * torch.nan, X, AssertionError),
        (torch.arange(9), torch.arange(9).flip(0), AssertionError),
        (X[:0], X[:0], quantbench.InputError),
        (X, None, quantbench.InputError),
    ],
)
def test_what_cannot_be_compared_never_passes(actual, expected, error):
    with pytest.raises(error):
        quantbench.assert_accurate(actual, expected)


def test_the_timer_gives_every_call_the_same_values():
    seen = set()

    def in_place(x, factor):
        seen.add(float(x.mul_(factor).sum()))
        work_for(0.002)  # a sleep is charged less when another thread of this process waits for a core

    x = torch.ones(4)
    measurement = quantbench.time_call(in_place, x, 2, max_seconds=0)
    assert (len(measurement.samples), seen, float(x.sum())) == (5, {8}, 4)
    assert measurement.seconds >= 0.002


def test_the_documented_test_goes_through_the_gate(command, tmp_path):
    source = PAGES["docs/write-a-kernel/tuning.md"].files["test_mine.py"]
    options = "-m", "quantbench", "run", "test_mine.py", "--benchmark-max-time=0"
    (tmp_path / "test_mine.py").write_text(source)
    first = command(*options, "--benchmark-save=first", cwd=tmp_path)
    assert (first.code, "cpu timer, cold cache" in first.output) == (0, True), first.output
    slowed = source.replace("def fused(x):\n", "def fused(x):\n    __import__('time').sleep(0.1)\n")
    (tmp_path / "test_mine.py").write_text(slowed)
    assert "1 compared, 1 slower" in command(*options, "--benchmark-compare", cwd=tmp_path).output
