"""Options and fixtures of the ONNX cases: each float file, and each preset of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from quantbench.errors import InputError
from quantbench.files.saving import scratch_folder
from quantbench.models.onnx.results import QuantizationResult, Variant
from quantbench.models.onnx.settings import PRESETS
from quantbench.plugin.opt_in import is_named
from quantbench.plugin.options import as_usage_error
from quantbench.plugin.sections import show
from quantbench.plugin.suite import parameters_of, suite_of
from quantbench.results.record import Record

_EXAMPLE = "distilbert-sst2"
_FLOAT = "float"
# The default budget is on the mean: one case at a classifier's boundary moves far under any rounding.
_MAX_MEAN_ERROR = 0.1
_SOURCES = pytest.StashKey[dict[str, Path | None]]()
_RESULTS = pytest.StashKey[dict[str, QuantizationResult]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantbench")
    sources = "with -m models: a float .onnx file or a folder; repeatable (default: DistilBERT SST-2, exported)"
    group.addoption("--onnx", action="append", default=[], type=Path, metavar="PATH", help=sources)
    vectors = "their inputs: JSON or .npz, or a folder with NAME.json for each (default: generated)"
    group.addoption("--onnx-vectors", type=Path, metavar="PATH", help=vectors)
    budget = f"the worst case's probability or relative error allowed (default: a mean of {_MAX_MEAN_ERROR})"
    group.addoption("--onnx-max-error", type=float, metavar="ERROR", help=budget)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_RESULTS] = {}
    config.stash[_SOURCES] = dict.fromkeys([_EXAMPLE])
    if any(config.getoption(name) not in (None, []) for name in ("--onnx", "--onnx-vectors", "--onnx-max-error")):
        with as_usage_error():
            config.stash[_SOURCES] = _given_sources(config) or config.stash[_SOURCES]


def _given_sources(config: pytest.Config) -> dict[str, Path | None]:
    from quantbench.models.onnx.checker.limits import require_positive
    from quantbench.models.onnx.sources import find_sources

    if not is_named(config, "models"):
        raise InputError("the --onnx options belong to cases that are opt-in: add -m models")
    require_positive("--onnx-max-error", config.getoption("--onnx-max-error"))
    paths = [path.expanduser() for path in config.getoption("--onnx")]
    return {name: outline.path for name, outline in find_sources(paths).models.items()} if paths else {}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "onnx_model" in metafunc.fixturenames:
        cases = [(name, label) for name in metafunc.config.stash[_SOURCES] for label in (_FLOAT, *PRESETS)]
        metafunc.parametrize("onnx_model", cases, ids=[f"cpu-{name}-{label}" for name, label in cases], indirect=True)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for result in config.stash[_RESULTS].values():
        from quantbench.report.onnx_table import variant_sheet

        show(terminalreporter, "ONNX", [variant_sheet(result)])


@dataclass(frozen=True)
class OnnxModel:
    """One variant, already quantized and compared with its float model."""

    result: QuantizationResult
    variant: Variant

    @property
    def failures(self) -> list[str]:
        mean = self.variant.accuracy.get("mean_error", 0)
        is_over = not self.result.limits and mean > _MAX_MEAN_ERROR
        return self.variant.failures + ([f"mean error {mean:.3g} is over {_MAX_MEAN_ERROR}"] if is_over else [])

    def time(self) -> Record:
        from quantbench.models.onnx.checker.session import Session
        from quantbench.models.onnx.timing import time_sessions

        assert self.variant.path
        session = Session(self.variant.path, self.result.threads)
        return self.result.record(self.variant, time_sessions([session], self.result.timed_inputs)[0])


@pytest.fixture(scope="session")
def onnx_folder() -> Iterator[Path]:
    """pytest would keep its own temporary folders, and these files are large."""
    with scratch_folder() as folder:
        yield folder


@pytest.fixture
def onnx_model(request: pytest.FixtureRequest, onnx_folder: Path) -> OnnxModel:
    (name, label), results = request.param, request.config.stash[_RESULTS]
    try:
        if name not in results:
            results[name] = _quantize(request, name, onnx_folder)
        return OnnxModel(results[name], results[name].variants[0] if label == _FLOAT else results[name].variant(label))
    except InputError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _quantize(request: pytest.FixtureRequest, name: str, folder: Path) -> QuantizationResult:
    """To every selected preset at once, so that the table's latencies are taken in turns."""
    from quantbench.models.onnx import examples
    from quantbench.models.onnx.pipeline import quantize_onnx
    from quantbench.models.onnx.sources import vectors_by_model

    config, source = request.config, request.config.stash[_SOURCES][name]
    vectors = vectors_by_model(config.getoption("--onnx-vectors"), config.stash[_SOURCES]).get(name)
    selected = [parameters_of(item).get("onnx_model") for item in request.session.items]
    return quantize_onnx(
        source or examples.export_distilbert(folder),
        folder,
        [preset for preset in PRESETS if (name, preset) in selected] or "q8",
        vectors=vectors or (None if source else examples.DISTILBERT_VECTORS),
        max_error=config.getoption("--onnx-max-error"),
        threads=suite_of(config).timing.threads,
    )[0]
