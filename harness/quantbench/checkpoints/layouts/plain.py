"""Float weights: `weight` [N, K], or all experts in one tensor [E, N, K] or [E, K, N]."""

from dataclasses import replace

import torch

from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.dense import DenseWeight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import DENSE


def is_float(module: Module) -> bool:
    return any(module.has(suffix) and module.info(suffix).dtype in FLOATS for suffix in ("", ".weight"))


def is_transposed(module: Module) -> bool:
    """Qwen3-VL is found both ways. Only in [E, K, N] are gate_up's columns twice down's rows."""
    home = module.name.rpartition(".")[0]
    gate_up, down = (module.store.tensors.get(f"{home}.{name}") for name in ("gate_up_proj", "down_proj"))
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        return gate_up.shape[2] == 2 * down.shape[1]
    return module.model_type in ("gpt_oss", "llama4")


def describe(module: Module) -> Stored:
    suffix = "" if module.has("") else ".weight"
    *stacked, n, k = module.expect(suffix, FLOATS, (None, None) if suffix else (None, None, None))
    transposed = bool(stacked) and is_transposed(module)
    if transposed:
        n, k = k, n
    if stacked and module.expert is None:
        n *= stacked[0]

    def load() -> Part:
        values = module.load(suffix)
        module.require_finite(".weight", all(bound.isfinite() for bound in torch.aminmax(values)))
        return Part(DenseWeight.encode((values.mT if transposed else values).reshape(n, k).contiguous(), DENSE))

    return Stored(replace(DENSE, code_bits=32 if module.info(suffix).dtype == "F32" else 16), (n, k), load)
