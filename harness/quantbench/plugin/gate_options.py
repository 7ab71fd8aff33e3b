"""pytest-benchmark's options for saving and comparing: where they save, and the combinations that cannot work."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from pytest_benchmark.utils import PercentageRegressionCheck

from quantbench.checkpoints.architectures.decoder import built_in_models
from quantbench.errors import InputError
from quantbench.plugin.options import is_timing
from quantbench.results.gate.limits import FILE_NAME
from quantbench.results.gate.storage import Destinations

_THEIR_DEFAULT_STORAGE = "file://./.benchmarks"


def destinations(config: pytest.Config) -> Destinations:
    """Raises InputError now for what would otherwise fail after minutes of timing."""
    option = config.option
    places = Destinations(_storage(config), option.benchmark_save, option.benchmark_autosave, option.benchmark_json)
    _refuse_conflicts(config, places.any)
    models = [built_in_models().get(name.lower(), name) for name in option.model]
    inputs = [*models, *option.kernel_file, option.limits or places.storage / FILE_NAME, option.benchmark_compare]
    places.require_writable(Path(given) for given in inputs if isinstance(given, str | Path))
    return places


def comparing_options(config: pytest.Config) -> list[str]:
    """As they would be typed to get the same verdict again."""
    option, storage = config.option, _storage(config)
    if not (wanted := option.benchmark_compare):
        return []
    words = [f"--benchmark-compare={wanted}" if isinstance(wanted, str) else "--benchmark-compare"]
    if storage != (config.invocation_params.dir if option.noconftest else config.rootpath) / "baselines":
        words.append(f"--benchmark-storage={storage}")
    for check in option.benchmark_compare_fail or []:
        unit = "%" if isinstance(check, PercentageRegressionCheck) else ""
        words.append(f"--benchmark-compare-fail={check.field}:{check.threshold}{unit}")
    return words + ([f"--limits={option.limits}"] if option.limits else [])


def _refuse_conflicts(config: pytest.Config, is_saving: bool) -> None:
    option = config.option
    if option.benchmark_compare == "":
        raise InputError("--benchmark-compare= is empty: name a run, or drop the equals sign")
    for name in ("--benchmark-compare-fail", "--fail-inconclusive"):
        if config.getoption(name) and not option.benchmark_compare:
            raise InputError(f"{name} compares nothing on its own: add --benchmark-compare")
    if (option.benchmark_compare or is_saving) and not is_timing(config):
        raise InputError("with timing off there is nothing to compare or save: drop --benchmark-disable or -skip")
    if option.benchmark_histogram and not (find_spec("pygal") and find_spec("pygaljs")):
        raise InputError("--benchmark-histogram needs pygal: pip install 'pytest-benchmark[histogram]'")


def _storage(config: pytest.Config) -> Path:
    given = config.option.benchmark_storage
    if given == _THEIR_DEFAULT_STORAGE:
        return config.rootpath / "baselines"
    if "://" in given.removeprefix("file://"):
        raise InputError("--benchmark-storage must be a folder: quantbench keeps its baselines in files")
    return Path(given.removeprefix("file://")).expanduser()
