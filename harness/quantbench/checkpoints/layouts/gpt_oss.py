"""gpt-oss experts: `<projection>_blocks` [E, N, K/32, 16] and `<projection>_scales` [E, N, K/32].

`experts.down_proj` is all experts stacked along N, and `experts.3.down_proj` is one of them.
"""

from quantbench.checkpoints.containers import mxfp4_part
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.linear import Part
from quantbench.formats.schemes import MXFP4


def describe(module: Module, _: ModuleQuantization) -> Stored:
    experts, rows, blocks, _bytes = module.expect("_blocks", ["U8"], (None, None, None, 16))
    module.expect("_scales", ["U8"], (experts, rows, blocks))
    n = rows * (experts if module.expert is None else 1)

    def load() -> Part:
        return mxfp4_part(module, module.load("_blocks").reshape(n, -1), module.load("_scales").reshape(n, -1))

    return Stored(MXFP4, (n, 32 * blocks), load)
