"""The closed list of ways in which a kernel may declare that it quantizes x, modelled in float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantbench.errors import InputError, Unsupported
from quantbench.formats.elements import E4M3_MAX, decode_e8m0, round_to_e2m1, round_to_e4m3
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.mxfp4 import choose_exponents
from quantbench.formats.nvfp4 import choose_block_scales, choose_global_scale
from quantbench.formats.schemes import WHOLE
from quantbench.formats.weight import Tile, Weight, as_blocks, block_amax, blockwise

FLOAT32_DOUBT = 2.0**-20  # 16 float32 roundings: how far a right kernel's x / scale can be from ours
SUM_BLOCK = 32  # of Q8_1
_PER_TOKEN = (1, WHOLE)
_PER_TENSOR = (WHOLE, WHOLE)

# (each block's amax, all of x [M, K], the weight) -> each block's scale
ScaleRule = Callable[[Tensor, Tensor, Weight], Tensor]


def activation_group(weight: Weight) -> int:
    """The block of "int8/group": the largest of 256, 128, 64, 32 and 16 that divides the weight's group."""
    # A scale that spans all of K has no group to follow, and takes at most 128.
    span = weight.scheme.block[1] or weight.shape[1]
    largest = 256 if weight.scheme.block[1] else 128
    return next((size for size in (256, 128, 64, 32) if size <= largest and span % size == 0), 16)


@dataclass(frozen=True)
class Quantizer:
    to_grid: Callable[[Tensor], Tensor]
    choose_scales: ScaleRule
    block: Tile | None  # None follows the weight: see activation_group
    held_in: torch.dtype = torch.float64  # what x is rounded to between its rotation and the quantizer
    grid_doubt: float = 0.0  # in steps; a zero point added before rounding costs this much precision
    stored_in: torch.dtype = torch.float64  # what the scale is rounded to once the codes are chosen

    @property
    def rows_are_independent(self) -> bool:
        return self.block != _PER_TENSOR and self.choose_scales is not _nvfp4_scales

    def apply(self, x: Tensor, weight: Weight) -> Tensor:
        """`values`, for a caller that multiplies them with the weight and adds nothing."""
        return self.values(x, weight)

    def values(self, x: Tensor, weight: Weight) -> Tensor:
        """float64 [M, K] -> the values that the kernel multiplies"""
        block, held = self._block(weight), self._hold(x)
        scales = self._scales(block_amax(held, block), held, weight)
        return blockwise(
            torch.mul, self.to_grid(blockwise(torch.div, held, scales, block)), self._stored(scales), block
        )

    def surplus(self, x: Tensor, weight: Weight) -> Tensor | None:
        """[M, K/32], if it stores block sums that the weight takes: how far each is above the sum of its `values`."""
        return None

    def doubtful(self, x: Tensor, doubt: Tensor | float, weight: Weight) -> Tensor:
        """bool [M, K]: where two right kernels, each knowing x to within `doubt`, could choose different codes."""
        block, held = self._block(weight), self._hold(x)
        scales = self._scales(block_amax(held, block), held, weight)
        codes, scale_bounds = [], []
        for sign in (-1, 1):
            moved = blockwise(torch.div, self._hold(x + sign * doubt), scales, block)
            codes.append(self.to_grid(moved + sign * (FLOAT32_DOUBT * moved.abs() + self.grid_doubt)))
            amax = self._hold(block_amax((x.abs() + sign * doubt).clamp(min=0), block))
            scale_bounds.append(self._stored(self._scales(amax * (1 + sign * FLOAT32_DOUBT), held, weight)))
        # A scale that follows amax smoothly moves by about the doubt. One that is rounded jumps.
        scale_jumps = scale_bounds[1] > scale_bounds[0] * (1 + 2.0**-12)
        return blockwise(torch.logical_or, codes[0] != codes[1], scale_jumps, block)

    def leeway(self, x: Tensor, doubt: Tensor, weight: Weight) -> Tensor:
        """[M, K]: how far from `values` a right kernel's values can be, if it knows x only to within `doubt`."""
        block, usual, farthest = self._block(weight), self.values(x, weight), torch.zeros_like(x)
        moved = [self._hold(x + sign * doubt) for sign in (-1, 1)]
        for sign in (-1, 1):
            scales = self._scales(self._hold(block_amax((x.abs() + sign * doubt).clamp(min=0), block)), x, weight)
            for values in moved:
                codes = self.to_grid(blockwise(torch.div, values, scales, block))
                found = blockwise(torch.mul, codes, self._stored(scales), block)
                torch.maximum(farthest, found.sub_(usual).abs_(), out=farthest)
        return farthest

    def _block(self, weight: Weight) -> Tile:
        return self.block or (1, activation_group(weight))

    def _stored(self, scales: Tensor) -> Tensor:
        return scales.to(self.stored_in).double()

    def _hold(self, x: Tensor) -> Tensor:
        return x.to(self.held_in).double()

    def _scales(self, amax: Tensor, x: Tensor, weight: Weight) -> Tensor:
        scales = self.choose_scales(amax, x, weight)
        return torch.where(scales > 0, scales, 1.0)


@dataclass(frozen=True)
class SummingQuantizer(Quantizer):
    """ggml's Q8_1. A float16 sum s of each block multiplies an int4 weight's offset, -zero * scale.

    So a block gives scale * (codes . values) + offset * s, which is W . values + offset * surplus.
    """

    sums_codes: bool = False  # s is the unrounded scale times the sum of the codes, and not the sum of x

    def apply(self, x: Tensor, weight: Weight) -> Tensor:
        if _takes_sums(weight):
            raise Unsupported(
                "Q8_1's block sums are modelled only in linear and MoE cases, not in a whole MLP or model"
            )
        return self.values(x, weight)

    def surplus(self, x: Tensor, weight: Weight) -> Tensor | None:
        if not _takes_sums(weight):
            return None
        return self._stored(self._sums(x, weight)) - _block_sums(self.values(x, weight))

    def doubtful(self, x: Tensor, doubt: Tensor | float, weight: Weight) -> Tensor:
        found = super().doubtful(x, doubt, weight)
        if not _takes_sums(weight):
            return found
        jumps = self._sum_jumps(self._sums(x, weight), doubt + FLOAT32_DOUBT * x.abs())
        return blockwise(torch.logical_or, found, jumps, self._block(weight))

    def surplus_leeway(self, x: Tensor, doubt: Tensor, leeway: Tensor, weight: Weight) -> Tensor:
        """[M, K/32]: how far from `surplus` a right kernel's can be, given the `leeway` of its values."""
        block, sums = self._block(weight), self._sums(x, weight)
        scales = self._scales(block_amax(x, block), x, weight)
        code_sums = _block_sums(self.to_grid(blockwise(torch.div, x, scales, block)))
        squares = _float16_step(sums).square() + (_float16_step(scales) * code_sums).square()
        if not self.sums_codes:  # s then follows x, and not a code that flips
            squares += _block_sums(doubt.square() + leeway.square())
        return squares.sqrt() * (self._sum_jumps(sums, doubt) | (block_amax(leeway, block) > 0))

    def _sums(self, x: Tensor, weight: Weight) -> Tensor:
        """Before they are rounded."""
        return _block_sums(replace(self, stored_in=torch.float64).values(x, weight) if self.sums_codes else x)

    def _sum_jumps(self, sums: Tensor, doubt: Tensor) -> Tensor:
        reach = _block_sums(doubt)
        return self._stored(sums - reach) != self._stored(sums + reach)


def _takes_sums(weight: Weight) -> bool:
    if not isinstance(weight, Int4Weight):
        return False
    if weight.group_index is not None or (weight.scales.shape[1] > 1 and weight.group_size % SUM_BLOCK):
        raise Unsupported(
            f"Q8_1 has one sum for {SUM_BLOCK} channels, which {weight.scheme.label} puts in several groups"
        )
    return True


def _block_sums(values: Tensor) -> Tensor:
    return as_blocks(values, (1, SUM_BLOCK)).sum(dim=(1, 3))


def _float16_step(values: Tensor) -> Tensor:
    """At most so far apart are the float16 numbers around each."""
    float16 = torch.finfo(torch.float16)
    return values.abs().clamp(min=float16.tiny) * float16.eps


def _amax_over(largest_code: float) -> ScaleRule:
    return lambda amax, x, weight: amax / largest_code


def _with_scales(quantizer: Quantizer, change: Callable[[Tensor], Tensor]) -> Quantizer:
    return replace(quantizer, choose_scales=lambda *arguments: change(quantizer.choose_scales(*arguments)))


def _static_scale(amax: Tensor, x: Tensor, weight: Weight) -> Tensor:
    if weight.input_scale is None:
        raise Unsupported("static activation quantization needs a checkpoint that stores an input scale")
    return weight.input_scale.double().expand_as(amax)


def _range_over_127(amax: Tensor, x: Tensor, weight: Weight) -> Tensor:
    return ((x.max().clamp(min=0) - x.min().clamp(max=0)) / 127).expand_as(amax)


def _mxfp4_scales(amax: Tensor, x: Tensor, weight: Weight) -> Tensor:
    return decode_e8m0(choose_exponents(amax, "floor")).double()


def _nvfp4_scales(amax: Tensor, x: Tensor, weight: Weight) -> Tensor:
    global_scale = choose_global_scale(x.abs().max()) if weight.input_scale is None else weight.input_scale.double()
    return choose_block_scales(amax, global_scale) * global_scale


def _round_to_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127)


_BLOCKS: dict[str, Tile] = {"tensor": _PER_TENSOR, "token": _PER_TOKEN} | {str(n): (1, n) for n in (16, 32, 64, 128)}
ACTIVATIONS = {
    **{f"int8/{name}": Quantizer(_round_to_int8, _amax_over(127), block) for name, block in _BLOCKS.items()},
    "int8/group": Quantizer(_round_to_int8, _amax_over(127), None),
    "int8/static": Quantizer(_round_to_int8, _static_scale, _PER_TOKEN),
    # fbgemm's. Its zero point is a whole number of steps and nothing clips, so it does not change the values.
    "uint7/tensor": Quantizer(torch.round, _range_over_127, _PER_TENSOR, grid_doubt=127 * FLOAT32_DOUBT),
    **{
        f"e4m3/{name}": Quantizer(round_to_e4m3, _amax_over(E4M3_MAX), _BLOCKS[name])
        for name in ("tensor", "token", "32", "128")
    },
    "e4m3/static": Quantizer(round_to_e4m3, _static_scale, _PER_TOKEN),
    "mxfp4": Quantizer(round_to_e2m1, _mxfp4_scales, (1, 32)),
    "nvfp4": Quantizer(round_to_e2m1, _nvfp4_scales, (1, 16)),
}
ACTIVATIONS |= {
    f"{prefix}:{name}": replace(ACTIVATIONS[name], held_in=dtype)
    for prefix, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
    for name in ("e4m3/token", "e4m3/128")
}


# After a name with a scale for each token or block: how that scale is stored.
_SCALE_TYPES: dict[str, Callable[[Quantizer], Quantizer]] = {
    "fp16": lambda quantizer: replace(quantizer, stored_in=torch.float16),
    "fp16_first": lambda quantizer: _with_scales(quantizer, lambda scales: scales.half().double()),
    "ue8m0": lambda quantizer: _with_scales(quantizer, lambda scales: scales.log2().ceil().exp2()),
}
_WITH_SCALE_TYPES = {
    f"{name}:{suffix}": store(quantizer)
    for name, quantizer in ACTIVATIONS.items()
    if "/" in name and not name.endswith(("/static", "/tensor"))
    for suffix, store in _SCALE_TYPES.items()
}
_Q8_1 = SummingQuantizer(_round_to_int8, _amax_over(127), (1, SUM_BLOCK), stored_in=torch.float16)
ACTIVATIONS |= {"q8_1": _Q8_1, "q8_1/codes": replace(_Q8_1, sums_codes=True)}  # which take no ending


def quantizer_named(name: str) -> Quantizer:
    if not (quantizer := ACTIVATIONS.get(name) or _WITH_SCALE_TYPES.get(name)):
        raise InputError(
            f"unknown activations {name!r}: choose from {', '.join(ACTIVATIONS)}. "
            f"With a scale for each token or block, you can add :{' or :'.join(_SCALE_TYPES)}"
        )
    return quantizer
