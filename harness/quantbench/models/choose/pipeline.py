"""The whole of `quantbench choose`: size every row, then time it, then measure what it costs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.models.capacity.footprint import STORED
from quantbench.models.capacity.plan import GIB
from quantbench.models.choose import notes
from quantbench.models.choose.candidates import Entry, RowMaker
from quantbench.models.choose.capacity import Planner
from quantbench.models.choose.judging import Judging
from quantbench.models.choose.kv_cache import KvRounding, cache_obstacle
from quantbench.models.choose.model_files import StoredModel, open_stored
from quantbench.models.choose.recipes import DENSE, head_problems, problems_of, recipes
from quantbench.models.choose.recommendation import recommend, withheld
from quantbench.models.choose.result import FLOAT_CACHES, Choice, Source
from quantbench.models.choose.times import Times
from quantbench.models.language.placement import model_device
from quantbench.models.language.study import Sizes, Study, open_study
from quantbench.models.language.texts import read_texts

FLOAT_NAME = "bf16"
# For each parameter, at the peak: the float model, and a second one or the codes of two formats.
_BYTES_NEEDED = {"cpu": 8, "cuda": 4}


@dataclass(frozen=True)
class Accuracy:
    """How to measure it."""

    text: Path | None
    calibration: Path | None
    sizes: Sizes
    has_blend: bool


class Survey:
    """Making one refuses bad input, and takes no time. `run` does the work."""

    def __init__(
        self,
        model: Model,
        formats: Sequence[str],
        checkpoints: Sequence[str],
        planner: Planner,
        times: Times,
        batch: int,
        budget: float,
        accuracy: Accuracy | None,
    ) -> None:
        self._model, self._planner, self._times = model, planner, times
        self._batch, self._budget, self._accuracy = batch, budget, accuracy
        self._notes: list[str] = []
        self._place = model_device("auto" if accuracy else "cpu")
        self._entries = [entry for request in dict.fromkeys([DENSE, *formats]) if (entry := self._of_format(request))]
        if planner.footprint.is_quantized and planner.footprint.stored_bytes:
            self._entries.append(Entry(STORED, "checkpoint", planner.of_format(STORED), []))
        for source in dict.fromkeys(checkpoints):
            self._entries.append(self._of_stored(open_stored(source, model)))
        self._heads = head_problems(model, planner.deployment.tp)
        if accuracy:
            read_texts(accuracy.calibration, accuracy.text)
            _require_memory(model.name, planner.footprint.params, self._place)

    def run(self) -> Choice:
        times, deployment, kv = self._times, self._planner.deployment, self._planner.kv
        problems = [problem for entry in self._entries for problem in entry.problems if not problem.refusal()]
        times.obtain([*problems, *self._heads], self._batch)
        times.require_a_step([entry.problems for entry in self._entries], self._batch)
        head_seconds = min((each.seconds for head in self._heads for each in times.of(head, self._batch)), default=None)
        maker = RowMaker(times.target, head_seconds or 0)
        ways = {entry: recipes(entry.problems, times, self._batch, entry.source == "gguf") for entry in self._entries}
        rows = [maker.row(entry.name, entry.source, entry.capacity, own[0]) for entry, own in ways.items()]
        tokens, digest, cache, obstacle = 0, None, None, None
        if how := self._accuracy:
            study = open_study(self._model.source, how.text, how.calibration, None, how.sizes, self._place)
            cache, obstacle = self._cache_for(study)
            judge = Judging(study, self._model, ways, maker, self._budget, cache)
            rows = judge.rows()
            self._notes += judge.notes
            if how.has_blend and not obstacle:
                mixed = judge.mixed_row(self._planner.of_size)
                rows += [mixed] if mixed else []
                self._notes += [] if mixed else [notes.NO_BLEND]
            tokens, digest = judge.scorer.tokens, study.describe_inputs()["inputs_sha256"]
        for row in rows if obstacle else ():
            row.within_budget = None if row.within_budget else row.within_budget  # the cache may take it over
        rows.sort(key=lambda row: (row.step_seconds is None, row.step_seconds, row.capacity.weights_bytes))
        is_timed = any(row.step_seconds for row in rows)
        choice = Choice(
            model=self._model.name,
            device=times.device,
            target=times.target,
            times_from=times.origin,
            budget=self._budget,
            vram_gib=deployment.vram_gib,
            tp=deployment.tp,
            context_len=deployment.context_len,
            kv=kv,
            batch=self._batch,
            rows=rows,
            recommendation=(
                withheld(kv, obstacle)
                if obstacle
                else recommend(rows, self._budget, times.device, kv if cache else None)
            ),
            engine=deployment.engine,
            tokens=tokens,
            inputs_sha256=digest,
            timed_models=times.models,
            is_kv_in_costs=cache is not None,
        )
        is_routed = any(site.shape.routing for site in self._model.sites)
        untimed = {entry.name: times.untimed(entry.problems, self._batch) for entry in self._entries}
        choice.notes = notes.on_accuracy(choice) + self._notes
        choice.notes += notes.on_steps(choice, head_seconds, is_routed, untimed) if is_timed else []
        choice.notes += times.notes + [f"In the plan, {note}." for note in self._planner.notes]
        return choice

    def _cache_for(self, study: Study) -> tuple[KvRounding | None, str | None]:
        """What simulates a quantized cache, or else why nothing can."""
        planner = self._planner
        if planner.kv in FLOAT_CACHES:
            return None, None
        assert self._model.config
        cache, tokens = KvRounding(planner.kv, self._model.config.model_type), study.evaluation[0][:1]
        obstacle = cache_obstacle(study.model, cache, planner.footprint.kv, planner.deployment.engine, tokens)
        return None if obstacle else cache, obstacle

    def _of_format(self, request: str) -> Entry | None:
        problems = problems_of(self._model, request, self._planner.deployment.tp)
        if request == DENSE:
            return Entry(FLOAT_NAME, "float", self._planner.of_format(FLOAT_NAME), problems)
        unfit = [problem.site.name for problem in problems if problem.request == DENSE]
        if len(unfit) == len(problems):
            self._notes.append(f"{request} is left out: its blocks do not divide any layer of this model.")
            return None
        if unfit:
            self._notes.append(f"In {request}, {', '.join(unfit)} stays in 16 bits: the blocks do not divide it.")
        if refusal := next(filter(None, (problem.refusal() for problem in problems)), None):
            self._notes.append(f"{request} is left out: {refusal}.")
            return None
        return Entry(request, "rounded", self._planner.of_format(request), problems)

    def _of_stored(self, stored: StoredModel) -> Entry:
        taken = {entry.name for entry in self._entries}
        names = (stored.name if count == 1 else f"{stored.name}.{count}" for count in range(1, len(taken) + 2))
        name = next(name for name in names if name not in taken)
        problems = problems_of(stored.model, DENSE, self._planner.deployment.tp) if stored.model else []
        self._notes += stored.model.notes() if stored.model else []
        source: Source = "gguf" if stored.is_gguf else "checkpoint"
        return Entry(name, source, self._planner.of_stored(stored.source), problems, stored)


def _require_memory(name: str, parameters: int, place: torch.device) -> None:
    if place.type == "cuda":
        where, there = "the GPU", torch.cuda.mem_get_info()[0]
    else:
        where, there = "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := parameters * _BYTES_NEEDED[place.type]) > there:
        raise InputError(
            f"measuring the accuracy of {name} takes about {needed / GIB:.0f} GiB, and {where} has {there / GIB:.0f}: "
            "add --no-accuracy for speed and capacity alone, or use a larger machine"
        )
