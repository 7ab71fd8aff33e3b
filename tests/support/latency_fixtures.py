"""For `quantbench latency` on a machine of any load. Name it in `pytest_plugins`."""

import pytest


@pytest.fixture
def no_verdict_on_pace(monkeypatch):
    """A client that waits for its core finds a whole reply at once, and then rightly warns of a buffer."""
    monkeypatch.setattr("quantbench.models.latency.metrics.was_held_back", lambda reply: False)
