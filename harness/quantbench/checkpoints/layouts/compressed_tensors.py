"""compressed-tensors, as llm-compressor writes it.

int4: weight_packed int32 [N, K/8], packed along K; weight_zero_point int32 [N/8, groups], packed along N.
Both hold the signed value plus 8, which is our unsigned code. Packed int8 is [N, K/4], plus 128.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import FP8, GRANULARITIES, INT8, blocks_along


def _weight_settings(module: Module) -> Mapping[str, Any]:
    def rank(target: str) -> int | None:
        """A module's own name comes first, then a pattern, then its class."""
        if target.startswith("re:"):
            return 1 if re.match(target[3:], module.name) else None
        return {module.name: 0, "Linear": 2}.get(target)

    groups = [group for group in module.settings["config_groups"].values() if group.get("weights")]
    ranked = [(found, group) for group in groups for found in map(rank, group["targets"]) if found is not None]
    if not ranked:
        raise module.contradiction("is quantized but in none of the config_groups")
    return min(ranked, key=lambda pair: pair[0])[1]["weights"]


def float4(module: Module, group_size: object) -> Stored:
    if group_size == 32:
        return containers.mxfp4(module, ".weight_packed")
    # These global scales divide, where ModelOpt's multiply.
    scales = ".weight_global_scale", ".input_global_scale"
    return containers.nvfp4(module, ".weight_packed", *scales, to_multiplier=torch.reciprocal)


def describe(module: Module) -> Stored:
    settings = _weight_settings(module)
    kind, group_size = f"{str(settings['type']).lower()}{settings['num_bits']}", settings.get("group_size")
    implied = {None: "tensor", -1: "channel"}.get(group_size, "group")
    strategy = str(settings.get("strategy") or implied).lower()
    if kind == "int4":
        return _int4(module, settings, -1 if strategy == "channel" else group_size)
    if kind == "float4":
        return float4(module, group_size)
    if kind not in ("float8", "int8") or strategy not in (*GRANULARITIES, "group"):
        raise module.unsupported(f"{kind} per {strategy}")
    if not settings.get("symmetric", True) or module.has(".weight_g_idx"):
        raise module.unsupported(f"{'act-order' if module.has('.weight_g_idx') else 'asymmetric'} {kind}")
    if strategy == "block":
        block = containers.block_of(module, "block_structure", settings.get("block_structure"))
    else:
        block = GRANULARITIES.get(strategy) or (1, module.whole_number("group_size", group_size))
    codes = ".weight_packed" if kind == "int8" and module.has(".weight_packed") else ".weight"
    return containers.eight_bit(module, FP8 if kind == "float8" else INT8, block, codes=codes)


def _int4(module: Module, settings: Mapping[str, Any], group_size: object) -> Stored:
    n, words = module.expect(".weight_packed", ["I32"], (None, None))
    k, symmetric = 8 * words, bool(settings.get("symmetric", True))
    scheme = containers.int4_scheme(module, group_size, k, symmetric, act_order=module.has(".weight_g_idx"))
    groups = blocks_along(k, scheme.block[1])
    module.expect(".weight_scale", FLOATS, (n, groups))
    if not symmetric:
        module.expect(".weight_zero_point", ["I32"], (blocks_along(n, 8), groups))

    def load() -> Part:
        containers.require_unpadded(module, n, k)
        zeros = torch.full((n, groups), SYMMETRIC_ZERO, dtype=torch.uint8)
        if not symmetric:
            zeros = containers.word_nibbles(module.load(".weight_zero_point").T)[:, :n].T.contiguous()
        elif module.has(".weight_zero_point") and module.info(".weight_zero_point").dtype == "I32":
            raise module.contradiction("has packed zero points under symmetric=true")
        weight = Int4Weight(
            scheme=scheme,
            codes=module.load(".weight_packed").view(torch.uint8),
            scales=module.load_finite(".weight_scale"),
            zeros=zeros,
            group_index=containers.load_group_index(module, ".weight_g_idx", scheme, k),
        )
        return Part(weight)

    return Stored(scheme, (n, k), load)
