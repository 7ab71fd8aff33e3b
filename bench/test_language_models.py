"""Whole language models: `pytest -m models -k language`, with --lm=MODEL for another than SmolLM2."""

import pytest

pytestmark = pytest.mark.models


@pytest.mark.cpu
@pytest.mark.parametrize("variant", ["float", "quantized"])
@pytest.mark.parametrize("method", ["torch", "nvfp4"])
def test_language_model(method, variant, quantized, model_threads, gated):
    result = quantized(method)
    assert variant == "float" or result.within_budget, f"perplexity rose {result.loss:.1%}, past {result.budget:.1%}"
    gated(lambda: result.measure_again(is_float=variant == "float"))


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sm100", "sm120")]
)
def test_trtllm_generates(target, trtllm, gated):
    """Never run: it needs a Blackwell GPU and TensorRT-LLM."""
    trtllm.check()
    gated(trtllm.measure)
