"""The whole of `quantbench choose`: size every row, then time it, then measure what it costs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.models.capacity.plan import GIB
from quantbench.models.capacity.starting import FLOAT_NAMES, TargetEngine, engine_for
from quantbench.models.choose import notes
from quantbench.models.choose.accuracy import Evaluator
from quantbench.models.choose.candidates import Candidate, RowMaker, list_candidates, maker_of
from quantbench.models.choose.capacity import Planner
from quantbench.models.choose.kv_cache import KvRounding, cache_obstacle
from quantbench.models.choose.layerwise import LayerwiseModel, build_skeleton
from quantbench.models.choose.recipes import LinearMethod, exportable_recipes, head_problems, recipe_of, recipes
from quantbench.models.choose.recommendation import recommend, withheld
from quantbench.models.choose.result import Choice, Row
from quantbench.models.choose.times import Times
from quantbench.models.choose.variants import Variants
from quantbench.models.language.metrics import Perplexity
from quantbench.models.language.placement import model_device
from quantbench.models.language.settings import require_extra
from quantbench.models.language.study import Sizes, Study, inputs_digest, text_batches
from quantbench.models.language.texts import read_texts
from quantbench.operations.operation import Problem
from quantbench.phrases import counted
from quantbench.progress import announce
from quantbench.results.record import Record

# At the peak, for each weight of the largest layer: as it is read, and in float32. A head takes half as many.
_BYTES_NEEDED = 8
_PROBE_TOKENS = 16


@dataclass(frozen=True)
class AccuracySettings:
    text: Path | None
    calibration: Path | None
    tokens: int
    has_mixed_row: bool
    is_for_export: bool = False  # every row is measured as the engine would run its export


@dataclass(frozen=True)
class Decision:
    choice: Choice
    server: TargetEngine | None
    evaluator: Evaluator | None  # None: no accuracy was measured


@dataclass(frozen=True)
class _Accuracies:
    rows: list[Row]
    evaluator: Evaluator | None = None
    cache_obstacle: str | None = None  # why the quantized cache is not in their costs
    tokens: int = 0
    inputs_sha256: str | None = None


def choose_format(
    model: Model,
    formats: Sequence[str],
    checkpoints: Sequence[str],
    planner: Planner,
    times: Times,
    batch: int,
    budget: float,
    accuracy: AccuracySettings | None,
    asks_engine: bool,
) -> Decision:
    """Bad input is refused before the first kernel is timed. Unless it `asks_engine`, any row may be recommended."""
    deployment, kv = planner.deployment, planner.kv
    is_for_export = bool(accuracy and accuracy.is_for_export)
    remarks: list[str] = []
    candidates = list_candidates(model, formats, checkpoints, planner, times.target, remarks)
    variants = _open_variants(model, candidates[0].problems, accuracy) if accuracy else None
    server = gguf_server = None
    if asks_engine and times.target:
        server = TargetEngine(engine_for(deployment.engine, kv), times.target, deployment.tp, kv, model.config)
        gguf_server = replace(server, engine_name=engine_for(deployment.engine, kv, is_gguf=not is_for_export))

    head = _time_layers(candidates, head_problems(model, deployment.tp), times, batch)
    for candidate in candidates:
        if is_for_export and server and candidate.source == "rounded":
            candidate.recipes = exportable_recipes(candidate.problems, times, batch, server)
        else:
            candidate.recipes = recipes(candidate.problems, times, batch, candidate.source == "gguf")
    maker = RowMaker(times.target, head.seconds if head else 0, model.source, server, gguf_server)
    if accuracy and variants:
        found = _measure(Evaluator(variants, candidates, maker, budget), planner, accuracy.has_mixed_row, remarks)
    else:
        found = _Accuracies([maker.row(candidate, candidate.recipes[0]) for candidate in candidates])

    rows = sorted(found.rows, key=lambda row: (row.step_seconds is None, row.step_seconds, row.capacity.weights_bytes))
    is_kv_in_costs = bool(variants and variants.cache)
    if found.cache_obstacle:
        advice = withheld(kv, found.cache_obstacle)
    else:
        advice = recommend(rows, budget, times.device, kv if is_kv_in_costs else None)
    choice = Choice(
        model=model.name,
        device=times.device,
        target=times.target,
        times_from=times.origin,
        budget=budget,
        vram_gib=deployment.vram_gib,
        tp=deployment.tp,
        context_len=deployment.context_len,
        kv=kv,
        batch=batch,
        rows=rows,
        recommendation=advice,
        engine=deployment.engine,
        tokens=found.tokens,
        inputs_sha256=found.inputs_sha256,
        timed_models=times.models,
        is_kv_in_costs=is_kv_in_costs,
    )
    if any(method.has_seven_bits for one in candidates for recipe in one.recipes for method in recipe.values()):
        remarks.append(notes.SEVEN_BITS)
    choice.notes = notes.on_accuracy(choice, is_for_export) + remarks
    if any(row.step_seconds for row in rows):
        untimed = {candidate.name: times.untimed(candidate.problems, batch) for candidate in candidates}
        is_routed = any(site.shape.routing for site in model.sites)
        head_time = (head.seconds, maker_of(head)) if head else None
        choice.notes += notes.on_steps(choice, head_time, is_routed, untimed)
    choice.notes += notes.on_engine(choice, server) + times.notes + [f"In the plan, {note}." for note in planner.notes]
    return Decision(choice, server, found.evaluator)


def _time_layers(candidates: Sequence[Candidate], heads: Sequence[Problem], times: Times, batch: int) -> Record | None:
    """It gives the head's fastest kernel, if it has a time."""
    problems = [problem for candidate in candidates for problem in candidate.problems if not problem.refusal()]
    times.obtain([*problems, *heads], batch)
    times.require_a_step([candidate.problems for candidate in candidates], batch)
    records = (record for head in heads for record in times.of(head, batch))
    return min(records, key=lambda record: record.seconds, default=None)


def _open_variants(model: Model, float_problems: Sequence[Problem], accuracy: AccuracySettings) -> Variants:
    """It reads no weight yet."""
    require_extra("transformers", "models")
    seen, unseen = read_texts(accuracy.calibration, accuracy.text)
    _require_memory(model, float_problems, device := model_device())
    skeleton, tokenizer = build_skeleton(model)
    network = LayerwiseModel(model, skeleton, recipe_of(list(map(LinearMethod, float_problems))), device)
    sizes = Sizes(accuracy.tokens, samples=1, sample_tokens=16)  # `choose` reads no samples
    samples, selection, evaluation = text_batches(seen, unseen, tokenizer, skeleton, sizes)
    study = Study(model.name, skeleton, {}, Perplexity(), samples, selection, evaluation, tokenizer, model.checkpoint)
    return Variants(model, study, network, accuracy.is_for_export)


def _measure(evaluator: Evaluator, planner: Planner, has_mixed_row: bool, remarks: list[str]) -> _Accuracies:
    variants = evaluator.variants
    variants.cache, obstacle = _simulated_cache(variants, planner)
    rows = evaluator.rows(remarks)
    if obstacle:
        for row in rows:
            row.within_budget = None if row.within_budget else row.within_budget  # the cache may take it over
    elif has_mixed_row:
        if mixed := evaluator.mixed_row(planner.of_size):
            rows.append(mixed)
        else:
            remarks.append(notes.NO_MIXED_ROW)
    variants.saved.finish()
    if reused := variants.saved.reused:
        announce(f"took {counted(reused, 'result')} from an earlier run with the same weights, text and settings")
    tokens = sum(windows[:, 1:].numel() for windows in variants.study.evaluation)
    return _Accuracies(rows, evaluator, obstacle, tokens, inputs_digest(variants.study.evaluation))


def _simulated_cache(variants: Variants, planner: Planner) -> tuple[KvRounding | None, str | None]:
    """What simulates a quantized cache, or else why nothing can."""
    if planner.kv in FLOAT_NAMES:
        return None, None
    assert variants.model.config
    cache = KvRounding(planner.kv, variants.model.config.model_type)

    def cached_layers() -> list[str]:
        seen = variants.passes.largest_values([variants.study.evaluation[0][:1, :_PROBE_TOKENS]], cache)
        return [name for name in seen if name.startswith("k.")]

    obstacle = cache_obstacle(cached_layers, planner.kv, planner.footprint.kv, planner.deployment.engine)
    return None if obstacle else cache, obstacle


def _require_memory(model: Model, problems: Sequence[Problem], device: torch.device) -> None:
    assert model.config
    if device.type == "cuda":
        where, there = "the GPU", torch.cuda.mem_get_info()[0]
    else:
        where, there = "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    weights = Counter({"head": model.config.hidden * model.config.size("vocab_size", default=0) // 2})
    for method in map(LinearMethod, problems):
        weights.update(dict.fromkeys(map(str, method.site.layers), method.weights_a_layer))
    if (needed := max(weights.values()) * _BYTES_NEEDED) > there:
        raise InputError(
            f"measuring one layer of {model.name} takes about {needed / GIB:.0f} GiB, and {where} has "
            f"{there / GIB:.0f}: add --no-accuracy for speed and capacity alone, or use a larger machine"
        )
