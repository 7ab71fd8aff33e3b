"""Stored cases that a later run can no longer give. A rename looks like this too."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from quantbench.formats.schemes import is_variant_of
from quantbench.phrases import counted, setting_words
from quantbench.results.gate.baseline import Baseline, Entry
from quantbench.results.record import short_name
from quantbench.results.run import Run
from quantbench.results.scope import Scope, names_opt_in

_OUTSIDE = "outside"  # the back end of a --kernel-file's kernels


@dataclass(frozen=True)
class GoneCase:
    name: str
    what: str  # "kernel", "format" or "shape class"
    is_selected: bool  # the run asked for it


def gone_cases(baseline: Baseline, scope: Scope | None) -> list[GoneCase]:
    """Only of the targets that the run has."""
    if scope is None:
        return []
    newest = (entries[-1] for entries in baseline.entries.values() if entries[-1].record.kernel)
    return [
        GoneCase(entry.record.name, what, _is_selected(entry, scope))
        for entry in newest
        if (what := _what_is_gone(entry, scope))
    ]


def unasked_cases(baseline: Baseline, scope: Scope | None) -> list[str]:
    """Stored cases that a run with no -k leaves out, since their kernels run only if it names them."""
    if scope is None or scope.keyword:
        return []
    return [
        name
        for name, (*_, entry) in baseline.entries.items()
        if (stored := entry.record.kernel) and stored.backend in scope.opt_in_backends
        if stored.target in scope.kernels and not _what_is_gone(entry, scope)
    ]


def accepted_baseline(runs: Iterable[Run]) -> Baseline:
    """A run that asked for a case that was gone, and was accepted, has accepted that removal too."""
    runs = list(runs)
    baseline = Baseline(runs)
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


def matches(expression: str, has: Callable[[str], bool]) -> bool:
    """Of an expression as -k and -m take it."""
    from _pytest.mark.expression import Expression  # pytest's public interface selects only among cases that exist

    return not expression.strip() or Expression.compile(expression).evaluate(lambda word, /, **_: has(word))


def _key(entry: Entry) -> str:
    return "-".join([*setting_words(entry.record.result.params), entry.record.result.kernel])


def _what_is_gone(entry: Entry, scope: Scope) -> str | None:
    stored, conditions = entry.record.result, entry.record.conditions
    if stored.target not in scope.kernels or not entry.record.name.startswith(f"test_{conditions.op}["):
        return None
    if stored.site not in scope.sites.get(f"{conditions.op} {stored.model}", [stored.site]):
        return "shape class"
    if (formats := scope.kernels[stored.target].get(_key(entry))) is None:
        return "kernel"
    return None if any(is_variant_of(f"{stored.variant}:{conditions.scheme}", name) for name in formats) else "format"


def _is_selected(entry: Entry, scope: Scope) -> bool:
    name, stored = entry.record.name, entry.record.result
    parents = "bench", f"test_{entry.record.conditions.op}.py"  # -k matches their names too
    keywords = [keyword.lower() for keyword in (name, stored.target, *parents)]
    return (
        stored.M in scope.batches
        and (not scope.formats or bool({stored.variant, stored.format} & set(scope.formats)))
        and _is_layer_selected(entry, scope)
        and _is_kernel_asked_for(entry, scope)
        and (not scope.node_names or bool({name, name.partition("[")[0]} & set(scope.node_names)))
        and not name.startswith(tuple(scope.deselected))
        and matches(scope.keyword, lambda word: any(word.lower() in keyword for keyword in keywords))
    )


def _is_layer_selected(entry: Entry, scope: Scope) -> bool:
    stored, operation = entry.record.result, entry.record.conditions.op
    if entry.record.name.rpartition(f"-M{stored.M}-{stored.variant}-")[0] in scope.layers:
        return True
    rank = f"[{stored.target}-{stored.model}-tp{stored.tp}-"
    if not any(rank in layer for layer in scope.layers) or (scope.shapes and stored.shape not in scope.shapes):
        return False
    if sites := scope.sites.get(f"{operation} {stored.model}"):
        return stored.site not in sites
    return stored.backend == _OUTSIDE and not scope.operations  # a file's operation went with its last kernel


def _is_kernel_asked_for(entry: Entry, scope: Scope) -> bool:
    stored, then = entry.record.result, entry.run.scope
    if stored.backend in scope.opt_in_backends:
        return names_opt_in(scope.keyword, str(stored.backend), stored.kernel)
    if then and stored.kernel in then.named:
        return stored.kernel.endswith(tuple(re.findall(r"\w+", scope.keyword)))
    if stored.backend != _OUTSIDE:
        return True
    if then is None:
        return bool(scope.files)
    # Its file is given again: under the same name, or with one of the same kernels.
    given = {kernel for kernels in scope.files.values() for kernel in kernels}
    homes = {file: kernels for file, kernels in then.files.items() if stored.kernel in kernels}
    return any(file in scope.files or given.intersection(kernels) for file, kernels in homes.items())
