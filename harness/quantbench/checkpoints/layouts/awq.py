"""AutoAWQ's GEMM layout: qweight [K, N/8] and qzeros [groups, N/8], both packed along N; scales [groups, N].

nibble of word c:  0 1 2 3 4 5 6 7
holds column 8c +  0 2 4 6 1 3 5 7
"""

from torch import Tensor

from quantbench.checkpoints.containers import int4_part, int4_scheme, word_nibbles
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.linear import Part


def _unpack(words: Tensor) -> Tensor:
    """int32 [R, N/8] -> uint8 [R, N]"""
    return word_nibbles(words).unflatten(1, (-1, 2, 4)).mT.flatten(1)


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    k, words = module.expect(".qweight", ["I32"], (None, None))
    scheme, groups = int4_scheme(module, declared.scheme, k)
    module.expect(".scales", FLOATS, (groups, 8 * words))
    module.expect(".qzeros", ["I32"], (groups, words))

    def load() -> Part:
        codes = _unpack(module.load(".qweight"))  # [K, N]
        scales, zeros = module.load_finite(".scales").T.contiguous(), _unpack(module.load(".qzeros")).T.contiguous()
        return int4_part(scheme, (codes[0::2] | codes[1::2] << 4).T.contiguous(), scales, zeros)

    return Stored(scheme, (8 * words, k), load)
