"""Stored cases that a later run can no longer give. A rename looks like this too.

Two questions are put to each case of the baseline. Is its kernel, format or shape class gone? And would the run have
selected it? Only a case with two yeses fails the gate, so a run of one slice answers only for that slice.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from quantbench.formats.schemes import is_variant_of
from quantbench.phrases import counted
from quantbench.results.gate.baseline import Baseline, CasesOf, SavedRecord, timed_cases
from quantbench.results.record import Record, short_name
from quantbench.results.run import Run
from quantbench.results.scope import RunScope, matches_expression, names_opt_in
from quantbench.results.work import CountedCase

_OUTSIDE = "outside"  # the back end of a --kernel-file's kernels


@dataclass(frozen=True)
class GoneCase:
    name: str
    what: str  # "kernel", "format" or "shape class"
    is_selected: bool  # the run asked for it


def gone_cases(baseline: Baseline, scope: RunScope | None) -> list[GoneCase]:
    if scope is None:
        return []
    return [
        GoneCase(saved.record.name, what, _would_be_selected(saved, scope))
        for saved in _kernel_cases(baseline, scope)
        if (what := _what_is_gone(saved.record, scope))
    ]


def unasked_cases(baseline: Baseline, scope: RunScope | None) -> list[str]:
    """Stored cases that a run with no -k leaves out, since their kernels run only if it names them."""
    if scope is None or scope.keyword:
        return []
    records = (saved.record for saved in _kernel_cases(baseline, scope))
    opt_in = (record for record in records if record.result.backend in scope.opt_in_backends)
    return [record.name for record in opt_in if not _what_is_gone(record, scope)]


def accepted_baseline(runs: Iterable[Run], cases_of: CasesOf = timed_cases) -> Baseline:
    """A run that asked for a case that was gone, and was accepted, has accepted that removal too."""
    runs = list(runs)
    baseline: Baseline = Baseline(runs, cases_of)
    for run in runs:
        for gone in gone_cases(baseline, run.scope):
            if gone.is_selected and baseline.entries[gone.name][-1].run.datetime < run.datetime:
                del baseline.entries[gone.name]
    return baseline


def complaint_about(names: list[str]) -> str:
    return (
        f"the baseline has {counted(len(names), 'selected case')} that can no longer run, such as "
        f"{short_name(names[0])}: restore the kernel or its package, or accept the removal with --benchmark-save=NAME"
    )


def _kernel_cases(baseline: Baseline, scope: RunScope) -> list[SavedRecord]:
    """The newest of each, for the targets that the run has."""
    newest = (entries[-1] for entries in baseline.entries.values())
    of_kernels = (saved for saved in newest if isinstance(saved.record, CountedCase) or saved.record.kernel)
    return [saved for saved in of_kernels if saved.record.result.target in scope.kernels]


def _what_is_gone(record: Record | CountedCase, scope: RunScope) -> str | None:
    case, operation = record.result, record.conditions.op
    if not record.name.startswith(f"test_{operation}["):  # a user's own test, which the scope does not describe
        return None
    sites = scope.sites.get(f"{operation} {case.model}")
    if sites is not None and case.site not in sites:
        return "shape class"
    formats = scope.kernels[case.target].get(case.kernel_key)
    if formats is None:
        return "kernel"
    if not any(is_variant_of(f"{case.variant}:{record.conditions.scheme}", name) for name in formats):
        return "format"
    return None


def _would_be_selected(saved: SavedRecord, scope: RunScope) -> bool:
    record, case = saved.record, saved.record.result
    return (
        case.M in scope.batches
        and (not scope.formats or case.variant in scope.formats or case.format in scope.formats)
        and _is_layer_selected(record, scope)
        and _is_kernel_asked_for(saved, scope)
        and _is_name_selected(record, scope)
    )


def _is_layer_selected(record: Record | CountedCase, scope: RunScope) -> bool:
    case = record.result
    if record.name.rpartition(f"-M{case.M}-{case.variant}-")[0] in scope.layers:
        return True
    # No other case of its layer ran. That counts only if the layer itself is gone, from a model that did run.
    has_model_run = any(f"[{case.target}-{case.model}-tp{case.tp}-" in layer for layer in scope.layers)
    if not has_model_run or (scope.shapes and case.shape not in scope.shapes):
        return False
    if sites := scope.sites.get(f"{record.conditions.op} {case.model}"):
        return case.site not in sites
    return case.backend == _OUTSIDE and not scope.operations  # a file's operation went with its last kernel


def _is_kernel_asked_for(saved: SavedRecord, scope: RunScope) -> bool:
    """Opt-in kernels, slow ones and those of a file run only on request."""
    kernel, backend, earlier = saved.record.result.kernel, saved.record.result.backend, saved.run.scope
    if backend in scope.opt_in_backends:
        return names_opt_in(scope.keyword, backend, kernel)
    if earlier and kernel in earlier.named:
        return kernel.endswith(tuple(re.findall(r"\w+", scope.keyword)))
    if backend != _OUTSIDE:
        return True
    if earlier is None:
        return bool(scope.files)
    # Its file is given again: under the same name, or with one of the same kernels.
    given = {name for names in scope.files.values() for name in names}
    own_files = {file: names for file, names in earlier.files.items() if kernel in names}
    return any(file in scope.files or given.intersection(names) for file, names in own_files.items())


def _is_name_selected(record: Record | CountedCase, scope: RunScope) -> bool:
    """By pytest's own means: node ids, --deselect and -k."""
    name, test = record.name, record.name.partition("[")[0]
    parents = "bench", f"test_{record.conditions.op}.py"  # -k matches their names too
    keywords = [keyword.lower() for keyword in (name, record.result.target, *parents)]
    return (
        (not scope.node_names or name in scope.node_names or test in scope.node_names)
        and not name.startswith(tuple(scope.deselected))
        and matches_expression(scope.keyword, lambda word: any(word.lower() in keyword for keyword in keywords))
    )
