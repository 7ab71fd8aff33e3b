"""The pytest plugin. It is opt-in: conftest.py or `quantbench run` loads it, and installing quantbench does not."""

_MODULES = (
    "options",
    "gating",
    "offline",
    "collection",
    "opt_in",
    "fixtures",
    "terminal",
)
pytest_plugins = [f"{__name__}.{name}" for name in _MODULES]
