import json

import pytest

from support.samples import ROOT

MENDED = ["float32 to bf16", "float32 to e4m3", "bf16 arithmetic", "bf16 sum", "bf16 dot"]
MENDED += ["bf16 atomic_add", "dot_scaled with e8m0", "dot_scaled with e4m3"]


@pytest.fixture(scope="module")
def is_right(command):
    outcome = command("-m", "support.interpreter_probes", cwd=ROOT / "tests", TRITON_INTERPRET="1")
    assert outcome.code == 0, outcome.output
    return json.loads(outcome.output.splitlines()[-1])


@pytest.mark.parametrize("operation", MENDED)
def test_triton_still_needs_the_mend(is_right, operation):
    assert not is_right["unmended"][operation], "Triton has fixed this: drop the mend once older versions are dropped"


@pytest.mark.parametrize("operation", MENDED)
def test_the_mend_agrees_with_torch(is_right, operation):
    assert is_right["mended"][operation]


@pytest.mark.parametrize("encoder", ["our e4m3", "our e2m1", "our int8"])
def test_our_integer_encoders_round_every_float16_to_nearest_even(is_right, encoder):
    assert is_right["mended"][encoder]


def test_fused_and_two_pass_give_identical_bytes(is_right):
    assert is_right["mended"]["fused bytes"]


def test_the_quantizers_write_scales_in_the_orders_that_vendors_take(is_right):
    assert is_right["mended"]["vendor orders"]
