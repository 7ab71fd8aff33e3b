"""Quantizing ONNX files, and measuring each result against its float model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantbench.errors import InputError
from quantbench.files.interrupts import interrupted_only_afterwards
from quantbench.files.saving import require_writable, staging_beside
from quantbench.models.onnx.checker import comparing, generating
from quantbench.models.onnx.checker.check import expecting, notes_on_kinds, run_cases
from quantbench.models.onnx.checker.limits import DEFAULT_MAX_ERROR, checked_limits, require_positive
from quantbench.models.onnx.checker.outline import Outline
from quantbench.models.onnx.checker.session import Arrays, Session
from quantbench.models.onnx.checker.vectors import VectorCase, read_vectors
from quantbench.models.onnx.quantizing import require_known_nodes, write_quantized
from quantbench.models.onnx.results import QuantizationResult, Variant, best_within_budget, mark_pareto_front
from quantbench.models.onnx.settings import Setting, choose_settings
from quantbench.models.onnx.sources import find_sources, vectors_by_model
from quantbench.models.onnx.storage import publish
from quantbench.models.onnx.timing import time_sessions
from quantbench.models.options import AnyPath, one_or_many, require_within
from quantbench.progress import announce

_GOALS = ("smallest", "fastest")


def quantize_onnx(
    source: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    presets: str | Sequence[str] = (),
    *,
    vectors: AnyPath | None = None,
    max_error: float | None = None,
    max_argmax_changes: int | None = None,
    search: bool = False,
    pick: str | None = None,
    bits: int | None = None,
    block_size: int | None = None,
    symmetric: bool | None = None,
    accuracy_level: int | None = None,
    embeddings: bool = False,
    quantize_conv: bool = False,
    exclude: str | Sequence[str] = (),
    dimensions: Mapping[str, int] | None = None,
    temperature: float | None = None,
    logits: str | None = None,
    threads: int = 1,
) -> list[QuantizationResult]:
    """Write `out`/NAME.PRESET.onnx for a file, or each file of a folder, and return what each cost.

    The arguments are the options of `quantbench quantize onnx`. A missed budget shows in a result's `passed`, and
    bad input raises InputError. No output is replaced until every file has been quantized and run.
    """
    if pick is not None and (not search or pick.lower() not in _GOALS):
        raise InputError(f"--pick {pick} means nothing here: use it with --search, as {' or '.join(_GOALS)}")
    require_within("--threads", threads, 1, os.cpu_count() or 1)
    require_positive("--temperature", temperature)
    if search and max_error is None:
        max_error = DEFAULT_MAX_ERROR
    changes = {"block_size": block_size, "symmetric": symmetric, "accuracy_level": accuracy_level}
    job = _Job(
        settings=choose_settings(one_or_many(presets), search, quantize_conv, bits, embeddings, **changes),
        exclude=one_or_many(exclude),
        limits=checked_limits(max_error, argmax_changes=max_argmax_changes),
        search=(pick or _GOALS[0]).lower() if search else None,
        logits=logits,
        threads=threads,
    )

    out, sources = Path(out), find_sources([Path(path) for path in one_or_many(source)])
    require_writable(out)
    sources.require_spared(out / f"{name}.{label}.onnx" for name in sources.models for label in job.settings)
    require_known_nodes(list(sources.models.values()), job.exclude)
    for skipped in sources.skipped:
        announce(f"skipping {skipped.path.name}, which is quantized already")
    files = vectors_by_model(None if vectors is None else Path(vectors), sources.models)
    inputs = _read_inputs(sources.models, files, dimensions or {}, temperature)

    with staging_beside(out / "NAME.PRESET.onnx") as staging:
        results = [job.run(name, outline, inputs[name], staging) for name, outline in sources.models.items()]
        with interrupted_only_afterwards():  # an encoder and its decoder are replaced together
            for variant in (variant for result in results for variant in result.variants):
                if variant.path and not variant.is_float:
                    variant.path = publish(variant.path, out)
    return results


@dataclass(frozen=True)
class _Inputs:
    cases: list[VectorCase]
    file: Path | None  # None: generated
    temperature: float | None


def _read_inputs(
    models: Mapping[str, Outline], files: Mapping[str, Path], dimensions: Mapping[str, int], temperature: float | None
) -> dict[str, _Inputs]:
    """For every model before any is quantized, so that a bad file is found at once."""
    inputs, generated = {}, []
    for name, outline in models.items():
        announce(f"loading {outline.path.name}")
        session = Session(outline.path)
        if name in files:
            cases, stored = read_vectors(files[name], session)
        else:
            cases, stored = generating.generate_cases(session, dimensions), None
            generated += session.inputs
        inputs[name] = _Inputs(cases, files.get(name), temperature or stored)
    generating.require_known_dimensions(dimensions, generated)
    return inputs


@dataclass(frozen=True)
class _Job:
    settings: dict[str, Setting]
    exclude: list[str]
    limits: dict[str, float]
    search: str | None
    logits: str | None
    threads: int

    def run(self, name: str, source: Outline, inputs: _Inputs, staging: Path) -> QuantizationResult:
        sessions = [Session(source.path, self.threads)]
        cases = expecting(sessions[0], inputs.cases)

        def compared(results: list[Arrays]) -> comparing.OutputComparison:
            return comparing.compare(cases, results, inputs.temperature, logits=self.logits)

        itself = compared([case.outputs for case in cases])  # refuses a float model that gives NaN
        if "argmax_changes" in self.limits and not itself.predictions:
            raise InputError(f"{name} has no argmax for --max-argmax-changes to count: drop it, or pass --logits")
        timed = sorted(cases, key=lambda case: sum(array.size for array in case.inputs.values()))[len(cases) // 2]
        original = Variant("fp16" if source.is_half else "fp32", "", source.size_bytes, source.path, is_float=True)
        original.accuracy = _figures(itself)
        result = QuantizationResult(
            model=name,
            variants=[original],
            weighted_nodes=0,
            cases=len(cases),
            inputs=inputs.file.name if inputs.file else "generated",
            timed_inputs=timed.inputs,
            threads=self.threads,
            limits=self.limits,
            search=self.search,
            notes=([] if inputs.file else [generating.NOTE]) + notes_on_kinds(itself, cases[0].outputs),
        )
        refusals = []
        for number, (label, setting) in enumerate(self.settings.items(), 1):
            announce(f"[{number}/{len(self.settings)}] quantizing {name} to {label}")
            path = staging / f"{name}.{label}.onnx"
            try:
                written = write_quantized(source, label, setting, self.exclude, path)
                result.weighted_nodes = written.weighted_nodes
                result.notes += [note for note in written.notes if note not in result.notes]
                session = Session(path, self.threads)
                comparison = compared(run_cases(session, cases)[0])
            except InputError as error:
                if not self.search:
                    raise
                refusals.append(error)
                result.notes.append(f"{label} was left out: {error}.")
                continue
            sessions.append(session)
            size, failures = session.outline.size_bytes, comparing.breaches(comparison, self.limits)
            if size > source.size_bytes:
                result.notes.append(
                    f"WARNING: {label} is larger than its source ({size:,} bytes for {source.size_bytes:,})."
                )
            nodes, accuracy = written.quantized_nodes, _figures(comparison)
            result.variants.append(Variant(label, str(setting), size, path, False, nodes, accuracy, failures))
        if len(sessions) == 1:
            raise refusals[0]

        for variant, samples in zip(result.variants, time_sessions(sessions, timed.inputs), strict=True):
            variant.samples = samples
        if self.search:
            _keep_best(result, self.search)
        return result


def _figures(comparison: comparing.OutputComparison) -> dict[str, float]:
    """A threshold belongs to `check`."""
    return {name: value for name, value in comparison.accuracy.items() if name != "threshold_crossings"}


def _keep_best(result: QuantizationResult, goal: str) -> None:
    mark_pareto_front(result.variants)
    best = best_within_budget(result.variants, goal)
    result.picked = best.label if best else None
    for variant in result.variants[1:]:
        variant.path = variant.path if variant is best else None
