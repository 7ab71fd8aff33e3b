"""What quantizing cost: the outcome of either path, and the records that it is saved as."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch
from torch import nn

from quantbench.models.language.latency import RequestTime, describe_request, time_requests
from quantbench.models.language.layers import shares_by_format
from quantbench.models.language.study import Study
from quantbench.phrases import counted
from quantbench.results.conditions import Conditions
from quantbench.results.details import ModelResult
from quantbench.results.record import Record
from quantbench.runner.devices import cpu_device, gpu_device

FLOAT = "float"
_DTYPE_LABELS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


@dataclass(frozen=True)
class Layer:
    name: str
    format: str  # "int8", "nvfp4", "fp8" or "float"
    weights: int
    damage: float | None  # estimated, if it alone were quantized; None if it was not ranked
    is_head: bool


@dataclass(frozen=True, eq=False)
class TimedModel:
    label: str
    size_bytes: int
    timed: nn.Module
    notes: Mapping[str, Any] = field(default_factory=dict)


class Quantized:
    """A quantized model with its measurements. `records` holds the float model's and then its own."""

    def __init__(
        self,
        study: Study,
        method: str,
        model: nn.Module,
        variant: TimedModel,
        formats: Mapping[str, str],
        damage: Mapping[str, float],
        budget: float,
    ) -> None:
        self.model, self.budget, self._study, self._method = model, budget, study, method
        head, sizes = study.head, study.linear_weights()
        layers = (Layer(n, formats.get(n, FLOAT), size, damage.get(n), n == head) for n, size in sizes.items())
        self.layers = sorted(layers, key=lambda layer: -(layer.damage or 0))
        self._accuracy = study.accuracy(model)
        self._variants = [_float_variant(study), variant]
        self.measured = self._records(self._variants)
        self.records = [record.as_stored() for record in self.measured]

    @property
    def loss(self) -> float:
        """The rise in perplexity, or the relative error of another module's output, on the held-out inputs."""
        return self._accuracy.loss

    @property
    def within_budget(self) -> bool:
        return self.loss <= self.budget

    @property
    def shares(self) -> dict[str, float]:
        """Of the linear weights, without the head's, by format."""
        layers = [layer for layer in self.layers if not layer.is_head] or self.layers
        return shares_by_format((layer.format, layer.weights) for layer in layers)

    def measure_again(self, is_float: bool) -> Record:
        return self._records([self._variants[0 if is_float else 1]])[0]

    def _records(self, variants: Sequence[TimedModel]) -> list[Record]:
        timings = time_requests(self._study, [variant.timed for variant in variants])
        return [self._record(variant, times) for variant, times in zip(variants, timings, strict=True)]

    def _record(self, variant: TimedModel, times: Sequence[RequestTime]) -> Record:
        study, accuracy, is_float = self._study, self._accuracy, variant is self._variants[0]
        gpu = gpu_device() if next(study.model.parameters()).is_cuda else None
        threads = torch.get_num_threads()
        model = ModelResult(
            method=self._method,
            model=study.name,
            label=variant.label,
            is_float=is_float,
            size_bytes=variant.size_bytes,
            accuracy=accuracy.of_float if is_float else accuracy.of_quantized,
            accuracy_samples=accuracy.samples,
            prefill_seconds=median(time.prefill_seconds for time in times) or None,
            step_seconds=median(time.step_seconds for time in times) or None,
            **study.describe_inputs(),
            **variant.notes,
        )
        if not is_float:
            model = replace(model, loss=self.loss, loss_standard_error=accuracy.loss_error, shares=self.shares)
            model = replace(model, budget=self.budget, within_budget=self.within_budget)
        workload = describe_request(study) + ("" if gpu else f", {counted(threads, 'thread')}")
        conditions = Conditions((gpu or cpu_device()).key, workload=workload)
        samples = [time.seconds for time in times]
        return Record.of(f"{self._method}[{study.name}-{variant.label}]", samples, conditions, model=model)


def _float_variant(study: Study) -> TimedModel:
    parameters = dict(study.model.named_parameters())
    dtype = next(p.dtype for p in parameters.values() if p.is_floating_point())
    tensors = {tensor.data_ptr(): tensor for tensor in study.model.state_dict().values() if torch.is_tensor(tensor)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    narrowing = sum(p.nbytes - p.numel() * study.stored_dtypes[name].itemsize for name, p in parameters.items())
    return TimedModel(_DTYPE_LABELS[dtype], size, study.model, {"source_bytes": size - narrowing})
