"""Each ONNX file of --onnx, in float and in every preset: within its accuracy budget, then timed."""

import pytest

pytestmark = [pytest.mark.models, pytest.mark.cpu]


def test_onnx(onnx_model, gated):
    assert not onnx_model.failures
    gated(onnx_model.time)
