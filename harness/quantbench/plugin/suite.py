"""What one pytest session works on: its models, kernels, devices and cases, each found when first needed."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest

from quantbench.checkpoints.architectures.decoder import DEFAULT_MODEL
from quantbench.checkpoints.model import Model, bare_source, open_model
from quantbench.errors import InputError
from quantbench.files.resources import BENCH
from quantbench.formats.splits import MAX_WORLD
from quantbench.kernels.registry import Declaration, load_kernels
from quantbench.kernels.targets import CPU, SIMULATED_TARGETS, TARGETS
from quantbench.operations import DEFAULT_OPERATION, OPERATIONS, operation_named
from quantbench.plugin import options
from quantbench.plugin.findings import Findings
from quantbench.runner.cases.case import Case
from quantbench.runner.cases.matrix import DEFAULT_BATCHES, Selection, is_named, list_cases
from quantbench.runner.devices import Machine, cpu_device, gpu_device
from quantbench.runner.probing import Probing
from quantbench.runner.simulated.client import Simulator
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.worker.library import KernelFiles

_SUITE = pytest.StashKey["Suite"]()


def suite_of(config: pytest.Config) -> "Suite":
    if _SUITE not in config.stash:
        config.stash[_SUITE] = Suite(config)
    return config.stash[_SUITE]


def parameters_of(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def case_of(item: pytest.Item) -> Case | None:
    found = parameters_of(item).get("case")
    return found if isinstance(found, Case) else None


def target_of(item: pytest.Item) -> str:
    """Its marker's. A user's callable without one runs on the device at hand."""
    unmarked = suite_of(item.config).machine.own_target if uses(item, "checked_benchmark") else CPU
    return next((mark.name for mark in item.iter_markers() if mark.name in TARGETS), unmarked)


def targets_named(markexpr: str, keyword: str) -> list[str]:
    """In -m or -k."""
    marked, named = (re.findall(r"\w+", expression) for expression in (markexpr, keyword))
    if unknown := [word for word in marked if re.fullmatch(r"(?i)(sm|gfx)_?\d+", word) and word not in TARGETS]:
        raise InputError(f"there is no target {unknown[0]!r}: choose from {', '.join(TARGETS)}")
    return [target for target in TARGETS if target in marked + named]


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.timing = options.timing(config)
        self.findings = Findings()
        self.probing = Probing()
        self.faults = self.findings.faults
        self._processes = ExitStack()
        config.add_cleanup(self.close)

    @property
    def has_simulated(self) -> bool:
        """Or compiled, either of which leaves something to save."""
        return bool(self.findings.simulated or self.findings.compiled)

    def close(self) -> None:
        """End the processes that kernels run in."""
        self._processes.close()

    @cached_property
    def machine(self) -> Machine:
        return Machine(cpu_device(self.timing.threads), gpu_device())

    @cached_property
    def kernel_files(self) -> list[Path]:
        return [Path(path).expanduser().absolute() for path in dict.fromkeys(self._config.getoption("--kernel-file"))]

    @cached_property
    def worker(self) -> SuiteClient:
        config = self._config
        worker = SuiteClient(self.kernel_files, self.timing, config.option.case_timeout, options.is_in_process(config))
        worker.complaints = self.faults
        return self._processes.enter_context(closing(worker))

    @cached_property
    def kernels(self) -> Sequence[Declaration]:
        if not self.kernel_files:
            return load_kernels()
        absent = [target for target in self.named_targets if not self.machine.device_for(target)]
        return (self.simulator.client(absent[0]) if absent else self.worker).declarations()

    @cached_property
    def simulator(self) -> Simulator:
        simulator = Simulator(KernelFiles.of(self.kernel_files), self._config.option.case_timeout, self.timing.eager)
        simulator.complaints = self.faults
        return self._processes.enter_context(closing(simulator))

    def simulates(self, case: Case) -> bool:
        """Whether it runs on the simulated GPU. Kernels of closed libraries, such as cuBLAS, have no PTX to run."""
        return self.simulates_target(case.target) and bool(case.kernel.backend.compiler)

    def simulates_target(self, target: str) -> bool:
        return target in SIMULATED_TARGETS and not self.machine.device_for(target)

    @cached_property
    def operations(self) -> list[str]:
        of_files = [kernel.op for kernel in self.kernels if not kernel.is_built_in]  # a file may also define one
        paths = options.collected_paths(self._config)
        of_tests = [name for name in OPERATIONS if BENCH / f"test_{name}.py" in paths]
        names = options.words(self._config, "--op") or dict.fromkeys([*(of_tests or [DEFAULT_OPERATION]), *of_files])
        for operation in map(operation_named, names):
            if operation.name not in (*of_files, *(kernel.op for kernel in load_kernels())):
                raise InputError(f"no kernel has op={operation.name!r}: give one with --kernel-file")
        return list(names)

    @cached_property
    def named_targets(self) -> list[str]:
        return targets_named(self._config.option.markexpr, self._config.option.keyword)

    @cached_property
    def models(self) -> list[Model]:
        given = self._config.getoption("--model") or [DEFAULT_MODEL]
        if not all(given):
            raise InputError("--model is empty: give it a value, or leave it out")
        classes, sizes = options.shapes(self._config)
        if sizes:
            given = [*(given if classes else []), bare_source(*sizes)]
        seen: Counter[str] = Counter()
        models = []
        for model in map(open_model, dict.fromkeys(given)):
            seen[model.name] += 1
            models.append(model if seen[model.name] == 1 else replace(model, name=f"{model.name}.{seen[model.name]}"))
        return models

    @cached_property
    def selection(self) -> Selection:
        config = self._config
        return Selection(
            batches=options.numbers(config, "--batch", options.MAX_BATCH) or DEFAULT_BATCHES,
            worlds=options.numbers(config, "--tp", MAX_WORLD),
            formats=options.formats(config),
            shapes=[shape for group in options.shapes(config) for shape in group],
            # Another target's cases exist only when it is named, so they never fill a default run with skips.
            targets=[target for target in TARGETS if target in (self.machine.own_target, *self.named_targets)],
            kernels=self.kernels,
            named_kernels=frozenset(kernel.name for kernel in self.kernels if is_named(kernel, config.option.keyword)),
            models=self.models,
            operations=self.operations,
            options=options.of_operations(config, self.operations),
        )

    @cached_property
    def cases(self) -> list[Case]:
        return list_cases(self.selection)
