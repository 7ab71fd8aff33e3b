"""Triton's interpreter, mended where it is silently wrong. TRITON_INTERPRET=1 must be set before this is imported.

tests/simulator/test_interpreter.py has a test for each mend of arithmetic, which fails once Triton no longer needs it.
"""

import ast
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from quantbench.formats.elements import E4M3_MAX, decode_e2m1, decode_e8m0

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


def active_addresses(pointers: TensorHandle, mask: TensorHandle | None) -> np.ndarray:
    return pointers.data[np.broadcast_to(True if mask is None else mask.data, pointers.data.shape).astype(bool)]


def wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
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

    wrap(InterpreterBuilder, "cast_impl", convert)
    wrap(InterpreterBuilder, "create_fp_to_fp", convert)


def mend_bf16_arithmetic() -> None:
    def in_float32(original: Any, builder: Any, *arguments: Any) -> TensorHandle:
        handles = (argument for argument in arguments if isinstance(argument, TensorHandle))
        if not any(_is_bits(handle) and handle.dtype.is_bf16() for handle in handles):
            return original(builder, *arguments)
        result = original(builder, *(_widened(a) if isinstance(a, TensorHandle) else a for a in arguments))
        return result if result.data.dtype == bool else _narrowed(result.data, tl.bfloat16)

    def add_up(original: Any, reduction: Any, values: Any) -> Any:
        if not values.dtype.is_bf16():
            return original(reduction, values)
        total = np.sum(_widened(values.handle).data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(_narrowed(total, tl.bfloat16).data, tl.bfloat16)

    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        wrap(InterpreterBuilder, name, in_float32)
    wrap(interpreter.ReduceOps, "sum", add_up)
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(np.array([value]), tl.bfloat16)


def mend_dot() -> None:
    def dot(original: Any, builder: Any, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        return original(builder, _widened(left), _widened(right), *rest)

    wrap(InterpreterBuilder, "create_dot", dot)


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

    wrap(InterpreterBuilder, "create_dot", dot)


def mend_scalar_arguments() -> None:
    """A device gets a bool as int1 and a float as float32. The interpreter stops at one, and leaves the other bare."""

    def convert(original: Any, value: Any) -> Any:
        if type(value) not in (bool, float):
            return original(value)
        data, dtype = (np.bool_, tl.int1) if isinstance(value, bool) else (np.float32, tl.float32)
        return tl.tensor(TensorHandle(np.array([value], dtype=data), dtype), dtype)

    wrap(interpreter, "_implicit_cvt", convert)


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
        return original(*(tl.constexpr(value) if isinstance(value, str) else value for value in arguments))

    InterpreterBuilder.create_dot_scaled = dot_scaled
    wrap(type(interpreter.interpreter_semantic), "dot_scaled", with_constant_formats)


def mend_bf16_atomics() -> None:
    def update(original: Any, builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if not _is_bits(values):
            return original(builder, operation, pointers, values, mask, *rest)
        addresses = active_addresses(pointers, mask)
        if not str(operation).endswith("FADD") or len(np.unique(addresses)) < len(addresses):
            raise NotImplementedError("this atomic operation on bfloat16")
        before = builder.create_masked_load(pointers, mask, None, None, None, False)
        builder.create_masked_store(pointers, builder.create_fadd(before, values), mask, None, None)
        return before

    wrap(InterpreterBuilder, "create_atomic_rmw", update)


def mend_loop_bounds() -> None:
    """Triton 3.6 takes int() of a one-element array, which numpy refuses from 2.4 on. Triton 3.7 has fixed it."""

    def patch(original: Any, tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    wrap(interpreter, "_patch_lang_tensor", patch)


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
            wrap(module, name, refuse)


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
