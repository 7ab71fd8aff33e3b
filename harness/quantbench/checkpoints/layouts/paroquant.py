"""ParoQuant: AWQ's tensors or Quark's, with theta [krot, K/2], pairs [krot, K] and channel_scales [1, K]."""

import re
from dataclasses import replace

from quantbench.checkpoints import containers
from quantbench.checkpoints.layouts import awq
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.linear import Part
from quantbench.formats.rotation import Rotation

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj")


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    plain = replace(declared, scheme=declared.scheme.without_rotation())
    stored = containers.mxfp4(module) if plain.scheme.base == "mxfp4" else awq.describe(module, plain)
    return _rotated(module, stored, declared.scheme.rotation_group, declared.scheme.rotation_rounds)


def _rotation_home(module: Module) -> tuple[Module, str]:
    """All experts of a layer share one rotation for gate and up, and one for down."""
    if (expert := _EXPERT.fullmatch(module.name)) and not module.has(".theta"):
        return replace(module, name=f"{expert[1]}.{'down' if expert[2] == 'down' else 'gate_up'}_weight"), "_"
    return module, "."


def _rotated(module: Module, stored: Stored, group: int, rounds: int) -> Stored:
    k = stored.shape[1]
    if k % group or group % 2:
        raise module.contradiction(f"has K={k}, which rotation groups of {group} do not fit")
    if group > 256:
        raise module.unsupported(f"rotation groups of {group}, over the limit of 256")
    home, dot = _rotation_home(module)
    home.expect(dot + "theta", FLOATS, (rounds, k // 2))
    home.expect(dot + "pairs", ["I16", "I32", "I64"], (rounds, k))
    home.expect(dot + "channel_scales", FLOATS, (1, k), (k,))

    def load() -> Part:
        rotation = Rotation(
            theta=home.load_finite(dot + "theta"),
            pairs=home.load(dot + "pairs"),
            channel_scales=home.load_finite(dot + "channel_scales").reshape(1, k),
            group_size=group,
        )
        if not rotation.pairs_are_permutations():
            raise home.error(f"has pairs that are no permutation of 0..{group - 1} in each group: export it again")
        return Part(stored.load().weight, replace(rotation, pairs=rotation.pairs.short()))

    return Stored(replace(stored.scheme, rotation_group=group, rotation_rounds=rounds), stored.shape, load)
