"""Stored cases that the same options can no longer give. A rename looks like this."""

from collections import defaultdict
from collections.abc import Sequence

from quantbench.cases.case import Case
from quantbench.cases.matrix import Selection
from quantbench.gate.baseline import Baseline


def vanished_cases(baseline: Baseline, selection: Selection, cases: Sequence[Case]) -> dict[str, list[str]]:
    """What is gone -> their names. Only of the targets, operations and models that this run has."""
    like = {(case.target, case.operation.name, case.problem.model.name): case for case in cases}
    installed = [kernel for kernel in selection.kernels if not kernel.backend.is_absent]
    found = defaultdict(list)
    for name, entries in baseline.entries.items():
        record = entries[-1].record
        stored = record.kernel
        if not stored or not (case := like.get((stored.target, str(record.conditions.op), stored.model))):
            continue
        model, settings = case.problem.model, f"{stored.variant}:{record.conditions.scheme}"
        takers = (kernel for kernel in installed if kernel.takes(stored.target, settings))
        if not model.is_bare and stored.site not in (site.key for site in case.operation.sites(model)):
            found["their shape class"].append(name)
        elif not any(name.endswith(f"-{stored.variant}-{kernel.key}]") for kernel in takers):
            found["their kernel"].append(name)
    return found
