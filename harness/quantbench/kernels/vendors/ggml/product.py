"""One matrix product as a ggml graph, with its weight placed as llama.cpp places it."""

import ctypes
import weakref

import torch
from torch import Tensor

from quantbench.errors import InputError, KernelFault
from quantbench.kernels.vendors.ggml.library import ContextSettings, TensorType, cpu_device, ggml, weight_buffer_types

_CONTEXT_BYTES = 2**14  # the descriptions of a few tensors, and their graph
_GRAPH_NODES = 8
_PROBE_ROWS = 512  # llama.cpp asks with so many whether a buffer type serves a weight


class _Context:
    """Some tensors in one buffer, which are freed with it."""

    def __init__(self) -> None:
        self.address = ggml().ggml_init(ContextSettings(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, ggml().ggml_free, self.address)

    def matrix(self, kind: TensorType, rows: int, columns: int) -> int:
        return ggml().ggml_new_tensor_2d(self.address, kind, columns, rows)

    def allocate(self, buffer_type: int | None = None) -> None:
        buffer = ggml().ggml_backend_alloc_ctx_tensors_from_buft(
            self.address, buffer_type or ggml().ggml_backend_cpu_buffer_type()
        )
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        weakref.finalize(self, ggml().ggml_backend_buffer_free, buffer)


class _Graph:
    """For one M. It has its own x and y."""

    def __init__(self, weight: int, row_scales: Tensor | None, m: int, k: int, n: int) -> None:
        self._context = context = _Context()
        x = context.matrix(TensorType.F32, m, k)
        y = result = ggml().ggml_mul_mat(context.address, weight, x)
        if row_scales is not None:
            scales = context.matrix(TensorType.F32, 1, n)
            result = ggml().ggml_mul_inplace(context.address, y, scales)
        self.address = ggml().ggml_new_graph_custom(context.address, _GRAPH_NODES, False)
        ggml().ggml_build_forward_expand(self.address, result)
        context.allocate()
        self.x, self.y = _floats(x).view(m, k), _floats(y).view(m, n)
        if row_scales is not None:
            _floats(scales).copy_(row_scales)


class GgmlProduct:
    def __init__(self, kind: TensorType, k: int, rows: Tensor, row_scales: Tensor | None = None) -> None:
        """`rows` is [N, ...], in ggml's blocks. `row_scales` [N] multiplies y, as a GGUF's `.scale` tensor does."""
        self._k, self._n, self._row_scales = k, len(rows), row_scales
        for buffer_type in weight_buffer_types():
            self._context, probe = _Context(), _Context()
            self._weight = self._context.matrix(kind, self._n, k)
            self._context.allocate(buffer_type)
            product = ggml().ggml_mul_mat(probe.address, self._weight, probe.matrix(TensorType.F32, _PROBE_ROWS, k))
            if ggml().ggml_backend_dev_supports_op(cpu_device(), product):
                break
        self.buffer_name = ggml().ggml_backend_buft_name(buffer_type).decode()
        rows = rows.contiguous()
        if rows.nbytes != ggml().ggml_nbytes(self._weight):
            raise InputError("a weight's scales do not match its codes: load it through open_checkpoint")
        ggml().ggml_backend_tensor_set(self._weight, rows.data_ptr(), 0, rows.nbytes)

        self._backend = ggml().ggml_backend_cpu_init()
        weakref.finalize(self, ggml().ggml_backend_free, self._backend)
        ggml().ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self._graph: _Graph | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self._k,):
            raise InputError(f"x has shape {list(x.shape)}: this layer takes [M, {self._k}]")
        if not len(x):
            return x.new_empty(0, self._n)
        if self._graph is None or self._graph.x.shape != x.shape:
            self._graph = _Graph(self._weight, self._row_scales, len(x), self._k, self._n)
        self._graph.x.copy_(x)
        if status := ggml().ggml_backend_graph_compute(self._backend, self._graph.address):
            raise KernelFault(f"ggml's product failed with status {status}")
        return self._graph.y.to(x.dtype, copy=True)


def _floats(tensor: int) -> Tensor:
    memory = (ctypes.c_char * ggml().ggml_nbytes(tensor)).from_address(ggml().ggml_get_data(tensor))
    return torch.frombuffer(memory, dtype=torch.float32)
