"""The ways to quantize an ONNX file, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantbench.errors import InputError

BLOCK_SIZES = (16, 32, 64, 128, 256)
_COMPUTE_TYPES = ("fp32", "fp32", "fp16", "bf16", "int8")  # the narrowest that each accuracy level allows


@dataclass(frozen=True)
class Dynamic:
    """INT8 weights, and activations that are quantized at run time."""

    # Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which saturates. Signed weights are held to
    # 7 bits so that it cannot, and unsigned ones take another kernel.
    signed: bool = True
    per_channel: bool = True
    convolutions: bool = False

    def __str__(self) -> str:
        weights = f"{'int8 (7-bit)' if self.signed else 'uint8'} per {'channel' if self.per_channel else 'tensor'}"
        return f"dynamic {weights}{', Conv too' * self.convolutions}"


@dataclass(frozen=True)
class NBits:
    """MatMulNBits: weights alone, with a scale for each block."""

    bits: int
    block_size: int
    symmetric: bool
    accuracy_level: int  # 0 leaves it unset
    embeddings: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("bits", (4, 8)), ("block_size", BLOCK_SIZES), ("accuracy_level", (0, 1, 2, 3, 4))):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"--{name.replace('_', '-')} cannot be {value}: use {', '.join(map(str, choices))}")

    @property
    def label(self) -> str:
        symmetry = "sym" if self.symmetric else "asym"
        return f"w{self.bits}-b{self.block_size}-{symmetry}-l{self.accuracy_level}{'-emb' * self.embeddings}"

    def __str__(self) -> str:
        return (
            f"{self.bits}-bit, block {self.block_size}, {'' if self.symmetric else 'a'}symmetric, "
            f"{_COMPUTE_TYPES[self.accuracy_level]} compute{', embeddings too' * self.embeddings}"
        )


Setting = Dynamic | NBits
_INT4, _Q8 = NBits(4, 128, True, 4), NBits(8, 32, False, 0)
PRESETS: dict[str, Setting] = {"int8": Dynamic(), "int4": _INT4, "q8": _Q8}
_SEARCHED = (
    NBits(8, 32, False, 4),
    NBits(8, 128, True, 4),
    NBits(4, 32, False, 0),
    NBits(4, 32, False, 4),
    NBits(4, 32, True, 4),
    NBits(4, 128, False, 4),
    NBits(4, 32, False, 4, embeddings=True),
    NBits(4, 128, True, 4, embeddings=True),
)


def choose_settings(
    presets: Sequence[str], search: bool, quantize_conv: bool, bits: int | None, embeddings: bool, **changes: Any
) -> dict[str, Setting]:
    """By label. `changes` are fields of NBits, or None. They apply to the presets and to what `bits` adds."""
    names = [name.strip().lower() for preset in presets for name in preset.split(",")]
    if unknown := [name for name in names if name not in PRESETS]:
        raise InputError(f"there is no preset {unknown[0]!r}: choose from {', '.join(PRESETS)}")
    changes = {name: value for name, value in changes.items() if value is not None}
    if search and (names or changes or bits is not None or embeddings):
        raise InputError("--search tries its own settings: drop --preset, --bits and the options that go with them")

    def changed(setting: Setting) -> Setting:
        if isinstance(setting, Dynamic):
            return replace(setting, convolutions=quantize_conv)
        return replace(setting, **changes, embeddings=embeddings and setting.bits == 4)

    chosen = {name: changed(PRESETS[name]) for name in names or (PRESETS if bits is None else ())}
    if bits is not None:
        custom = replace(_Q8 if bits == 8 else _INT4, bits=bits, **changes, embeddings=embeddings and bits == 4)
        chosen[custom.label] = custom
    if search:
        chosen["uint8"] = changed(Dynamic(signed=False, per_channel=False))
        chosen["uint8-channel"] = changed(Dynamic(signed=False))
        chosen |= {setting.label: setting for setting in _SEARCHED}

    widths = {setting.bits if isinstance(setting, NBits) else None for setting in chosen.values()}
    if changes and widths == {None}:
        raise InputError("int8 has no block size, symmetry or accuracy level: use them with int4, q8 or --bits")
    if embeddings and 4 not in widths:
        raise InputError("--embeddings needs 4 bits, the only width that ONNX Runtime quantizes Gather to: use int4")
    if quantize_conv and None not in widths:
        raise InputError("MatMulNBits has no convolution: use --quantize-conv with --preset int8")
    return chosen
