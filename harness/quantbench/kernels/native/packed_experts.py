"""A layer's experts in the core's layout, and the one call that runs them. core/moe.h is the other side."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from quantbench.errors import InputError, Unsupported
from quantbench.formats.rotation import Rotation
from quantbench.kernels.native import library
from quantbench.kernels.native.library import PanelLayout, PartPointers, RotationPointers, pointer
from quantbench.kernels.native.packing import CACHE_LINE, PackedPart, aligned_bytes, pack, pack_rotation
from quantbench.operations.moe.layer import MoeLayer

_GATINGS = ("silu", "gelu_tanh", "gpt_oss")


class _Expert(ctypes.Structure):
    _fields_ = (("layouts", PanelLayout * 2), ("parts", PartPointers * 3))


class _Layer(ctypes.Structure):
    _fields_ = (
        ("experts", POINTER(_Expert)),
        ("biases", c_void_p * 2),
        ("rotations", POINTER(RotationPointers)),
        ("sizes", c_int64 * 4),
        ("gating", c_int32),
    )


class PackedExperts:
    def __init__(self, layer: MoeLayer) -> None:
        if layer.activation not in _GATINGS:
            raise Unsupported(f"has no {layer.activation}")
        self._core = library.default_core()
        self._threads = library.threads_for(self._core)
        self._hidden, self._top_k, self._count = layer.hidden_size, layer.top_k, len(layer.experts)
        self._tensors: list[Tensor] = []  # the core holds only addresses
        self._free = torch.empty(0, dtype=torch.uint8)

        rotations = [self._point_at(rotation) for rotation in _shared_rotations(layer)]
        experts = (_Expert * self._count)()
        for number, expert in enumerate(layer.experts):
            (gate_up_layout, gate_up), (down_layout, down) = pack(expert.gate_up), pack(expert.down)
            self._reserve(sum(_lines(part.panels) for part in (*gate_up, *down)), self._count - number)
            rows = layer.intermediate_size, layer.intermediate_size, layer.hidden_size
            experts[number] = _Expert((gate_up_layout, down_layout), tuple(map(self._place, (*gate_up, *down), rows)))
        self._layer = _Layer(
            experts,
            tuple(map(self._keep, layer.stacked_biases())),
            (RotationPointers * 2)(*rotations) if rotations else None,
            (self._count, self._top_k, self._hidden, layer.intermediate_size),
            _GATINGS.index(layer.activation),
        )
        self._address = ctypes.addressof(self._layer)

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        m = x.shape[0]
        source = pointer(x, torch.float32, (m, self._hidden))
        ids = pointer(expert_ids, torch.int32, (m, self._top_k))
        weights = pointer(expert_weights, torch.float32, (m, self._top_k))
        y = torch.empty_like(x)
        if not self._core.qb_moe(self._address, source, ids, weights, m, y.data_ptr(), self._threads):
            raise InputError(f"an expert's id is out of range: use 0 to {self._count - 1}, or -1 for none")
        return y

    def _reserve(self, size: int, experts: int) -> None:
        """For all that are left, since numpy asks for huge pages only for a large array, and an expert is small."""
        if len(self._free) < size:
            self._free = aligned_bytes(size * experts)

    def _place(self, part: PackedPart, rows: int) -> PartPointers:
        panels = self._free[: part.panels.nbytes].copy_(part.panels.flatten())
        self._free = self._free[_lines(panels) :]
        return PartPointers(
            self._keep(panels), self._keep(part.row_scales), rows, part.scale, self._keep(part.least_exponents)
        )

    def _point_at(self, rotation: Rotation) -> RotationPointers:
        return RotationPointers(*map(self._keep, pack_rotation(rotation)), rotation.rounds)

    def _keep(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._tensors.append(tensor.contiguous())
        return self._tensors[-1].data_ptr()


def _lines(tensor: Tensor) -> int:
    """Its bytes, in whole cache lines."""
    return tensor.nbytes + -tensor.nbytes % CACHE_LINE


def _shared_rotations(layer: MoeLayer) -> list[Rotation]:
    """That of x and that of what down takes, or none."""
    shared = []
    for name in ("gate_up", "down"):
        first, *others = (part.rotation for expert in layer.experts for part in getattr(expert, name).parts)
        if first and not all(map(first.equals, others)):
            raise Unsupported("needs one rotation for gate and up of all experts, and one for down")
        shared += [first] if first else []
    return shared
