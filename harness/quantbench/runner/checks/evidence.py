"""What a failed check leaves behind: its inputs, weights, and expected and actual output, as safetensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantbench.errors import InputError, KernelFault, first_line
from quantbench.files.saving import staging_beside
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Trial

_FORMAT_VERSION = "1"
_MOST_WEIGHT_BYTES = 2**30  # more are left out, since saving them takes twice their size in memory


class WrongResult(KernelFault):
    def __init__(self, message: str, trial: Trial, output: object, operands: Operands, copy: int) -> None:
        super().__init__(message)
        self._trial, self._output, self._operands, self._copy = trial, output, operands, copy
        self.keeps_weights = operands.stored_bytes <= _MOST_WEIGHT_BYTES

    def save(self, path: Path) -> None:
        trial = self._trial
        weights = self._operands.copy(torch.device("cpu"), self._copy) if self.keeps_weights else None
        named = {"inputs": trial.inputs, "weights": weights, "expected": trial.expected, "actual": self._output}
        named["expected_rows"] = trial.expected_rows
        tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, value in named.items()
            for name, tensor in _tensors_in(key, value)
        }
        with staging_beside(path) as staging:
            save_file(tensors, staging / "new", {"quantbench_format": _FORMAT_VERSION, "failure": str(self)})
            (staging / "new").replace(path)


def is_evidence(path: Path) -> bool:
    """--failures may name a folder that also holds a user's own tensors."""
    try:
        with safe_open(path, "numpy") as file:
            return {"quantbench_format", "failure"} <= (file.metadata() or {}).keys()
    except (OSError, SafetensorError):
        return False


@contextmanager
def saving_evidence(path: str | None) -> Iterator[None]:
    try:
        yield
    except WrongResult as fault:
        if path:
            try:
                fault.save(Path(path))
                kept = "inputs, weights," if fault.keeps_weights else "inputs,"
                fault.args = (f"{fault}\n{kept} expected and actual output: {path}",)
            except (InputError, SafetensorError) as error:
                fault.args = (f"{fault}\nits tensors were not saved: {first_line(error)}",)
        raise


def _tensors_in(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Each under the path that a kernel would take to it, such as weights.parts.0.weight.codes."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}.{index}", item)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors_in(f"{name}.{field.name}", getattr(value, field.name))
