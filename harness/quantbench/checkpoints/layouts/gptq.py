"""GPTQ: qweight [K/8, N] packed along K; qzeros [groups, N/8] packed along N; scales [groups, N]; g_idx [K].

Nibbles are in natural order. v2 stores zero points as they are; v1 stores each word of them minus 0x11111111.
"""

import torch
from torch import Tensor

from quantbench.checkpoints.containers import int4_scheme, load_group_index, word_nibbles
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import blocks_along

_V1_OFFSET = 0x11111111


def _load_zeros(module: Module, version: str, symmetric: bool) -> Tensor:
    words = module.load(".qzeros")
    # The offset is added to the whole word, because a zero point of 0 has borrowed from its neighbour.
    readings = {"gptq": word_nibbles((words.long() + _V1_OFFSET).int()), "gptq_v2": word_nibbles(words)}
    if not symmetric:
        return readings[version]
    # Symmetric zero points are known to be 8, so the stored word settles a version label that is wrong.
    for zeros in readings.values():
        if (zeros == SYMMETRIC_ZERO).all():
            return zeros
    raise module.contradiction("has asymmetric zero points under sym=true")


def describe(module: Module) -> Stored:
    settings = module.settings
    if (bits := settings.get("bits", 4)) != 4:
        raise module.unsupported(f"{bits}-bit weights")
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        raise module.unsupported(f"checkpoint_format {version!r}")
    words, n = module.expect(".qweight", ["I32"], (None, None))
    k, symmetric = 8 * words, bool(settings.get("sym"))
    scheme = int4_scheme(module, settings.get("group_size"), k, symmetric, bool(settings.get("desc_act")))
    groups = blocks_along(k, scheme.block[1])
    module.expect(".scales", FLOATS, (groups, n))
    module.expect(".qzeros", ["I32"], (groups, blocks_along(n, 8)))

    def load() -> Part:
        weight = Int4Weight(
            scheme=scheme,
            codes=module.load(".qweight").T.flatten().view(torch.uint8).view(n, -1),
            scales=module.load_finite(".scales").T.contiguous(),
            zeros=_load_zeros(module, version, symmetric)[:, :n].T.contiguous(),
            group_index=load_group_index(module, ".g_idx", scheme, k),
        )
        return Part(weight)

    return Stored(scheme, (n, k), load)
