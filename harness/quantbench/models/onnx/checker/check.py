"""One file against its test vectors."""

import hashlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from . import InputError, generating
from .comparing import OutputComparison, breaches, compare
from .limits import DEFAULT_MAX_ERROR, DEFAULT_THRESHOLD, checked_limits, require_positive
from .session import Arrays, Session
from .vectors import VectorCase, read_vectors, write_vectors

_SECONDS_BETWEEN_REPORTS = 5

# A check runs on one thread, which never sleeps. Where the scheduler keeps exact accounts, they leave out other work.
_own_seconds = time.thread_time if Path("/proc/thread-self/schedstat").exists() else time.perf_counter


@dataclass
class CheckResult:
    model: str
    passed: bool
    failures: list[str]
    warnings: list[str]
    cases: int
    inputs: str  # "generated", or the name of the vectors' file
    inputs_sha256: str
    reference: str | None
    temperature: float
    threshold: float
    limits: dict[str, int | float]
    comparison: OutputComparison
    size_bytes: int  # with external data
    sha256: str
    data_sha256: dict[str, str]  # of each external data file
    onnxruntime: str
    seconds: list[float]  # of each case, run once on one thread


def check(
    model: Path,
    vectors: Path | None = None,
    reference: Path | None = None,
    temperature: float | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    max_error: float = DEFAULT_MAX_ERROR,
    max_argmax_changes: int = 0,
    max_crossings: int = 0,
    logits: str | None = None,
    dimensions: Mapping[str, int] | None = None,
    save_vectors: Path | None = None,
) -> CheckResult:
    require_positive("--temperature", temperature)
    require_positive("--threshold", threshold, below=1)
    limits = checked_limits(max_error, argmax_changes=max_argmax_changes, threshold_crossings=max_crossings)
    session = Session(model)
    cases, stored_temperature = _cases(session, vectors, reference, dimensions or {}, save_vectors)
    temperature = temperature or stored_temperature
    if save_vectors:
        write_vectors(save_vectors, cases, temperature)

    results, seconds = run_cases(session, cases)
    comparison = compare(cases, results, temperature, threshold, logits)
    failures = breaches(comparison, limits)
    warnings = [] if vectors else [generating.NOTE]
    if (classes := comparison.fewest_classes) and threshold <= 1 / classes:
        warnings.append(
            f"The threshold {threshold:g} cannot be crossed: with {classes} classes the top probability is at least "
            f"{1 / classes:.3g}. Raise --threshold."
        )
    if reference and reference.samefile(model):
        warnings.append("The reference is the model itself, so this shows only that it runs.")
    return CheckResult(
        model=model.name,
        passed=not failures,
        failures=failures,
        warnings=warnings + notes_on_kinds(comparison, results[0]),
        cases=len(cases),
        inputs=vectors.name if vectors else "generated",
        inputs_sha256=inputs_digest(cases),
        reference=reference.name if reference else None,
        temperature=temperature or 1.0,
        threshold=threshold,
        limits=limits,
        comparison=comparison,
        size_bytes=session.outline.size_bytes,
        sha256=sha256(model),
        data_sha256={path.name: sha256(path) for path in session.outline.data_files},
        onnxruntime=onnxruntime.__version__,
        seconds=seconds,
    )


def _cases(
    session: Session, vectors: Path | None, reference: Path | None, dimensions: Mapping[str, int], keep: Path | None
) -> tuple[list[VectorCase], float | None]:
    if not (vectors or reference):
        raise InputError("there is nothing to compare with: pass --vectors FILE, or --reference FLOAT_MODEL")
    if keep and (not reference or keep.suffix.lower() != ".npz" or keep.resolve() == (vectors or reference).resolve()):
        raise InputError("--save-vectors keeps what --reference computes: pass that too, and name a new .npz file")
    source = Session(reference) if reference else session
    generating.require_known_dimensions(dimensions, [] if vectors else source.inputs)
    if vectors:
        cases, temperature = read_vectors(vectors, source)
    else:
        cases, temperature = generating.generate_cases(source, dimensions), None
    return expecting(source, cases) if reference else cases, temperature


def expecting(reference: Session, cases: list[VectorCase]) -> list[VectorCase]:
    """The same inputs, expecting what this model makes of them."""
    results, _ = run_cases(reference, cases)
    return [VectorCase(case.name, case.inputs, result) for case, result in zip(cases, results, strict=True)]


def run_cases(session: Session, cases: list[VectorCase]) -> tuple[list[Arrays], list[float]]:
    results, seconds, reported = [], [], time.perf_counter()
    for number, case in enumerate(cases, 1):
        started, before = time.perf_counter(), _own_seconds()
        try:
            results.append(session.run(case.inputs))
        except InputError as error:
            raise InputError(f"{error}: check case {case.name} against the model's inputs") from None
        seconds.append(_own_seconds() - before)
        if started - reported > _SECONDS_BETWEEN_REPORTS:
            print(f"running {session.name}: {number} of {len(cases)} cases", file=sys.stderr, flush=True)
            reported = started
    return results, seconds


def notes_on_kinds(comparison: OutputComparison, result: Arrays) -> list[str]:
    name, kind = next(iter(comparison.kinds.items()))
    if comparison.fewest_classes or kind != "values" or result[name].ndim != 2 or result[name].shape[1] < 2:
        return []
    return [f"The output {name} is judged by relative error. If it holds logits, pass --logits {name}."]


def inputs_digest(cases: list[VectorCase]) -> str:
    digest = hashlib.sha256()
    for case in cases:
        for name, array in sorted(case.inputs.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
