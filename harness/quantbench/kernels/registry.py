"""The @kernel contract."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantbench.errors import InputError, first_line
from quantbench.files.userfile import MAX_SOURCE_BYTES, read_bytes
from quantbench.formats.activations import quantizer_named
from quantbench.formats.ranges import RANGES
from quantbench.formats.schemes import is_variant_of
from quantbench.kernels.any_rows import taking_any_rows
from quantbench.kernels.backends import BACKENDS, BUILT_IN, OUTSIDE, Backend
from quantbench.kernels.nvrtc.overlap import without_overlap
from quantbench.kernels.sweeps import as_stored, combinations, require_parameters
from quantbench.kernels.targets import CPU, TARGETS
from quantbench.operations import DEFAULT_OPERATION, operation_named
from quantbench.operations.trial import ACCUMULATIONS, ZERO_POINTS, Arithmetic
from quantbench.phrases import allowances, setting_words

Call = Callable[..., Tensor]  # takes the operation's inputs: for linear, [M, K] -> [M, N]
Prepare = TypeVar("Prepare", bound=Callable[..., Call])

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


@dataclass(frozen=True, eq=False)
class Declaration:
    """All that listing cases needs of a kernel. It is plain data, since pytest's process runs no kernel's code."""

    name: str
    formats: tuple[str, ...]
    targets: tuple[str, ...]
    op: str = DEFAULT_OPERATION
    dtype: str | None = None
    activations: str | dict[str, str] | None = None  # one for all targets, or by target
    mma: dict[str, str] = field(default_factory=dict)
    backend_name: str = OUTSIDE.name
    is_slow: bool = False
    paro_role: str | None = None  # its column in the attribution table
    file: str | None = None  # the --kernel-file that registered it
    accumulate: str = ACCUMULATIONS[0]
    zero_points: str = ZERO_POINTS[0]
    params: dict = field(default_factory=dict)  # one combination, as JSON holds it
    overlaps: bool = False
    refuses: tuple[str, ...] = ()  # ranges of formats/ranges.py

    @property
    def key(self) -> str:
        """It ends a case's id."""
        return "-".join([*setting_words(self.params), self.name])

    @property
    def label(self) -> str:
        """For a table."""
        quantizers = dict.fromkeys(filter(None, map(self.activations_on, self.targets)))
        return self.key + allowances(" or ".join(quantizers), self.accumulate, self.zero_points, self.overlaps)

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.backend_name]

    @property
    def is_built_in(self) -> bool:
        return self.backend is not OUTSIDE

    def takes(self, target: str, settings: str) -> bool:
        """`settings` is a format with all of its settings."""
        return target in self.targets and any(is_variant_of(settings, request) for request in self.formats)

    def dtype_name_on(self, target: str) -> str:
        return self.dtype or ("float16" if target == "sm70" else "bfloat16")

    def dtype_on(self, target: str) -> torch.dtype:
        return getattr(torch, self.dtype_name_on(target))

    def activations_on(self, target: str) -> str | None:
        return self.activations.get(target) if isinstance(self.activations, dict) else self.activations

    def arithmetic_on(self, target: str) -> Arithmetic:
        return Arithmetic(self.dtype_on(target), self.activations_on(target), self.accumulate, self.zero_points)

    def arithmetic_names(self, target: str) -> dict[str, Any]:
        """As a record's conditions hold them."""
        return vars(self.arithmetic_on(target)) | {"dtype": self.dtype_name_on(target), "overlaps": self.overlaps}


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Declaration):
    function: Callable[..., Call]
    arguments: Mapping[str, Any] = field(default_factory=dict)  # `params`, as they were given

    def prepare(self, operands: object, target: str) -> Call:
        call = self._call_function(operands, target)
        if callable(call) and self.is_built_in and not self.backend.optional_module and target != CPU:
            return taking_any_rows(call, operands)
        # A CPU's timer would count the wrapper. Tests hold the built-in kernels to what they declare.
        is_watched = callable(call) and not (self.overlaps or self.is_built_in or target == CPU)
        return without_overlap(call) if is_watched else call

    def _call_function(self, operands: object, target: str) -> Call:
        # A second parameter with a default is the author's own setting, unless it is called `target`.
        parameters = inspect.signature(self.function).parameters.values()
        second = [parameter for parameter in parameters if parameter.name not in self.arguments][1:2]
        if self.arguments and second and second[0].kind is inspect.Parameter.VAR_KEYWORD:
            second = []
        if second and (second[0].name == "target" or second[0].default is inspect.Parameter.empty):
            return self.function(operands, **{second[0].name: target}, **self.arguments)
        return self.function(operands, **self.arguments)


_registered: list[Kernel] = []


def kernel(
    *,
    formats: Iterable[str],
    targets: Iterable[str],
    op: str = DEFAULT_OPERATION,
    dtype: torch.dtype | None = None,
    activations: str | Mapping[str, str] | None = None,
    mma: str | Mapping[str, str] | None = None,
    accumulate: str = ACCUMULATIONS[0],
    zero_points: str = ZERO_POINTS[0],
    params: Mapping[str, Iterable[Any]] | None = None,
    overlaps: bool = False,
    refuses: Iterable[str] = (),
    is_slow: bool = False,
    paro_role: str | None = None,
) -> Callable[[Prepare], Prepare]:
    """Register `function(layer)` or `function(layer, target)`, which prepares a layer and returns the timed call.

    `formats` may name variants, such as "fp8:block".
    `op` is the operation that it computes.
    `dtype` is that of x and of the result: bfloat16 by default, float16 on sm70.
    `activations` names how the kernel quantizes x, so that the reference does the same: one way, or one by target.
    `mma` is a piece of the tensor-core instruction that a Triton kernel must compile to: one, or one by target.
    "a|b" takes either.
    `accumulate` is "float32", "split" (pieces in float32, added in x's type), "float16" or "fp8_fast" (FP8 tensor
    cores keep the whole sum). The limits follow from it.
    `zero_points` is "premultiplied" if an int4 kernel keeps zero x scale in x's type.
    `params` gives one case for each combination of its values, which the function gets as keyword arguments.
    `overlaps` says that a call may start before the one ahead of it has ended. Such times are kept apart.
    `refuses` names ranges of weights that it is not meant for, such as "negative_scales". The verdict says so.
    `is_slow` leaves it out on large layers, unless -k names it.
    `paro_role` is its column in the attribution table of ParoQuant's kernels.
    """
    operation, known_formats, known_targets = operation_named(op), _names(formats), _names(targets)
    _require_known("format", [request.partition(":")[0] for request in known_formats], operation.formats)
    for request in known_formats:
        operation.require_request(request)
    _require_known("target", known_targets, tuple(TARGETS))
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"a kernel's dtype cannot be {dtype!r}: choose from {', '.join(map(str, _DTYPES))}")
    if activations is not None:
        for quantizer in _by_target("activations", activations, known_targets).values():
            quantizer_named(quantizer)
    Arithmetic(torch.float32, None, accumulate, zero_points)  # which checks them
    if not isinstance(overlaps, bool):
        raise InputError(f"a kernel's overlaps cannot be {overlaps!r}: give True or False")
    if refused := _names(refuses):
        _require_known("refused range", refused, tuple(RANGES))
    sweep = combinations(params or {})
    instructions = _by_target("mma", mma or {}, known_targets)

    def register(function: Prepare) -> Prepare:
        if not getattr(function, "__name__", "").isidentifier():
            raise InputError("a kernel takes its name from its function: define it with `def`")
        home = function.__module__.removeprefix(f"{__package__}.")
        backend = BUILT_IN[home] if function.__module__.startswith(f"{__package__}.") else OUTSIDE
        entry = Kernel(
            function.__name__,
            known_formats,
            known_targets,
            op=op,
            dtype=_DTYPES[dtype] if dtype else None,
            activations=dict(activations) if isinstance(activations, Mapping) else activations,
            mma=instructions,
            backend_name=backend.name,
            is_slow=is_slow,
            paro_role=paro_role,
            accumulate=accumulate,
            zero_points=zero_points,
            overlaps=overlaps,
            refuses=refused,
            function=function,
        )
        require_parameters(function, params or {})
        _registered.extend(replace(entry, params=as_stored(arguments), arguments=arguments) for arguments in sweep)
        return function

    return register


def load_kernels(files: Sequence[Path] = ()) -> list[Kernel]:
    """The built-in kernels, then those of each file."""
    homes = [importlib.import_module(f"{__package__}.{module}").__name__ for module in BUILT_IN]
    kernels = [entry for home in homes for entry in _registered if entry.function.__module__ == home]
    for path in files:
        kernels = with_file(kernels, path)
    return kernels


def with_file(known: Sequence[Kernel], path: Path) -> list[Kernel]:
    """A file's kernel takes the place of a built-in one of its name, so that no new release can break the file."""
    kernels = list(known)
    for entry in _run_kernel_file(path):
        kernels = [other for other in kernels if not (other.name == entry.name and other.is_built_in)]
        if any(
            other.name == entry.name and (other.function is not entry.function or other.key == entry.key)
            for other in kernels
        ):
            raise InputError(f"{path}: there is already a kernel called {entry.name}: rename the function")
        kernels.append(entry)
    return kernels


def _names(given: Iterable[Any]) -> tuple[str, ...]:
    return tuple(str(name).lower() for name in ([given] if isinstance(given, str) else given))


def _by_target(argument: str, given: str | Mapping[str, str], targets: Sequence[str]) -> dict[str, str]:
    by_target = dict(given) if isinstance(given, Mapping) else dict.fromkeys(targets, given)
    if not by_target.keys() <= set(targets):
        raise InputError(f"{argument} names the targets {list(by_target)}: keep to the kernel's own, {list(targets)}")
    return by_target


def _require_known(kind: str, names: Sequence[str], choices: Sequence[str]) -> None:
    if not names or not set(names) <= set(choices):
        raise InputError(f"a kernel's {kind}s cannot be {list(names)}: choose from {', '.join(choices)}")


def _run_kernel_file(path: Path) -> list[Kernel]:
    spec = importlib.util.spec_from_file_location(f"quantbench_kernel_file_{len(_registered)}", path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file: check the path given to --kernel-file")
    source = read_bytes(path, MAX_SOURCE_BYTES, "a kernel file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules that the author keeps beside it
    before = len(_registered)
    try:
        # Not through the bytecode cache, which misses an edit of the same length within the same second.
        exec(compile(source, str(spec.origin), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f"{path}:{lines[-1]}" if lines else path
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}: fix the file"
        raise InputError(f"{where}: {cause}") from None
    kernels = [replace(entry, file=spec.origin) for entry in _registered[before:] if not entry.is_built_in]
    if not kernels:
        raise InputError(f"{path} defines no kernel: decorate a function with @quantbench.kernel(...)")
    return kernels
