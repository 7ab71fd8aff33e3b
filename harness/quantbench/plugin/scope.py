"""A session's scope, which is saved with its run."""

from pathlib import Path

import pytest

from quantbench.kernels.backends import BACKENDS
from quantbench.operations import operation_named
from quantbench.plugin import options
from quantbench.plugin.suite import case_of, suite_of
from quantbench.results.scope import RunScope, matches_expression


def scope_of(session: pytest.Session) -> RunScope | None:
    """None if it has no kernel case, or only those that an earlier run left over."""
    config, suite = session.config, suite_of(session.config)
    if not any(map(case_of, session.items)) or config.getoption("lf", False) or config.getoption("stepwise", False):
        return None
    selection = suite.selection
    installed = [kernel for kernel in selection.kernels if not kernel.backend.is_absent]
    targets = [target for target in selection.targets if matches_expression(config.option.markexpr, target.__eq__)]
    files: dict[str, list[str]] = {}
    for file, name in dict.fromkeys((kernel.file, kernel.name) for kernel in installed):
        if file:
            files.setdefault(Path(file).name, []).append(name)
    left_out = {kernel.name for kernel in installed if kernel.is_slow or kernel.backend.is_opt_in}
    return RunScope(
        kernels={target: {k.key: list(k.formats) for k in installed if target in k.targets} for target in targets},
        sites={
            f"{operation} {model.name}": [site.key for site in operation_named(operation).sites(model)]
            for operation in selection.operations
            for model in selection.models
            if not model.is_bare
        },
        layers=sorted({case.name.rpartition(f"-M{case.batch}-{case.problem.request}-")[0] for case in suite.cases}),
        batches=list(selection.batches),
        files=files,
        opt_in_backends=[name for name, backend in BACKENDS.items() if backend.is_opt_in],
        named=sorted(left_out & selection.named_kernels),
        operations=options.words(config, "--op"),
        shapes=list(selection.shapes),
        formats=list(selection.formats),
        keyword=config.option.keyword,
        node_names=_node_names(config.args),
        deselected=_node_names(config.option.deselect or []),
    )


def _node_names(node_ids: list[str]) -> list[str]:
    parts = (node_id.partition("::") for node_id in node_ids)
    return [name for file, _, name in parts if name and Path(file).stem in ("test_kernels", name.partition("[")[0])]
