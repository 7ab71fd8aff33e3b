"""The GGUF types that a format of ours holds. A row is a run of blocks, each of 32 weights:

Q4_0   float16 scale | 16 bytes    byte j holds weight j in its low nibble and j + 16 in its high one; zero point 8
Q8_0   float16 scale | 32 int8
MXFP4  E8M0 scale    | 16 bytes    as in Q4_0, of E2M1 codes
"""

import torch
from torch import Tensor

from quantbench.checkpoints.containers import mxfp4_part
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.int8 import Int8Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import MXFP4, Q4_0, Q8_0

SCHEMES = {"Q4_0": Q4_0, "Q8_0": Q8_0, "MXFP4": MXFP4}


def _in_order(halves: Tensor) -> Tensor:
    """uint8 [N, blocks, 16] -> [N, K/2], even k in the low nibble"""
    return pack_nibbles(torch.cat([halves & 15, halves >> 4], dim=2).flatten(1))


def describe(module: Module) -> Stored:
    kind = module.info(".weight").dtype
    if kind not in SCHEMES:
        raise module.error(f"is {kind}, which no format of quantbench holds: only {', '.join(SCHEMES)} are read")
    n, k = module.expect(".weight", [kind], (None, None))
    scheme = SCHEMES[kind]

    def load() -> Part:
        blocks = module.load(".weight").view(n, k // 32, -1)
        if kind == "MXFP4":
            return mxfp4_part(module, _in_order(blocks[..., 1:]), blocks[..., 0].contiguous())
        scales, codes = blocks[..., :2].contiguous().view(torch.float16)[..., 0].float(), blocks[..., 2:]
        module.require_finite("its scales", bool(scales.isfinite().all()))
        if kind == "Q8_0":
            return Part(Int8Weight(scheme=scheme, codes=codes.contiguous().view(n, k).view(torch.int8), scales=scales))
        zeros = torch.full(scales.shape, SYMMETRIC_ZERO, dtype=torch.uint8)
        return Part(Int4Weight(scheme=scheme, codes=_in_order(codes), scales=scales, zeros=zeros))

    return Stored(scheme, (n, k), load)
