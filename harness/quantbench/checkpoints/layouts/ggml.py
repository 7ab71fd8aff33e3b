"""The GGUF types that a format of ours holds. A row is a run of blocks, each of 32 weights, or of 64 in NVFP4:

Q4_0   float16 scale | 16 bytes    byte j holds weight j in its low nibble and j + 16 in its high one; zero point 8
Q8_0   float16 scale | 32 int8
MXFP4  E8M0 scale    | 16 bytes    as in Q4_0, of E2M1 codes
NVFP4  4 E4M3 scales | 4 x 8 bytes the same for each 16 weights, with j and j + 8. The tensor `scale` multiplies all
"""

import torch
from torch import Tensor

from quantbench.checkpoints.containers import has_e4m3_nan, int4_part, load_scalar, mxfp4_part
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.int8 import Int8Weight
from quantbench.formats.linear import Part
from quantbench.formats.nvfp4 import Nvfp4Weight
from quantbench.formats.schemes import MXFP4, NVFP4, Q4_0, Q8_0

SCHEMES = {"Q4_0": Q4_0, "Q8_0": Q8_0, "MXFP4": MXFP4, "NVFP4": NVFP4}


def _in_order(halves: Tensor) -> Tensor:
    """uint8 [N, blocks, bytes] -> [N, K/2], even k in the low nibble"""
    return pack_nibbles(torch.cat([halves & 15, halves >> 4], dim=2).flatten(1))


def _load_nvfp4(module: Module, n: int, k: int) -> Part:
    blocks = module.load(".weight").view(n, k // 64, 36)
    # ggml's scales have no sign bit, and it reads E4M3's NaN as 0.
    scales = (blocks[..., :4].masked_fill(blocks[..., :4] == 0x7F, 0) & 0x7F).flatten(1)
    module.require_finite("its scales", not has_e4m3_nan(scales))
    weight = Nvfp4Weight(
        scheme=NVFP4,
        codes=_in_order(blocks[..., 4:].reshape(n, k // 16, 8)),
        scales=scales.view(torch.float8_e4m3fn),
        global_scale=load_scalar(module, ".scale") if module.has(".scale") else torch.tensor(1.0),
    )
    return Part(weight)


def describe(module: Module) -> Stored:
    kind = module.info(".weight").dtype
    if kind not in SCHEMES:
        raise module.error(f"is {kind}, which no format of quantbench holds: only {', '.join(SCHEMES)} are read")
    n, k = module.expect(".weight", [kind], (None, None))
    scheme = SCHEMES[kind]
    if kind == "NVFP4":
        return Stored(scheme, (n, k), lambda: _load_nvfp4(module, n, k))

    def load() -> Part:
        blocks = module.load(".weight").view(n, k // 32, -1)
        if kind == "MXFP4":
            return mxfp4_part(module, _in_order(blocks[..., 1:]), blocks[..., 0].contiguous())
        scales, codes = blocks[..., :2].contiguous().view(torch.float16)[..., 0].float(), blocks[..., 2:]
        module.require_finite("its scales", bool(scales.isfinite().all()))
        if kind == "Q8_0":
            return Part(Int8Weight(scheme=scheme, codes=codes.contiguous().view(n, k).view(torch.int8), scales=scales))
        return int4_part(scheme, _in_order(codes), scales)

    return Stored(scheme, (n, k), load)
