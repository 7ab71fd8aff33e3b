"""Checking an ONNX file against test vectors, in this environment or another. Imports neither onnx nor torch."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantbench.errors import InputError
from quantbench.files.schema import read_as
from quantbench.models.onnx.checker.check import CheckResult, check
from quantbench.models.onnx.checker.limits import DEFAULT_MAX_ERROR, DEFAULT_THRESHOLD
from quantbench.models.options import AnyPath
from quantbench.results.conditions import Conditions
from quantbench.results.details import ModelResult
from quantbench.results.record import Record

SCRIPT = Path(__file__).with_name("checker")


def check_onnx(
    model: AnyPath,
    vectors: AnyPath | None = None,
    *,
    reference: AnyPath | None = None,
    temperature: float | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    max_error: float = DEFAULT_MAX_ERROR,
    max_argmax_changes: int = 0,
    max_crossings: int = 0,
    logits: str | None = None,
    dimensions: Mapping[str, int] | None = None,
    save_vectors: AnyPath | None = None,
    python: AnyPath | None = None,
) -> CheckResult:
    """Run `model` on `vectors`, and compare it with what they expect or with what `reference` computes.

    The arguments are the options of `quantbench check`. A failed check shows in the result's `passed`, and bad input
    raises InputError.
    """
    paths = {"vectors": vectors, "reference": reference, "save_vectors": save_vectors}
    options: dict[str, Any] = {name: Path(path) for name, path in paths.items() if path is not None} | {
        "temperature": temperature,
        "threshold": threshold,
        "max_error": max_error,
        "max_argmax_changes": max_argmax_changes,
        "max_crossings": max_crossings,
        "logits": logits,
        "dimensions": dimensions,
    }
    return check(Path(model), **options) if python is None else _check_elsewhere(Path(python), Path(model), options)


def _check_elsewhere(python: Path, model: Path, options: dict[str, Any]) -> CheckResult:
    named = python / "bin" / "python" if python.is_dir() else python
    if not (program := shutil.which(named.absolute() if named.is_file() else named)):
        raise InputError(
            f"--python {python} is no program: name an interpreter, or the folder of a virtual environment"
        )
    options["dimensions"] = json.dumps(dict(options["dimensions"] or {}))
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    # These would lend it our packages, and so our runtime.
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        with subprocess.Popen(
            [program, SCRIPT, *arguments, "--", model],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            errors="replace",
        ) as process:
            lines = []
            for line in process.stdout or ():
                lines.append(line.strip())
                if line.startswith("running "):
                    sys.stderr.write(line)
    except OSError as error:
        raise InputError(f"cannot start {python} ({error.strerror}): name a Python interpreter") from None

    for line in reversed(lines):
        if line.startswith('{"model"') and process.returncode in (0, 1):
            return read_as(CheckResult, json.loads(line))
        if line.startswith("ERROR: "):
            raise InputError(line.removeprefix("ERROR: "))
    last_words = lines[-1] if lines else f"exit code {process.returncode}"
    raise InputError(f"{python} gave no result ({last_words}): it needs Python 3.10 or later, onnxruntime and numpy")


def record_of(result: CheckResult) -> Record:
    name, _, label = Path(result.model).stem.rpartition(".")
    model = ModelResult(
        method="onnx",
        model=name or label,
        label=label if name else "checked",
        is_float=False,
        size_bytes=result.size_bytes,
        accuracy=result.comparison.accuracy,
        accuracy_samples=result.cases,
        failures=result.failures,
        sha256=result.sha256,
        onnxruntime=result.onnxruntime,
    )
    conditions = Conditions(workload=f"check, {result.cases} cases {result.inputs_sha256[:8]}; threads 1")
    return Record.of(f"check[{result.model}]", result.seconds, conditions, model=model)
