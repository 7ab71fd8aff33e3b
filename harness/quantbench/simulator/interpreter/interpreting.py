"""Running launches in the mended interpreter. TRITON_INTERPRET=1 must be set before this is imported."""

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.interpreter.bounds import ORIGIN, TensorBounds
from quantbench.simulator.interpreter.mends import MENDS, active_addresses, wrap
from quantbench.simulator.triton_launches import Preference, settings_of

# The builder's method, what it does, and where its pointers and its mask are among its arguments.
_ACCESSES = (
    ("create_masked_load", "reads", 0, 1),
    ("create_masked_store", "writes", 0, 2),
    ("create_atomic_rmw", "updates", 1, 3),
    ("create_atomic_cas", "updates", 0, None),
)


# Those that make a pointer from another.
_POINTER_STEPS = ("addptr", "splat", "broadcast", "expand_dims", "reshape", "trans", "bitcast")


class Interpreter:
    """Mends this process's interpreter, counts its launches, and stops a kernel that leaves its tensors."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu
        self.preference = Preference()
        self._ruled_out: list[Mapping[str, str]] = []
        self._bounds = TensorBounds({})
        self._patched: set[str] = set()
        for mend in MENDS:
            mend()
        wrap(interpreter.GridExecutor, "__call__", self._launch)
        # These checks report nothing outside debug mode, and triple the cost of integer arithmetic.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)
        wrap(interpreter, "_patch_lang", self._patch_once)
        wrap(interpreter, "_implicit_cvt", _noting_the_origin)
        for name in _POINTER_STEPS:
            wrap(InterpreterBuilder, f"create_{name}", _keeping_the_origin)
        for name, verb, pointers_at, mask_at in _ACCESSES:
            wrap(InterpreterBuilder, name, self._guard(verb, pointers_at, mask_at))
        Autotuner._bench = lambda *_, config, **__: [self._rank(settings_of(config))] * 3
        wrap(Autotuner, "run", self._tune_anew)

    def _tune_anew(self, original: Any, tuner: Any, *arguments: Any, **options: Any) -> Any:
        self._ruled_out = []
        while True:
            tuner.cache = {}
            try:
                return original(tuner, *arguments, **options)
            except InterpreterError as error:
                # A device passes over a config that fails a static assertion.
                if not _is_static_assertion(error) or settings_of(tuner.best_config) in self._ruled_out:
                    raise
                self._ruled_out.append(settings_of(tuner.best_config))

    def _rank(self, settings: Mapping[str, str]) -> float:
        return math.inf if settings in self._ruled_out else self.preference.rank(settings)

    def _launch(self, original: Any, executor: Any, *arguments: Any, **options: Any) -> None:
        self._gpu.launch_count += 1
        self._patched.clear()
        with torch._C.DisableTorchFunction():  # our own tensors need not pass for a GPU's
            self._bounds = TensorBounds(dict(zip(executor.arg_names, arguments, strict=False)) | options)
            original(executor, *arguments, **options)

    def _patch_once(self, original: Any, function: Any) -> Any:
        """Triton patches its whole language anew for each call of a helper, which is most of an interpreted run."""
        if function.__module__ in self._patched:
            return None
        self._patched.add(function.__module__)
        return original(function)

    def _guard(self, verb: str, pointers_at: int, mask_at: int | None) -> Callable[..., Any]:
        def access(original: Any, builder: Any, *arguments: Any) -> Any:
            pointers, mask = arguments[pointers_at], None if mask_at is None else arguments[mask_at]
            self._bounds.check(verb, active_addresses(pointers, mask), pointers.attr.get(ORIGIN))
            return original(builder, *arguments)

        return access


def _is_static_assertion(error: BaseException) -> bool:
    while error.__cause__:
        error = error.__cause__
    return "static_assert" in traceback.extract_tb(error.__traceback__)[-1].name


def _noting_the_origin(original: Any, value: Any) -> Any:
    converted = original(value)
    if hasattr(value, "data_ptr"):
        converted.handle.attr[ORIGIN] = value.data_ptr()
    return converted


def _keeping_the_origin(original: Any, builder: Any, *arguments: Any) -> Any:
    result = original(builder, *arguments)
    source = next(argument for argument in arguments if isinstance(argument, TensorHandle))
    if ORIGIN in source.attr:
        result.attr[ORIGIN] = source.attr[ORIGIN]
    return result
