"""Which MLPs can be run on several ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.errors import InputError
from quantbench.runner.cases.case import Case
from quantbench.runner.cases.matrix import Selection, list_cases

_MLPS = ("mlp", "shared", "moe")  # a model's first is taken


@dataclass(frozen=True)
class MlpCase:
    gate_up: Case
    down: Case

    @property
    def id(self) -> str:
        return self.gate_up.id.replace("_gate_up-M", "-M")

    @property
    def world(self) -> int:
        return self.gate_up.problem.world


def list_mlp_cases(selection: Selection, worlds: Sequence[int]) -> list[MlpCase]:
    """Each kernel that takes both layers in one format."""
    if min(worlds) < 2:
        raise InputError("one rank has nothing to reduce: give --tp=2 or more, or start more ranks")
    found = []
    for model in selection.models:
        names = {site.name for site in model.sites if not site.is_absent}
        mlp = next((mlp for mlp in _MLPS if {f"{mlp}_gate_up", f"{mlp}_down"} <= names), None)
        if mlp is None:
            raise InputError(f"{model.name} has no MLP whose gate and up are in one format: choose another --model")
        shapes = [f"{mlp}_gate_up", f"{mlp}_down"]
        cases = list_cases(replace(selection, models=[model], worlds=worlds, shapes=shapes, operations=["linear"]))
        by_id = {case.id: case for case in cases}
        for case in (case for case in cases if case.problem.site.name.endswith("_gate_up")):
            if down := by_id.get(case.id.replace("_gate_up-M", "_down-M")):
                found.append(MlpCase(case, down))
    return found
