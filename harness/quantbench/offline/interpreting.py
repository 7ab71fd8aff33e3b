"""Triton's interpreter, mended where it is silently wrong. TRITON_INTERPRET=1 must be set before this is imported.

tests/test_interpreter.py has a test for each mend of arithmetic, which fails once Triton no longer needs it.
"""

import ast
import inspect
import math
import random
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from quantbench.formats.elements import E4M3_MAX, decode_e2m1, decode_e8m0
from quantbench.offline.bounds import ORIGIN, Bounds
from quantbench.offline.compiling import settings_of

# The interpreter keeps these as their bits, in unsigned integers.
_AS_BITS = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_FP8_LARGEST = {tl.float8e4nv: E4M3_MAX, tl.float8e5: 57344.0}


def _is_bits(handle: TensorHandle) -> bool:
    # A comparison's result keeps the dtype of its operands, though its data are booleans.
    return handle.dtype.scalar in _AS_BITS and handle.data.dtype != bool


def _widened(handle: TensorHandle) -> TensorHandle:
    if not _is_bits(handle):
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(_AS_BITS[handle.dtype.scalar])
    return TensorHandle(values.float().numpy(), tl.float32)


def _narrowed(data: np.ndarray, dtype: Any) -> TensorHandle:
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if largest := _FP8_LARGEST.get(dtype):
        values = values.clamp(-largest, largest)  # devices saturate
    bits = values.to(_AS_BITS[dtype]).view(torch.uint16 if dtype == tl.bfloat16 else torch.uint8)
    return TensorHandle(bits.numpy(), dtype)


def _active(pointers: TensorHandle, mask: TensorHandle | None) -> np.ndarray:
    return pointers.data[np.broadcast_to(True if mask is None else mask.data, pointers.data.shape).astype(bool)]


def _wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` takes the original method first."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: replacement(original, *arguments, **options))


def mend_conversions() -> None:
    def convert(original: Any, builder: Any, source: TensorHandle, dtype: Any, *rounding: Any) -> TensorHandle:
        truncates = any(str(mode).endswith("RTZ") for mode in rounding)
        if truncates or not (_is_bits(source) or dtype.scalar in _AS_BITS):
            return original(builder, source, dtype, *rounding)
        values = _widened(source).data
        if dtype.scalar in _AS_BITS:
            return _narrowed(values, dtype.scalar)
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    _wrap(InterpreterBuilder, "cast_impl", convert)
    _wrap(InterpreterBuilder, "create_fp_to_fp", convert)


def mend_bf16_arithmetic() -> None:
    def in_float32(original: Any, builder: Any, *arguments: Any) -> TensorHandle:
        if not any(isinstance(each, TensorHandle) and _is_bits(each) and each.dtype.is_bf16() for each in arguments):
            return original(builder, *arguments)
        result = original(builder, *(_widened(a) if isinstance(a, TensorHandle) else a for a in arguments))
        return result if result.data.dtype == bool else _narrowed(result.data, tl.bfloat16)

    def add_up(original: Any, reduction: Any, values: Any) -> Any:
        if not values.dtype.is_bf16():
            return original(reduction, values)
        total = np.sum(_widened(values.handle).data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(_narrowed(total, tl.bfloat16).data, tl.bfloat16)

    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        _wrap(InterpreterBuilder, name, in_float32)
    _wrap(interpreter.ReduceOps, "sum", add_up)
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(np.array([value]), tl.bfloat16)


def mend_dot() -> None:
    def dot(original: Any, builder: Any, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        return original(builder, _widened(left), _widened(right), *rest)

    _wrap(InterpreterBuilder, "create_dot", dot)


def mend_fp16_accumulator() -> None:
    """A tensor core rounds its float16 sum after every 16 terms. Left alone, the interpreter rounds once a tile."""

    def dot(
        original: Any, builder: Any, left: TensorHandle, right: TensorHandle, total: TensorHandle, *rest: Any
    ) -> Any:
        if total.data.dtype != np.float16:
            return original(builder, left, right, total, *rest)
        a, b, summed = _widened(left).data.astype(np.float32), _widened(right).data.astype(np.float32), total.data
        for start in range(0, a.shape[-1], 16):
            summed = (summed + a[..., start : start + 16] @ b[..., start : start + 16, :]).astype(np.float16)
        return TensorHandle(summed, tl.float16)

    _wrap(InterpreterBuilder, "create_dot", dot)


def mend_scalar_arguments() -> None:
    """A device gets a bool as int1 and a float as float32. The interpreter stops at one, and leaves the other bare."""

    def convert(original: Any, value: Any) -> Any:
        if type(value) not in (bool, float):
            return original(value)
        data, dtype = (np.bool_, tl.int1) if isinstance(value, bool) else (np.float32, tl.float32)
        return tl.tensor(TensorHandle(np.array([value], dtype=data), dtype), dtype)

    _wrap(interpreter, "_implicit_cvt", convert)


def mend_dot_scaled() -> None:
    def operand(k_axis: int, codes: TensorHandle, scales: TensorHandle | None, kind: Any) -> np.ndarray:
        """float32 [..., rows, K]"""
        values = torch.from_numpy(np.array(_widened(codes).data)).transpose(k_axis, -1)
        values = decode_e2m1(values.view(torch.uint8)) if str(kind).endswith("E2M1") else values.float()
        if scales is not None:
            factors = torch.from_numpy(np.array(_widened(scales).data))
            factors = factors if factors.is_floating_point() else decode_e8m0(factors.view(torch.uint8))
            values = values * factors.repeat_interleave(values.shape[-1] // factors.shape[-1], dim=-1)
        return values.numpy()

    def dot_scaled(builder: Any, *arguments: Any) -> TensorHandle:
        left, right, (_, *packed_along_k, total) = arguments[:3], arguments[3:6], arguments[6:]
        if not all(packed_along_k):
            raise NotImplementedError("tl.dot_scaled on operands that are not packed along K")
        product = operand(-1, *left) @ operand(-2, *right).swapaxes(-1, -2)
        return TensorHandle(total.data + product, tl.float32)

    def with_constant_formats(original: Any, *arguments: Any) -> Any:
        # Compiled code wraps every literal; the interpreter passes the bare strings, which Triton then trips over.
        return original(*(tl.constexpr(each) if isinstance(each, str) else each for each in arguments))

    InterpreterBuilder.create_dot_scaled = dot_scaled
    _wrap(type(interpreter.interpreter_semantic), "dot_scaled", with_constant_formats)


def mend_bf16_atomics() -> None:
    def update(original: Any, builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if not _is_bits(values):
            return original(builder, operation, pointers, values, mask, *rest)
        addresses = _active(pointers, mask)
        if not str(operation).endswith("FADD") or len(np.unique(addresses)) < len(addresses):
            raise NotImplementedError("this atomic operation on bfloat16")
        before = builder.create_masked_load(pointers, mask, None, None, None, False)
        builder.create_masked_store(pointers, builder.create_fadd(before, values), mask, None, None)
        return before

    _wrap(InterpreterBuilder, "create_atomic_rmw", update)


def mend_loop_bounds() -> None:
    """Triton 3.6 takes int() of a one-element array, which numpy refuses from 2.4 on. Triton 3.7 has fixed it."""

    def patch(original: Any, tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    _wrap(interpreter, "_patch_lang_tensor", patch)


def mend_loop_indices() -> None:
    """On a device the index of a range is a tensor, with methods such as `to`. The interpreter leaves it an int."""

    def visit_for(transformer: Any, loop: ast.For) -> ast.AST:
        is_range = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] == "range"
        if is_range and isinstance(loop.target, ast.Name):
            # Triton makes a tensor of whatever is assigned.
            again = ast.Assign([ast.Name(loop.target.id, ast.Store())], ast.Name(loop.target.id, ast.Load()))
            loop.body.insert(0, ast.copy_location(again, loop))
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_for


def refuse_libdevice() -> None:
    """Its functions exist only on a device. Left alone, they return None here."""

    def refuse(original: Any, *_: Any, **__: Any) -> None:
        raise NotImplementedError(f"libdevice.{original.__name__}")

    for home in ("", ".cuda", ".hip"):
        module = import_module(f"triton.language.extra{home}.libdevice")
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            _wrap(module, name, refuse)


MENDS = (
    mend_conversions,
    mend_bf16_arithmetic,
    mend_dot,
    mend_fp16_accumulator,
    mend_scalar_arguments,
    mend_dot_scaled,
    mend_bf16_atomics,
    mend_loop_bounds,
    mend_loop_indices,
    refuse_libdevice,
)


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

    def __init__(self) -> None:
        self.launches = 0
        self._seed = 0
        self._ruled_out: list[Mapping[str, str]] = []
        self._preferred: Mapping[str, str] = {}
        self._bounds = Bounds({})
        self._patched: set[str] = set()
        for mend in MENDS:
            mend()
        _wrap(interpreter.GridExecutor, "__call__", self._launch)
        # These checks report nothing outside debug mode, and triple the cost of integer arithmetic.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)
        _wrap(interpreter, "_patch_lang", self._patch_once)
        _wrap(interpreter, "_implicit_cvt", _noting_the_origin)
        for name in _POINTER_STEPS:
            _wrap(InterpreterBuilder, f"create_{name}", _keeping_the_origin)
        for name, verb, pointers_at, mask_at in _ACCESSES:
            _wrap(InterpreterBuilder, name, self._guard(verb, pointers_at, mask_at))
        Autotuner._bench = lambda *_, config, **__: [self._rank(settings_of(config))] * 3
        _wrap(Autotuner, "run", self._tune_anew)

    def begin(self, seed: int, preferred: Mapping[str, str]) -> None:
        """There is nothing to time, so an autotuned kernel gets the config nearest to `preferred`, or a random one."""
        self.launches, self._seed, self._preferred = 0, seed, preferred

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
        if settings in self._ruled_out:
            return math.inf
        unlike = sum(settings.get(name) != value for name, value in self._preferred.items())
        return unlike + random.Random(f"{self._seed} {settings}").random()

    def _launch(self, original: Any, executor: Any, *arguments: Any, **options: Any) -> None:
        self.launches += 1
        self._patched.clear()
        with torch._C.DisableTorchFunction():  # our own tensors need not pass for a GPU's
            self._bounds = Bounds(dict(zip(executor.arg_names, arguments, strict=False)) | options)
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
            self._bounds.check(verb, _active(pointers, mask), pointers.attr.get(ORIGIN))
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
    source = next(each for each in arguments if isinstance(each, TensorHandle))
    if ORIGIN in source.attr:
        result.attr[ORIGIN] = source.attr[ORIGIN]
    return result
