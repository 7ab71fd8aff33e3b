"""The pytest plugin. It is opt-in: conftest.py or `quantbench run` loads it, and installing quantbench does not."""

pytest_plugins = [
    f"{__name__}.{name}" for name in ("options", "gating", "offline", "collection", "fixtures", "terminal")
]
