"""A layer laid out for `product`, and the launch that multiplies it.

Each part is padded to whole tiles, and a tile's bytes lie together, so weights load in full 16-byte vectors with no
mask. On the "decoded" path a byte holds two k that are half a tile apart, so each half meets a contiguous piece of x:

    byte j of a row's tile:  | k = j + row_bytes | k = j |

On the "centred" path, 16 bits hold four k that are a quarter of a tile apart. A scale is a float32 whose last four
bits have given way to the zero point.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from quantbench.errors import Unsupported
from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import WHOLE, blocks_along
from quantbench.kernels.merging import narrowest_scale_dtype, refuse_act_order, require_like_parts
from quantbench.kernels.triton.product import add_splits, product
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.kernels.triton.tokens import Tokens

_NATIVE_ROW_BYTES = 128  # also the block of FP8's scales, on both sides
_LONGEST_INT32_SUM = 2**31 // (128 * 127)
_ADDED_PER_PROGRAM = 1024


class TiledLayer:
    def __init__(self, layer: Linear, target: str, path: str = "decoded") -> None:
        refuse_act_order(layer)
        require_like_parts(layer)
        self._settings, self._path, self._k = SETTINGS[target], path, layer.in_features
        self._dtype = torch.bfloat16 if self._settings.has_tensor_cores else torch.float16
        weights: list[Any] = [part.weight for part in layer.parts]
        scheme, device = weights[0].scheme, weights[0].codes.device
        self._format, self._group = scheme.base, scheme.block[1]
        is_whole_tiles = scheme.base == "int4" and self._group % (2 * self._settings.row_bytes) == 0
        if is_whole_tiles and self._settings.centred_rows:
            self._path, self._settings = "centred", replace(self._settings, tile_rows=self._settings.centred_rows)
        self._row_bytes = self._settings.row_bytes if path == "decoded" else _NATIVE_ROW_BYTES
        tile_k, rows = self._row_bytes * 8 // scheme.code_bits, self._settings.tile_rows
        self._k_tiles = blocks_along(self._k, tile_k)
        if scheme.base == "int8" and path == "8-bit" and self._k > _LONGEST_INT32_SUM:
            raise Unsupported(f"sums in int32, which holds a K of up to {_LONGEST_INT32_SUM}")
        if scheme.code_bits == 4 and self._group == WHOLE:
            self._group = 1 << (self._k_tiles * tile_k).bit_length()
        if self._group & (self._group - 1) or (scheme.code_bits == 8 and self._group and scheme.block != (128, 128)):
            raise Unsupported("takes 4-bit groups that are a power of two, and 8-bit blocks of 128 x 128")
        self._groups = blocks_along(self._k_tiles * tile_k, self._group)

        self._codes = torch.cat([self._tile_codes(weight) for weight in weights])
        self._scales = self._zeros = self._row_scales = None
        if self._path == "centred":
            words = (weight.scales.contiguous().view(torch.int32) & -16 | weight.zeros for weight in weights)
            self._scales = torch.cat([self._by_tile(own, self._groups).mT.contiguous() for own in words])
        elif scheme.code_bits == 4:
            dtype = narrowest_scale_dtype(layer) if scheme.base == "int4" else None
            scales = (w.scales.to(dtype) if dtype else w.scales.view(torch.uint8) for w in weights)
            self._scales = torch.cat([self._by_tile(own, self._groups).mT.contiguous() for own in scales])
        elif self._group:
            by_tile = (w.scales.repeat_interleave(128 // rows, 0)[: blocks_along(w.shape[0], rows)] for w in weights)
            self._scales = torch.cat(list(by_tile))
        else:
            by_row = (w.scales.repeat_interleave(w.block[0], 0)[: w.shape[0]] for w in weights)
            self._row_scales = torch.cat([self._by_tile(own, 1) for own in by_row])
        if scheme.zero_bits and self._path != "centred":
            self._zeros = torch.cat([pack_nibbles(self._by_tile(w.zeros, self._groups).mT) for w in weights])
        if scheme.base == "nvfp4":
            self._row_scales = torch.cat([self._by_tile(w.global_scale.expand(w.shape[0], 1), 1) for w in weights])

        sizes = [weight.shape[0] for weight in weights]
        self._columns = [0, *accumulate(sizes)]
        self._tiles = [0, *accumulate(blocks_along(size, rows) for size in sizes)]
        places = [
            (self._columns[part] + row, min(rows, size - row), part)
            for part, size in enumerate(sizes)
            for row in range(0, size, rows)
        ]
        self._own_inputs = torch.tensor(places, dtype=torch.int32, device=device)
        self._one_input = self._own_inputs * self._own_inputs.new_tensor([1, 1, 0])

    def multiply(self, tokens: Tokens) -> Tensor:
        """One product over all parts."""
        return self._launch(tokens, 0, len(self._tiles) - 1)

    def multiply_part_by_part(self, tokens: Tokens) -> Tensor:
        outputs = [self._launch(tokens, part, part + 1) for part in range(len(self._tiles) - 1)]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def _launch(self, tokens: Tokens, first_part: int, end_part: int) -> Tensor:
        settings, m = self._settings, tokens.values.shape[1]
        if tokens.values.numel() >= 2**31:
            raise Unsupported(f"counts the elements of x in 32 bits, and there are {tokens.values.numel()}")
        n, row_tiles = (bounds[end_part] - bounds[first_part] for bounds in (self._columns, self._tiles))
        tile_tokens = settings.tile_tokens(m)
        token_tiles = blocks_along(m, tile_tokens)
        decodes = self._path in ("decoded", "centred")
        k_tiles_per_split = blocks_along(self._k_tiles, settings.splits(row_tiles * token_tiles, self._k, m, decodes))
        splits = blocks_along(self._k_tiles, k_tiles_per_split)
        y = self._codes.new_empty(m, n, dtype=self._dtype)
        partials = y if splits == 1 else y.new_empty(splits, m, n, dtype=torch.float32)
        product[row_tiles, splits, token_tiles](
            *(tokens.values, tokens.scales, tokens.factors),
            *(self._codes, self._scales, self._zeros, self._row_scales),
            self._own_inputs if len(tokens.values) > 1 else self._one_input,
            partials,
            *(m, n, self._k, self._tiles[first_part], self._columns[first_part]),
            *(self._k_tiles, k_tiles_per_split, self._groups),
            PATH=self._path,
            FORMAT=self._format,
            GROUP=self._group,
            X_GROUP=tokens.group,
            ROWS=settings.tile_rows,
            ROW_BYTES=self._row_bytes,
            TOKENS=tile_tokens,
            DTYPE=tl.bfloat16 if settings.has_tensor_cores else tl.float32,
            num_warps=settings.warps(tile_tokens),
            num_stages=settings.stages(decodes),
        )
        if splits > 1:
            add_splits[(blocks_along(m * n, _ADDED_PER_PROGRAM),)](partials, y, m * n, splits, _ADDED_PER_PROGRAM)
        return y

    def _by_tile(self, tensor: Tensor, columns: int) -> Tensor:
        """[N, C] -> [row tiles, tile rows, columns], padded with zeros"""
        rows = self._settings.tile_rows
        return pad(tensor, (0, columns - tensor.shape[1], 0, -len(tensor) % rows)).unflatten(0, (-1, rows))

    def _tile_codes(self, weight: Any) -> Tensor:
        """-> uint8 [row tiles, k tiles, tile rows, row bytes]"""
        codes = self._by_tile(weight.codes.view(torch.uint8), self._k_tiles * self._row_bytes)
        codes = codes.unflatten(2, (-1, self._row_bytes)).transpose(1, 2)
        if self._path == "decoded" and weight.scheme.code_bits == 4:
            low, high = unpack_nibbles(codes).chunk(2, dim=-1)
            codes = low | high << 4
        elif self._path == "centred":
            codes = pack_nibbles(unpack_nibbles(codes).unflatten(-1, (4, -1)).mT.flatten(-2))
        return codes.contiguous()
