"""The pytest plugin. It is opt-in: conftest.py or `quantbench run` loads it, and installing quantbench does not."""

_MODULES = (
    "options",
    "gating",
    "coverage",
    "failures",
    "simulated",
    "opt_in",
    "rank_cases",
    "collection",
    "simulated_callables",
    "fixtures",
    "callable_fixtures",
    "language_cases",
    "onnx_cases",
    "serving_cases",
    "terminal",
    "spreading",
)
pytest_plugins = [f"{__name__}.{name}" for name in _MODULES]
