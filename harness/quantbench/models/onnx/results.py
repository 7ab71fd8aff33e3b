"""What quantizing a file cost, and which of its variants is best."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from quantbench.files.schema import as_plain
from quantbench.results.conditions import Conditions
from quantbench.results.details import ModelResult
from quantbench.results.record import Record


@dataclass
class Variant:
    label: str
    setting: str
    size_bytes: int  # with external data
    path: Path | None  # None for what a search tried and did not keep
    is_float: bool = False
    quantized_nodes: int = 0
    accuracy: dict[str, float] = field(default_factory=dict)  # against the float model; empty after a NaN
    failures: list[str] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)  # seconds
    pareto: bool = False  # in a search: no other is as good in size, latency and error, and better in one

    @property
    def seconds(self) -> float:
        return median(self.samples)


@dataclass
class QuantizationResult:
    """Of one file. The first variant is the float model."""

    model: str
    variants: list[Variant]
    weighted_nodes: int
    cases: int
    inputs: str  # "generated", or the name of the vectors' file
    timed_inputs: dict[str, np.ndarray] = field(repr=False)
    threads: int
    limits: dict[str, float]
    search: str | None = None  # "smallest" or "fastest"
    picked: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.picked is not None if self.search else not any(variant.failures for variant in self.variants)

    @property
    def workload(self) -> str:
        shapes = (f"{name} {'x'.join(map(str, array.shape)) or 'scalar'}" for name, array in self.timed_inputs.items())
        return f"{', '.join(shapes)}; threads {self.threads}"

    def variant(self, label: str) -> Variant:
        return {variant.label: variant for variant in self.variants}[label]

    def record(self, variant: Variant, samples: list[float] | None = None) -> Record:
        own = ("label", "setting", "is_float", "size_bytes", "accuracy", "quantized_nodes", "failures")
        of_variant = {name: getattr(variant, name) for name in own}
        model = ModelResult("onnx", self.model, accuracy_samples=self.cases, inputs=self.inputs, **of_variant)
        conditions = Conditions(threads=self.threads, workload=self.workload)
        return Record.of(f"onnx[{self.model}-{variant.label}]", samples or variant.samples, conditions, model=model)

    def as_json(self) -> dict[str, Any]:
        variants = [as_plain(variant) | {"seconds": variant.seconds} for variant in self.variants]
        own = {name: value for name, value in vars(self).items() if name != "timed_inputs"}
        return own | {"workload": self.workload, "passed": self.passed, "variants": variants}


def mark_pareto_front(variants: list[Variant]) -> None:
    costs = {v.label: (v.size_bytes, v.seconds, v.accuracy["error"]) for v in variants if v.accuracy}
    for variant in variants:
        own = costs.get(variant.label)
        variant.pareto = own is not None and not any(
            other != own and all(theirs <= ours for theirs, ours in zip(other, own, strict=True))
            for other in costs.values()
        )


def best_within_budget(variants: list[Variant], goal: str) -> Variant | None:
    allowed = [variant for variant in variants if not (variant.is_float or variant.failures)]
    return min(allowed, key=lambda v: (v.size_bytes if goal == "smallest" else 0, v.seconds), default=None)
