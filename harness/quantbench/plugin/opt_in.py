"""Cases that a default run leaves out: whole models, servers and real ranks."""

import re

import pytest

_MARKERS = {
    "models": "quantizes a whole model",
    "serving": "measures a running server",
    "ranks": "runs tensor parallelism as real processes",
}


def pytest_configure(config: pytest.Config) -> None:
    for marker, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}; runs only when -m names it")


def is_named(config: pytest.Config, marker: str) -> bool:
    return marker in re.findall(r"\w+", config.getoption("markexpr"))


def is_opt_in(item: pytest.Item) -> bool:
    return any(map(item.get_closest_marker, _MARKERS))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    unnamed = [marker for marker in _MARKERS if not is_named(config, marker)]
    left_out = {item for item in items if any(map(item.get_closest_marker, unnamed))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
