"""GPTQ: qweight [K/8, N] packed along K; qzeros [groups, N/8] packed along N; scales [groups, N]; g_idx [K].

Nibbles are in natural order, in words of int32 unless GPTQModel's pack_dtype says otherwise.
v2 stores zero points as they are. v1 stores each minus 1, and its writers differ over a zero point of 0:

    zero points           0  5
    GPTQModel stores     15  3    it subtracts from the whole word, so the 0 borrows from its neighbour
    others store         15  4    each nibble wraps alone

A config with no checkpoint_format is nearly always v1, but not always. The wrong reading moves every weight by one
step of its scale, and a layer's weights average to a small part of a step, so the tensors show which it is.
"""

from functools import cache

import torch
from torch import Tensor

from quantbench.checkpoints.containers import int4_part, int4_scheme, load_group_index, word_nibbles
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.int4 import SYMMETRIC_ZERO
from quantbench.formats.linear import Part
from quantbench.formats.schemes import blocks_along

_NIBBLES_OF_A_WORD = {"I32": 8, "I8": 2, "I16": 4, "I64": 16}
_LARGEST_MEAN = 1 / 3  # in steps


def _v1_readings(words: Tensor) -> tuple[Tensor, Tensor]:
    """With the borrow, and without."""
    return word_nibbles(words + int("11" * words.element_size(), 16)), (word_nibbles(words) + 1) & 15


def _readings(words: Tensor, borrows: bool) -> dict[str, Tensor]:
    return {"gptq": _v1_readings(words)[0 if borrows else 1], "gptq_v2": word_nibbles(words)}


def _version_by_mean(module: Module, borrows: bool) -> str:
    n = module.info(".qweight").shape[1]
    byte_counts = torch.bincount(module.load(".qweight").flatten().view(torch.uint8), minlength=256).view(16, 16)
    code_counts = (byte_counts.sum(0) + byte_counts.sum(1)).double()
    mean_code = float(code_counts @ torch.arange(16).double() / code_counts.sum())
    readings = _readings(module.load(".qzeros"), borrows)
    means = {version: mean_code - float(zeros[:, :n].double().mean()) for version, zeros in readings.items()}
    if min(map(abs, means.values())) < _LARGEST_MEAN:
        # Only many wrapped zero points bring the two means close, and those are warned of.
        return "gptq_v2" if abs(means["gptq"]) > 1 - _LARGEST_MEAN else "gptq"
    raise module.error(
        f"has no checkpoint_format in its config, and its weights do not show one (they average {means['gptq']:+.2f} "
        f'steps as "gptq" and {means["gptq_v2"]:+.2f} as "gptq_v2"): add the right one to its quantization config'
    )


def _load_zeros(module: Module, borrows: bool, version: str | None) -> Tensor:
    """`version` is None for symmetric weights."""
    readings = _readings(module.load(".qzeros"), borrows)
    if version:
        return readings[version]
    # Symmetric zero points are known to be 8, so the stored word settles a version label that is wrong.
    for zeros in readings.values():
        if (zeros == SYMMETRIC_ZERO).all():
            return zeros
    raise module.contradiction("has asymmetric zero points under sym=true")


def _wrap_warning(module: Module, borrows: bool) -> str | None:
    borrowed, wrapped = _v1_readings(module.load(".qzeros"))
    if not (differing := int((borrowed != wrapped).sum())):
        return None
    reading = "with a borrow, as GPTQModel writes them" if borrows else "nibble by nibble"
    return (
        f"{module.origin}: {differing} of the {wrapped.numel()} zero points of {module.name} are ambiguous, since "
        f"writers of GPTQ v1 wrap a zero point of 0 to 15 in two ways. They are read {reading}. "
        "An export as gptq_v2 is never ambiguous"
    )


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    words, n = module.expect(".qweight", list(_NIBBLES_OF_A_WORD), (None, None))
    word = module.info(".qweight").dtype
    k = _NIBBLES_OF_A_WORD[word] * words
    scheme, groups = int4_scheme(module, declared.scheme, k)
    module.expect(".scales", FLOATS, (groups, n))
    module.expect(".qzeros", [word], (groups, blocks_along(n, _NIBBLES_OF_A_WORD[word])))

    @cache
    def version() -> str | None:
        if not scheme.zero_bits:
            return None
        return declared.gptq_version or _version_by_mean(module, declared.zeros_borrow)

    def doubt() -> str | None:
        if version() == "gptq":
            return _wrap_warning(module, declared.zeros_borrow)
        if version() and not declared.gptq_version:
            return (
                f"{module.origin} has no checkpoint_format, and is read as gptq_v2, as its weights show. "
                'Engines take such a file for v1: add "checkpoint_format": "gptq_v2" to its quantization config'
            )
        return None

    def load() -> Part:
        codes = module.load(".qweight").T.flatten().view(torch.uint8).view(n, -1)
        scales = module.load_finite(".scales").T.contiguous()
        zeros = _load_zeros(module, declared.zeros_borrow, version())[:, :n].T.contiguous()
        return int4_part(scheme, codes, scales, zeros, load_group_index(module, ".g_idx", scheme, k))

    return Stored(scheme, (n, k), load, doubt)
