"""Listing the cases: operation x target x model x TP x options x site x format x kernel x M."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.formats.schemes import is_variant_of
from quantbench.kernels.registry import Declaration
from quantbench.operations import DEFAULT_OPERATION, operation_named
from quantbench.operations.operation import Operation, Problem
from quantbench.operations.options import OptionValues
from quantbench.results.scope import names_opt_in
from quantbench.results.steps import ATTENTION, EXPERTS, LINEAR
from quantbench.runner.cases.case import Case

DEFAULT_BATCHES = (1, 8, 16, 64)


@dataclass(frozen=True)
class Selection:
    """What the user asked for. An empty field means its default."""

    models: Sequence[Model]
    kernels: Sequence[Declaration]
    targets: Sequence[str]
    batches: Sequence[int] = DEFAULT_BATCHES
    worlds: Sequence[int] = ()
    formats: Sequence[str] = ()
    shapes: Sequence[str] = ()
    named_kernels: frozenset[str] = frozenset()
    operations: Sequence[str] = (DEFAULT_OPERATION,)
    options: Mapping[str, Sequence[int]] = field(default_factory=dict)  # those of the operations, by name

    @property
    def is_whole_step(self) -> bool:
        return len({LINEAR, EXPERTS, ATTENTION} & set(self.operations)) > 1

    def offers(self, operation: Operation, site: Any) -> bool:
        return not operation.is_opt_in(site) or site.shape_class in self.shapes


def list_cases(selection: Selection) -> list[Case]:
    cases = []
    selection = replace(selection, kernels=[kernel for kernel in selection.kernels if _is_offered(kernel, selection)])
    for target, problem in product(selection.targets, _list_problems(selection)):
        takers = [(problem, kernel) for kernel in _kernels_for(target, problem, selection)]
        takers += _declared_variants(target, problem, selection)
        operation, batches = problem.operation, selection.batches
        if not selection.offers(operation, problem.site):  # it is here for a decode step's sake
            batches = [batch for batch in batches if not operation.is_prefill(batch)]
        own = [Case(target, *taker, batch) for taker in takers for batch in batches]
        cases += sorted(own, key=lambda case: case.problem.batch or 0)  # those that share operands, together
    return list(dict.fromkeys(cases))


def is_named(kernel: Declaration, keyword: str) -> bool:
    """By -k: in full or by its end ("decode_matmul"), but not by one word that it shares with a format."""
    if kernel.backend.is_opt_in:
        return names_opt_in(keyword, kernel.backend.name, kernel.name)
    words = re.findall(r"\w+", keyword)
    return kernel.name in words or kernel.name.endswith(tuple(word for word in words if "_" in word))


def _is_offered(kernel: Declaration, selection: Selection) -> bool:
    return not kernel.backend.is_absent and (not kernel.backend.is_opt_in or kernel.name in selection.named_kernels)


def able_kernels(target: str, problem: Problem, kernels: Sequence[Declaration]) -> list[Declaration]:
    return [
        kernel for kernel in kernels if kernel.op == problem.operation.name and kernel.takes(target, problem.settings)
    ]


def _declared_variants(target: str, plain: Problem, selection: Selection) -> list[tuple[Problem, Declaration]]:
    """Where a format is run without a variant, a kernel also gets those that it names."""
    return [
        (replace(plain, request=request), kernel)
        for kernel in selection.kernels
        if kernel.op == plain.operation.name and target in kernel.targets
        for request in kernel.formats
        if request.partition(":")[0] == plain.request and not is_variant_of(plain.settings, request)
        if request in plain.operation.requests(plain.site, [request])  # a checkpoint is measured as stored
    ]


def _list_problems(selection: Selection) -> list[Problem]:
    pairs = list(product(map(operation_named, selection.operations), selection.models))
    known = dict.fromkeys(site.shape_class for operation, model in pairs for site in operation.sites(model))
    if known and (unknown := [name for name in selection.shapes if name not in known]):
        raise InputError(f"there is no shape class {unknown[0]!r} here: choose from {', '.join(known)}")
    for name in selection.operations:
        operation_named(name).require_models(selection.models, selection.formats)
    if not (problems := [problem for pair in pairs for problem in _problems_of(*pair, selection)]):
        raise InputError(_why_no_problems(pairs, selection))
    return problems


def _why_no_problems(pairs: Sequence[tuple[Operation, Model]], selection: Selection) -> str:
    unasked = [problem for pair in pairs for problem in _problems_of(*pair, replace(selection, formats=()))]
    if not unasked:
        names = " or ".join(model.name for model in selection.models)
        return f"--op={','.join(selection.operations)} has no layer in {names}: choose another --op or --model"
    refusals = [problem.refusal() for problem in unasked]
    if all(refusals):
        return str(refusals[0])
    asked, offered = ", ".join(selection.formats), ", ".join(dict.fromkeys(problem.format for problem in unasked))
    return f"no selected layer can be measured as {asked}: drop --format, or choose from {offered}"


def _problems_of(operation: Operation, model: Model, selection: Selection) -> Iterator[Problem]:
    worlds = selection.worlds if selection.worlds and not model.is_bare else [model.default_world]
    for world, options, site in product(worlds, _option_values(operation, selection), operation.sites(model)):
        if selection.shapes and site.shape_class not in selection.shapes:
            continue
        requests = operation.requests(site, selection.formats) if selection.offers(operation, site) else []
        if not requests and selection.is_whole_step:
            yield from (
                Problem(operation, model, world, site, request, options) for request in operation.step_requests(site)
            )
        for request in requests:
            problem = Problem(operation, model, world, site, request, options)
            # A default format that does not fit is skipped with its reason. What was asked for by name is refused.
            if (selection.formats or model.obstacle(world)) and (refusal := problem.refusal()):
                raise InputError(refusal)
            yield problem


def _option_values(operation: Operation, selection: Selection) -> list[OptionValues]:
    choices = (
        [(option.name, value) for value in selection.options.get(option.name) or [option.default]]
        for option in operation.options
    )
    return [tuple((name, value) for name, value in chosen if value) for chosen in product(*choices)]


def _kernels_for(target: str, problem: Problem, selection: Selection) -> list[Declaration]:
    able = able_kernels(target, problem, selection.kernels)
    if problem.operation.is_small(problem):
        return able
    chosen = [kernel for kernel in able if not kernel.is_slow or kernel.name in selection.named_kernels]
    is_only_format = len(problem.operation.requests(problem.site, ())) == 1  # as in a quantized checkpoint
    return chosen if chosen or not (selection.formats or is_only_format) else able
