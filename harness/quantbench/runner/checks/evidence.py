"""What a failed check leaves behind, as safetensors: all that the kernel was given, and both outputs."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantbench.errors import InputError, KernelFault, first_line
from quantbench.files.saving import staging_beside
from quantbench.formats.weight import copy_to
from quantbench.operations.probe import Feed, Make
from quantbench.operations.trial import Inputs, Limits, Trial

_FORMAT_VERSION = "2"
MOST_WEIGHT_BYTES = 2**30  # more are left out, since saving them takes twice their size in memory
_HOMES = ("quantbench.formats.", "quantbench.operations.")  # of the only records that a file can name


@dataclass
class Evidence:
    """Of one call."""

    trial: Trial
    make: Make | None  # None: the operands are not to be saved
    earlier: Sequence[Inputs] = ()  # what the same tensors held in the calls before it
    output: object = None


class WrongResult(KernelFault):
    def __init__(self, message: str, evidence: Evidence) -> None:
        super().__init__(message)
        self._evidence = evidence

    def save(self, path: Path) -> bool:
        """Whether the file has the weights."""
        trial, make = self._evidence.trial, self._evidence.make
        weights = make(torch.device("cpu")) if make else None
        if sum(tensor.nbytes for _, tensor in _tensors_in("", weights)) > MOST_WEIGHT_BYTES:
            weights = None
        named = {"inputs": trial.inputs, "earlier": self._evidence.earlier, "weights": weights}
        named |= {name: getattr(trial, name) for name in ("expected", "magnitude", "expected_rows", "limits")}
        tensors = {
            name: copy_to(tensor.detach(), torch.device("cpu"))
            for key, value in (named | {"actual": self._evidence.output}).items()
            for name, tensor in _tensors_in(key, value)
        }
        outline = json.dumps({key: _outline(key, value) for key, value in named.items()}, default=lambda _: None)
        with staging_beside(path) as staging:
            metadata = {"quantbench_format": _FORMAT_VERSION, "failure": str(self), "outline": outline}
            save_file(tensors, staging / "new", metadata)
            (staging / "new").replace(path)
        return weights is not None


def is_evidence(path: Path) -> bool:
    """--failures may name a folder that also holds a user's own tensors."""
    return {"quantbench_format", "failure"} <= _metadata(path).keys()


@contextmanager
def saving_evidence(path: str | None) -> Iterator[None]:
    try:
        yield
    except WrongResult as fault:
        if path:
            try:
                kept = "inputs, weights," if fault.save(Path(path)) else "inputs,"
                fault.args = (f"{fault}\n{kept} expected and actual output: {path}",)
            except (InputError, SafetensorError) as error:
                fault.args = (f"{fault}\nits tensors were not saved: {first_line(error)}",)
        raise


def require_replayable(path: Path) -> None:
    if not is_evidence(path):
        raise InputError(f"{path} is not the file of a failed check: give --replay one from quantbench-failures/")
    if (metadata := _metadata(path))["quantbench_format"] != _FORMAT_VERSION or '"weights": {' not in metadata.get(
        "outline", ""
    ):
        raise InputError(f"{path} lacks the weights or their layout: run the failure's command without --replay")


def feed_from(path: Path, dtype: torch.dtype) -> Feed:
    """The calls of a saved failure. Only the last has its answer."""
    require_replayable(path)
    try:
        tensors, outline = load_file(path), json.loads(_metadata(path)["outline"])

        def saved(key: str, device: torch.device | None = None) -> Any:
            return _rebuilt(outline[key], tensors, device)

        inputs, limits = saved("inputs"), saved("limits")
        assert isinstance(limits, Limits)
        trial = Trial(
            inputs, inputs[0].dtype, saved("expected"), saved("magnitude"), limits, (), saved("expected_rows")
        )
        saved("weights")
        earlier = saved("earlier")
    except (KeyError, ValueError, TypeError, IndexError, AttributeError, AssertionError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}): run its command without --replay") from None
    if trial.dtype != dtype:
        raise InputError(f"{path} holds {trial.dtype}, and the kernel takes {dtype}: select the kernel that failed")
    what = f"the tensors of {path.name}"
    return Feed(what, [trial], lambda device: saved("weights", device), in_place=True, earlier=earlier)


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}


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


def _outline(name: str, value: object) -> object:
    """All of it but its tensors, for JSON."""
    if isinstance(value, Tensor):
        return {"tensor": name}
    if isinstance(value, tuple | list):
        return [_outline(f"{name}.{index}", item) for index, item in enumerate(value)]
    if is_dataclass(value) and type(value).__module__.startswith(_HOMES):
        held = {field.name: _outline(f"{name}.{field.name}", getattr(value, field.name)) for field in fields(value)}
        return {"record": type(value).__name__, "fields": held}
    return value


def _rebuilt(outline: Any, tensors: dict[str, Tensor], device: torch.device | None) -> Any:
    if isinstance(outline, list):
        return tuple(_rebuilt(item, tensors, device) for item in outline)
    if not isinstance(outline, dict):
        return outline
    if "tensor" in outline:
        return copy_to(tensors[outline["tensor"]], device)
    held = {name: _rebuilt(item, tensors, device) for name, item in outline["fields"].items()}
    return _records()[outline["record"]](**held)


def _records() -> dict[str, Any]:
    """By name alone, so that a file still opens when a module moves."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith(_HOMES))
    found = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {kind.__name__: kind for kind in found if is_dataclass(kind) and kind.__module__.startswith(_HOMES)}
