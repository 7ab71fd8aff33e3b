"""What each format stores, as plain data: sizes, alignment and the names that select a variant."""

from dataclasses import dataclass, replace
from typing import Any

from quantbench.errors import InputError

WHOLE = 0  # as a block's extent: the whole axis, however long a shard of it is
GROUP_SIZES = (128, 64, 32)
MXFP4_RULES = ("floor", "even", "rceil", "ceil")
ROTATION_ROUNDS = 8
ROTATED = "paro_"
GRANULARITIES = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": (128, 128)}

Variants = dict[str, dict[str, Any]]  # a word of a request, such as "g32" -> the fields of Scheme that it sets

_GRANULARITY_NAMES = {block: name for name, block in GRANULARITIES.items()}
_BY_GRANULARITY: Variants = {name: {"block": block} for name, block in GRANULARITIES.items()}
_BY_GROUP: Variants = {f"g{size}": {"block": (1, size)} for size in (16, 32, 64, 128, 256)}
_BY_GROUP |= {"channel": {"block": (1, WHOLE)}, "sym": {"zero_bits": 0}}
_BY_RULE: Variants = {rule: {"rule": rule} for rule in MXFP4_RULES}


def blocks_along(length: int, extent: int) -> int:
    return 1 if extent == WHOLE else -(-length // extent)


def rounded_up(length: int, multiple: int) -> int:
    return blocks_along(length, multiple) * multiple


@dataclass(frozen=True)
class Scheme:
    """One format with its settings. With N and K, it fixes the size of every tensor."""

    base: str  # the format without its rotation, and the module in this package that implements it
    code_bits: int
    scale_bits: int = 0
    block: tuple[int, int] = (WHOLE, WHOLE)  # rows and columns that share a scale
    zero_bits: int = 0  # 0 for symmetric int4 too, whose zero point is always 8
    global_scale_bits: int = 0
    act_order: bool = False
    rule: str = ""  # how an MXFP4 encoder chooses exponents; a checkpoint does not say
    rotation_group: int = 0
    rotation_rounds: int = 0

    @property
    def format(self) -> str:
        return ROTATED + self.base if self.rotation_group else self.base

    @property
    def label(self) -> str:
        """The format and its settings, such as "int4:g64:sym"."""
        rows, columns = self.block
        words, variants = [self.format], _VARIANTS.get(self.base)
        if variants is _BY_GRANULARITY:
            words.append(_GRANULARITY_NAMES.get(self.block, f"{rows}x{columns}"))
        if variants is _BY_GROUP:
            words.append(f"g{columns}" if columns else "channel")
            words += [word for word, holds in (("sym", not self.zero_bits), ("act", self.act_order)) if holds]
        if self.rule not in ("", MXFP4_RULES[0]):
            words.append(self.rule)
        if self.rotation_group:
            words.append(f"r{self.rotation_group}")
        return ":".join(words)

    @property
    def row_alignment(self) -> int:
        return self.block[0] or 1

    @property
    def column_alignment(self) -> int:
        # Act-order keeps every group's scale on every rank, so only the byte packing constrains it.
        scale_columns = 1 if self.act_order else self.block[1]
        return max(scale_columns, self.rotation_group, 8 // self.code_bits, 1)

    def without_rotation(self) -> "Scheme":
        return replace(self, rotation_group=0, rotation_rounds=0)

    def stored_bits(self, out_features: int, in_features: int) -> int:
        blocks = blocks_along(out_features, self.block[0]) * blocks_along(in_features, self.block[1])
        bits = out_features * in_features * self.code_bits + blocks * (self.scale_bits + self.zero_bits)
        bits += self.global_scale_bits + self.act_order * 32 * in_features
        if self.rotation_group:
            # 16 bits each: a scale per channel; per round, an index per channel and an angle per pair.
            bits += 16 * in_features + self.rotation_rounds * (16 + 8) * in_features
        return bits

    def bits_per_weight(self, out_features: int, in_features: int) -> float:
        return self.stored_bits(out_features, in_features) / (out_features * in_features)


_BASES: dict[str, Scheme] = {}
_VARIANTS: dict[str, Variants] = {}


def _format(default: Scheme, variants: Variants | None = None) -> Scheme:
    _BASES[default.base], _VARIANTS[default.base] = default, variants or {}
    return default


# A format is a line here, and the module of its name.
DENSE = _format(Scheme("dense", code_bits=16))
FP8 = _format(Scheme("fp8", code_bits=8, scale_bits=32, block=(1, WHOLE)), _BY_GRANULARITY)
INT8 = _format(Scheme("int8", code_bits=8, scale_bits=32, block=(1, WHOLE)), _BY_GRANULARITY)
INT4 = _format(Scheme("int4", code_bits=4, scale_bits=16, block=(1, 128), zero_bits=4), _BY_GROUP)
MXFP4 = _format(Scheme("mxfp4", code_bits=4, scale_bits=8, block=(1, 32)), _BY_RULE)
NVFP4 = _format(Scheme("nvfp4", code_bits=4, scale_bits=8, block=(1, 16), global_scale_bits=32))

FORMATS = (*_BASES, "paro_int4", "paro_mxfp4")
# llama.cpp's
Q4_0 = replace(INT4, block=(1, 32), zero_bits=0)
Q8_0 = replace(INT8, block=(1, 32), scale_bits=16)


def parse_request(request: str) -> tuple[str, dict[str, Any]]:
    """Split "int4:g32:sym" into the format's name and the Scheme fields that it sets."""
    name, *words = request.split(":")
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    variants = _variants_of(name)
    settings: dict[str, Any] = {}
    for word in words:
        if word not in variants:
            raise InputError(f"{name} has no variant {word!r}: choose from {', '.join(variants) or 'none'}")
        settings |= variants[word]
    return name, settings


def is_variant_of(label: str, request: str) -> bool:
    """Whether a format with these settings, such as "int4:g32:sym", is one that "int4:sym" asks for."""
    return label.partition(":")[0] == request.partition(":")[0] and set(request.split(":")) <= set(label.split(":"))


def nearest_request(scheme: Scheme) -> str:
    """The request that gives this scheme, less any setting that only a checkpoint can have."""
    name, *words = scheme.label.split(":")
    return ":".join([name, *(word for word in words if word in _variants_of(name))])


def _variants_of(name: str) -> Variants:
    rotations = {f"r{size}": {"rotation_group": size} for size in GROUP_SIZES} if name.startswith(ROTATED) else {}
    return _VARIANTS.get(name.removeprefix(ROTATED), {}) | rotations


def choose_scheme(request: str, in_features: int) -> Scheme:
    """The scheme that a float weight is encoded in. Groups are the largest of 128, 64 and 32 that divides K."""
    name, settings = parse_request(request)
    group = next((size for size in GROUP_SIZES if in_features % size == 0), GROUP_SIZES[-1])
    scheme = _BASES[name.removeprefix(ROTATED)]
    if _VARIANTS.get(scheme.base) is _BY_GROUP:
        scheme = replace(scheme, block=(1, group))
    if name.startswith(ROTATED):
        scheme = replace(scheme, rotation_group=group, rotation_rounds=ROTATION_ROUNDS)
    scheme = replace(scheme, **settings)
    # The 8-bit formats allow a ragged last block.
    if scheme.code_bits < 8 and in_features % scheme.column_alignment:
        raise InputError(
            f"{request} needs K to be a multiple of {scheme.column_alignment}, and K is {in_features}: "
            "choose another format or group size"
        )
    return scheme
