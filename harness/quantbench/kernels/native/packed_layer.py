"""A layer in the core's layout, with the steps that the kernels are put together from."""

import torch
from torch import Tensor

from quantbench.errors import InputError
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import blocks_along
from quantbench.kernels.native import library
from quantbench.kernels.native.library import STRETCH, PartPointers, RotationPointers, pointer
from quantbench.kernels.native.packing import pack, pack_rotation
from quantbench.kernels.registry import Call


class PackedLayer:
    def __init__(self, layer: Linear) -> None:
        self._core = core = library.default_core()
        self._threads = library.threads_for(core)
        self._k, self._n = layer.in_features, layer.out_features
        self._layout, self.packed_parts = pack(layer)
        blocks = blocks_along(self._k, self._layout.block)
        self._words_per_token = blocks * core.qb_fields(self._layout)

        self._parts = (PartPointers * len(layer.parts))()
        for index, (part, packed) in enumerate(zip(layer.parts, self.packed_parts, strict=True)):
            n = part.weight.shape[0]
            shape = (blocks_along(n, library.panel_rows()), blocks, core.qb_block_bytes(self._layout))
            scales = least = None
            if packed.row_scales is not None:
                scales = pointer(packed.row_scales, torch.float32, (shape[0] * library.panel_rows(),))
            if packed.least_exponents is not None:
                least = pointer(packed.least_exponents, torch.uint8, shape[:1])
            panels = pointer(packed.panels, torch.uint8, shape)
            self._parts[index] = PartPointers(panels, scales, n, packed.scale, least)

        # The core holds only addresses, so the tensors are kept here.
        self._rotation_tensors = [pack_rotation(part.rotation) for part in layer.parts if part.rotation]
        rotations = [self._point_at(*tensors) for tensors in self._rotation_tensors]
        if 0 < len(rotations) < len(layer.parts):
            raise InputError("only some parts of this layer are rotated: load them one by one")
        self._rotations = (RotationPointers * len(rotations))(*rotations) if rotations else None
        self._inputs = len(rotations) or 1  # without rotations, all parts read the same x

    def rotate(self, x: Tensor) -> Tensor:
        """[M, K] -> [parts, M, K]"""
        if self._rotations is None:
            raise InputError("this layer has no rotation: use a ParoQuant format")
        m = len(x)
        source = pointer(x, torch.float32, (m, self._k))
        rotated = torch.empty(self._inputs, m, self._k, dtype=torch.float32)
        self._core.qb_rotate(self._rotations, self._inputs, source, m, self._k, rotated.data_ptr(), self._threads)
        return rotated

    def encode_rotated(self, rotated: Tensor) -> Tensor:
        """[parts, M, K] -> tiles"""
        m = rotated.shape[1]
        return self._encode(None, pointer(rotated, torch.float32, (self._inputs, m, self._k)), m)

    def encode(self, x: Tensor) -> Tensor:
        """[M, K] -> tiles, rotating on the way"""
        m = len(x)
        return self._encode(self._rotations, pointer(x, torch.float32, (m, self._k)), m)

    def multiply(self, tiles: Tensor) -> Tensor:
        """One product over all parts."""
        return self._gemm(tiles, 0, len(self._parts), self._n)

    def multiply_part_by_part(self, tiles: Tensor) -> Tensor:
        outputs = [self._gemm(tiles, index, 1, part.n) for index, part in enumerate(self._parts)]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def _encode(self, rotations: object, source: int, m: int) -> Tensor:
        tiles = torch.empty(self._inputs, m, self._words_per_token, dtype=torch.int32)
        self._core.qb_encode(self._layout, rotations, self._inputs, source, m, self._k, tiles.data_ptr(), self._threads)
        return tiles

    def _gemm(self, tiles: Tensor, first: int, count: int, n: int) -> Tensor:
        m = tiles.shape[1]
        stride = m * self._words_per_token if self._rotations else 0
        source = pointer(tiles, torch.int32, (self._inputs, m, self._words_per_token)) + 4 * first * stride
        y = torch.empty(m, n, dtype=torch.float32)
        self._core.qb_gemm(
            self._layout, self._parts[first], count, source, stride, m, self._k, y.data_ptr(), self._threads
        )
        return y

    def _point_at(self, channel_scales: Tensor, turns: Tensor, pairs: Tensor) -> RotationPointers:
        stretches, rounds = blocks_along(self._k, STRETCH), pairs.shape[1]
        return RotationPointers(
            pointer(channel_scales, torch.float32, (self._k,)),
            pointer(turns, torch.float32, (stretches, rounds, STRETCH // 2, 2)),
            pointer(pairs, torch.uint8, (stretches, rounds, STRETCH)),
            rounds,
        )


def encode_and_multiply(layer: Linear) -> Call:
    packed = PackedLayer(layer)
    return lambda x: packed.multiply(packed.encode(x))
