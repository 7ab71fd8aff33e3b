"""Options and fixtures of the language-model cases in bench/."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import quantbench
from quantbench.checkpoints.architectures.decoder import model_name
from quantbench.errors import InputError
from quantbench.models.language import settings
from quantbench.plugin.options import as_usage_error
from quantbench.plugin.sections import show
from quantbench.plugin.suite import suite_of
from quantbench.runner.devices import torch_threads

DEFAULT_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RESULTS = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("quantbench").addoption
    add("--lm", default=DEFAULT_LANGUAGE_MODEL, metavar="MODEL", help="for -m models (default: %(default)s)")
    add("--lm-text", metavar="FILE", help="text or JSON Lines to measure its accuracy on")
    add("--lm-calibration", metavar="FILE", help="other text, to calibrate it on")
    add("--lm-budget", default=settings.BUDGET, metavar="SHARE", help="the largest rise in perplexity (default: 5%%)")
    add("--lm-tokens", type=int, default=settings.EVALUATION_TOKENS, metavar="N", help="tokens to measure accuracy on")
    add("--lm-samples", type=int, metavar="N", help="calibration samples")
    add("--lm-export", metavar="DIR", help="what `quantize nvfp4` wrote, for the TensorRT-LLM cases")


def pytest_configure(config: pytest.Config) -> None:
    with as_usage_error():
        settings.parse_budget(config.getoption("--lm-budget"))
        settings.require_sizes(tokens=config.getoption("--lm-tokens"), samples=config.getoption("--lm-samples"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # The name is in the case's id, so that the gate never compares one model with another.
    for fixture, option in (("language_model", "--lm"), ("export", "--lm-export")):
        if fixture in metafunc.fixturenames and metafunc.definition.get_closest_marker("models"):
            given = metafunc.config.getoption(option)
            metafunc.parametrize(fixture, [given], ids=[model_name(Path(given or "export"))], scope="session")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for method, result in config.stash.get(_RESULTS, {}).items():
        from quantbench.report.language_table import language_sheets

        show(terminalreporter, f"quantize {method}", language_sheets(result))


@pytest.fixture(scope="session")
def quantized(request: pytest.FixtureRequest, language_model: str, tmp_path_factory: pytest.TempPathFactory) -> Any:
    """`quantized(method)`: the model, quantized once for all cases, on the CPU."""
    option, results = request.config.getoption, request.config.stash.setdefault(_RESULTS, {})

    def quantize(method: str) -> Any:
        if method not in results:
            options = {"samples": option("--lm-samples")} if option("--lm-samples") else {}
            if method == "nvfp4":
                options |= {"device": "cpu", "out": tmp_path_factory.mktemp("nvfp4")}
            results[method] = getattr(quantbench, f"quantize_{method}")(
                language_model,
                option("--lm-text"),
                calibration=option("--lm-calibration"),
                budget=option("--lm-budget"),
                tokens=option("--lm-tokens"),
                **options,
            )
        return results[method]

    return quantize


@pytest.fixture
def model_threads(request: pytest.FixtureRequest) -> Iterator[None]:
    with torch_threads(suite_of(request.config).timing.threads):
        yield


@pytest.fixture
def trtllm(gated: Any, export: str | None) -> Iterator[Any]:
    """The export, loaded by TensorRT-LLM. `gated` comes first, since it skips a case whose GPU is absent."""
    from quantbench.models.language.trtllm import generating

    try:
        if not export:
            raise InputError("there is no export to run: give --lm-export=DIR, a folder from `quantize nvfp4`")
        with generating(Path(export).expanduser()) as generator:
            yield generator
    except InputError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
