"""The options and the fixture of the case that measures a running server."""

import re
from collections.abc import Callable
from typing import Any

import pytest

from quantbench.errors import InputError
from quantbench.models.latency.workload import Workload, parse_concurrencies
from quantbench.plugin.gating import gate_of
from quantbench.plugin.opt_in import is_named
from quantbench.plugin.options import as_usage_error
from quantbench.plugin.sections import show
from quantbench.results.record import Record

_NUMBERS = {
    "input_len": "tokens in a prompt",
    "output_len": "tokens to ask for",
    "warmup": "untimed requests of each client",
    "iters": "timed requests of each client",
    "timeout": "seconds for one request",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantbench-serving", "quantbench, with -m serving (as in `quantbench latency`)")
    group.addoption("--serving-url", metavar="URL", help="the running server; there is no default")
    group.addoption("--serving-engine", metavar="NAME", help="(default: what the server says)")
    group.addoption("--serving-model", metavar="NAME", help="(default: the one that the server lists)")
    group.addoption("--serving-label", metavar="NAME", default="server", help="names the case, and so its baseline")
    group.addoption("--serving-api-key-env", metavar="NAME", help="(default: OPENAI_API_KEY)")
    group.addoption("--serving-concurrency", metavar="N,...", action="append", default=[], help="(default: 1)")
    for name, meaning in _NUMBERS.items():
        default = getattr(Workload, name)
        settings: dict[str, Any] = {"type": float if name == "timeout" else int, "default": default, "metavar": "N"}
        group.addoption(f"--serving-{name.replace('_', '-')}", help=f"{meaning} (default: {default})", **settings)


def _workload(config: pytest.Config) -> Workload:
    levels = parse_concurrencies("--serving-concurrency", config.option.serving_concurrency)
    return Workload(**{name: config.getoption(f"serving_{name}") for name in _NUMBERS}, concurrencies=levels)


def pytest_configure(config: pytest.Config) -> None:
    with as_usage_error():
        _workload(config)
        if config.option.serving_url and not is_named(config, "serving"):
            raise InputError("--serving-url measures nothing on its own: add -m serving")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "measure_server" in metafunc.fixturenames:
        label = re.sub(r"[^\w.+-]+", "_", metafunc.config.option.serving_label)
        levels = _workload(metafunc.config).concurrencies
        metafunc.parametrize("measure_server", levels, ids=[f"{label}-c{level}" for level in levels], indirect=True)


@pytest.fixture
def measure_server(request: pytest.FixtureRequest) -> Callable[[], Record]:
    """Measures --serving-url at this case's concurrency. Failed, short or cached replies would pass for speed."""
    option, workload = request.config.option, _workload(request.config)

    def measure() -> Record:
        from quantbench.models.latency.discovery import find_server
        from quantbench.models.latency.load_generator import measure_latency

        if not option.serving_url:
            raise InputError("there is no server to measure: start one, and add --serving-url=http://HOST:PORT")
        server = find_server(
            option.serving_engine,
            option.serving_url,
            option.serving_model,
            option.serving_api_key_env,
            workload.timeout,
        )
        record = measure_latency(server, workload, request.param, option.serving_label)
        if (result := record.serving) and (result.failed or result.short or result.cached):
            pytest.fail("\n".join(result.errors + result.warnings), pytrace=False)
        return record

    return measure


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if records := [record for record in gate_of(config).run.records if record.serving]:
        from quantbench.report.latency_table import latency_sheets  # which needs httpx

        show(terminalreporter, "serving", latency_sheets(records))
