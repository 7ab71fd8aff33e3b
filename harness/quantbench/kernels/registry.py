"""The @kernel contract."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantbench.errors import InputError, first_line
from quantbench.formats.activations import quantizer_named
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import FORMATS
from quantbench.targets import TARGETS

Call = Callable[[Tensor], Tensor]  # [M, K] -> [M, N]
Prepare = TypeVar("Prepare", bound=Callable[..., Call])

_BACK_ENDS = ("torch_cpu", "onnx_runtime", "native", "decode_matmul", "triton_kernels", "torch_gpu", "tensorrt")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Callable[..., Call]
    formats: tuple[str, ...]
    targets: tuple[str, ...]
    dtype: torch.dtype | None = None
    activations: str | None = None
    mma: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith(f"{__package__}.")

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_slow(self) -> bool:
        return self.function in _slow

    def takes(self, target: str, format_name: str) -> bool:
        return target in self.targets and format_name in self.formats

    def dtype_on(self, target: str) -> torch.dtype:
        return self.dtype or (torch.float16 if target == "sm70" else torch.bfloat16)

    def prepare(self, layer: Linear, target: str) -> Call:
        # A second parameter with a default is the author's own setting, unless it is called `target`.
        second = list(inspect.signature(self.function).parameters.values())[1:2]
        if second and (second[0].name == "target" or second[0].default is inspect.Parameter.empty):
            return self.function(layer, **{second[0].name: target})
        return self.function(layer)


_registered: list[Kernel] = []
_slow: set[Callable[..., Call]] = set()


def kernel(
    *,
    formats: Iterable[str],
    targets: Iterable[str],
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    mma: str | Mapping[str, str] | None = None,
) -> Callable[[Prepare], Prepare]:
    """Register `function(layer)` or `function(layer, target)`, which prepares a layer and returns the timed call.

    `dtype` is that of x and of the result: bfloat16 by default, float16 on sm70.
    `activations` names how the kernel quantizes x, so that the reference does the same.
    `mma` is a piece of the tensor-core instruction that a Triton kernel must compile to: one, or one by target.
    """
    known_formats, known_targets = _known("format", formats, FORMATS), _known("target", targets, tuple(TARGETS))
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"a kernel's dtype cannot be {dtype!r}: choose from {', '.join(map(str, _DTYPES))}")
    if activations is not None:
        quantizer_named(activations)
    by_target = dict.fromkeys(known_targets, mma) if isinstance(mma, str) else dict(mma or {})
    if not by_target.keys() <= set(known_targets):
        raise InputError(f"mma names the targets {list(by_target)}: keep to the kernel's own, {list(known_targets)}")

    def register(function: Prepare) -> Prepare:
        if not getattr(function, "__name__", "").isidentifier():
            raise InputError("a kernel takes its name from its function: define it with `def`")
        _registered.append(Kernel(function, known_formats, known_targets, dtype, activations, by_target))
        return function

    return register


def slow(function: Prepare) -> Prepare:
    """Leave a built-in kernel out on large layers, unless -k names it."""
    _slow.add(function)
    return function


def load_kernels(files: Sequence[Path] = ()) -> list[Kernel]:
    """The built-in kernels, then those of each file."""
    for back_end in _BACK_ENDS:
        importlib.import_module(f"{__package__}.{back_end}")
    kernels = [entry for entry in _registered if entry.is_built_in]
    for path in files:
        for entry in _run_kernel_file(path):
            if any(other.name == entry.name for other in kernels):
                raise InputError(f"{path}: there is already a kernel called {entry.name}: rename the function")
            kernels.append(entry)
    return kernels


def _known(kind: str, names: Iterable[Any], choices: Sequence[str]) -> tuple[str, ...]:
    listed = tuple(str(name).lower() for name in ([names] if isinstance(names, str) else names))
    if not listed or not set(listed) <= set(choices):
        raise InputError(f"a kernel's {kind}s cannot be {list(listed)}: choose from {', '.join(choices)}")
    return listed


def _run_kernel_file(path: Path) -> list[Kernel]:
    spec = importlib.util.spec_from_file_location(f"quantbench_kernel_file_{len(_registered)}", path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file: check the path given to --kernel-file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules that the author keeps beside it
    before = len(_registered)
    try:
        # Not through the bytecode cache, which misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), str(spec.origin), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f"{path}:{lines[-1]}" if lines else path
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}: fix the file"
        raise InputError(f"{where}: {cause}") from None
    kernels = [entry for entry in _registered[before:] if not entry.is_built_in]
    if not kernels:
        raise InputError(f"{path} defines no kernel: decorate a function with @quantbench.kernel(...)")
    return kernels
