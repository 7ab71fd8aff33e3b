"""The whole of `quantbench choose`: size every row, then time it, then measure what it costs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.models.capacity.plan import GIB
from quantbench.models.choose import notes
from quantbench.models.choose.accuracy import Evaluator
from quantbench.models.choose.candidates import RowMaker, list_candidates
from quantbench.models.choose.capacity import Planner
from quantbench.models.choose.kv_cache import KvRounding, cache_obstacle
from quantbench.models.choose.recipes import head_problems, recipes
from quantbench.models.choose.recommendation import recommend, withheld
from quantbench.models.choose.result import FLOAT_CACHES, Choice
from quantbench.models.choose.times import Times
from quantbench.models.language.placement import model_device
from quantbench.models.language.study import Sizes, Study, open_study
from quantbench.models.language.texts import read_texts

# For each parameter, at the peak: the float model, and a second one or the codes of two formats.
_BYTES_NEEDED = {"cpu": 8, "cuda": 4}


@dataclass(frozen=True)
class AccuracySettings:
    text: Path | None
    calibration: Path | None
    sizes: Sizes
    has_mixed_row: bool


def choose_format(
    model: Model,
    formats: Sequence[str],
    checkpoints: Sequence[str],
    planner: Planner,
    times: Times,
    batch: int,
    budget: float,
    accuracy: AccuracySettings | None,
) -> Choice:
    """Bad input is refused before the first kernel is timed."""
    deployment, kv, remarks = planner.deployment, planner.kv, list[str]()
    device = model_device("auto" if accuracy else "cpu")
    candidates = list_candidates(model, formats, checkpoints, planner, remarks)
    heads = head_problems(model, deployment.tp)
    if accuracy:
        read_texts(accuracy.calibration, accuracy.text)
        _require_memory(model.name, planner.footprint.params, device)

    problems = [problem for candidate in candidates for problem in candidate.problems if not problem.refusal()]
    times.obtain([*problems, *heads], batch)
    times.require_a_step([candidate.problems for candidate in candidates], batch)
    head_seconds = min((record.seconds for head in heads for record in times.of(head, batch)), default=None)
    maker, rows = RowMaker(times.target, head_seconds or 0), []
    for candidate in candidates:
        candidate.recipes = recipes(candidate.problems, times, batch, candidate.source == "gguf")
        rows.append(maker.row(candidate, candidate.recipes[0]))

    tokens, digest, cache, obstacle = 0, None, None, None
    if accuracy:
        study = open_study(model.source, accuracy.text, accuracy.calibration, None, accuracy.sizes, device)
        cache, obstacle = _simulated_cache(model, study, planner)
        evaluator = Evaluator(study, model, candidates, maker, budget, cache)
        rows = evaluator.rows(remarks)
        if accuracy.has_mixed_row and not obstacle:
            if mixed := evaluator.mixed_row(planner.of_size):
                rows.append(mixed)
            else:
                remarks.append(notes.NO_MIXED_ROW)
        tokens, digest = evaluator.tokens, study.describe_inputs()["inputs_sha256"]
    for row in rows if obstacle else ():
        row.within_budget = None if row.within_budget else row.within_budget  # the cache may take it over

    rows.sort(key=lambda row: (row.step_seconds is None, row.step_seconds, row.capacity.weights_bytes))
    advice = withheld(kv, obstacle) if obstacle else recommend(rows, budget, times.device, kv if cache else None)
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
        tokens=tokens,
        inputs_sha256=digest,
        timed_models=times.models,
        is_kv_in_costs=cache is not None,
    )
    choice.notes = notes.on_accuracy(choice) + remarks
    if any(row.step_seconds for row in rows):
        untimed = {candidate.name: times.untimed(candidate.problems, batch) for candidate in candidates}
        choice.notes += notes.on_steps(choice, head_seconds, any(site.shape.routing for site in model.sites), untimed)
    choice.notes += times.notes + [f"In the plan, {note}." for note in planner.notes]
    return choice


def _simulated_cache(model: Model, study: Study, planner: Planner) -> tuple[KvRounding | None, str | None]:
    """What simulates a quantized cache, or else why nothing can."""
    if planner.kv in FLOAT_CACHES:
        return None, None
    assert model.config
    cache, tokens = KvRounding(planner.kv, model.config.model_type), study.evaluation[0][:1]
    obstacle = cache_obstacle(study.model, cache, planner.footprint.kv, planner.deployment.engine, tokens)
    return None if obstacle else cache, obstacle


def _require_memory(name: str, parameters: int, device: torch.device) -> None:
    if device.type == "cuda":
        where, there = "the GPU", torch.cuda.mem_get_info()[0]
    else:
        where, there = "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := parameters * _BYTES_NEEDED[device.type]) > there:
        raise InputError(
            f"measuring the accuracy of {name} takes about {needed / GIB:.0f} GiB, and {where} has {there / GIB:.0f}: "
            "add --no-accuracy for speed and capacity alone, or use a larger machine"
        )
