"""Float weights: `weight` [N, K], or all experts in one tensor [E, N, K] (gpt-oss: [E, K, N])."""

from dataclasses import replace

import torch

from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.dense import DenseWeight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import DENSE


def is_float(module: Module) -> bool:
    return module.has("") or (module.has(".weight") and module.info(".weight").dtype in FLOATS)


def describe(module: Module) -> Stored:
    suffix = "" if module.has("") else ".weight"
    *stacked, n, k = module.expect(suffix, FLOATS, (None, None) if suffix else (None, None, None))
    transposed = bool(stacked) and module.model_type == "gpt_oss"
    if transposed:
        n, k = k, n
    if stacked and module.expert is None:
        n *= stacked[0]

    def load() -> Part:
        values = module.load(suffix)
        module.require_finite(".weight", all(bound.isfinite() for bound in torch.aminmax(values)))
        return Part(DenseWeight.encode((values.mT if transposed else values).reshape(n, k).contiguous(), DENSE))

    return Stored(replace(DENSE, code_bits=32 if module.info(suffix).dtype == "F32" else 16), (n, k), load)
