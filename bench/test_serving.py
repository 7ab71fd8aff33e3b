"""A running server's end-to-end latency, through the gate: `pytest -m serving --serving-url=URL`."""

import pytest


@pytest.mark.serving
def test_latency(measure_server, gated):
    record = gated(measure_server)
    assert record.serving.metrics["output_tokens_mean"], "the server does not count the tokens that it sends"
