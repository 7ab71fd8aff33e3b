"""Small pieces of the sentences that are printed."""

from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def blend(label: str, shares: Mapping[str, float]) -> str:
    """A row that is named for one format also names the others that hold its weights: "nvfp4 (97% fp8)"."""
    others = [f"{share:.0%} {printable(name)}" for name, share in shares.items() if name != label and share >= 0.005]
    return f"{label} ({', '.join(others)})" if others else label


def figure(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def percent(fraction: float) -> str:
    """With no more digits than it has: "5%", "0.25%"."""
    return f"{fraction * 100:g}%"


def setting_words(params: Mapping[str, Any]) -> list[str]:
    return [f"{name}:{value}" for name, value in params.items()]


def allowances(activations: str | None, accumulate: str | None, zero_points: str | None, overlaps: bool) -> str:
    """To follow a kernel's name in every table: what it declares beyond its dtype and the usual quantizers."""
    words = [f"accumulate {accumulate}"] if accumulate not in (None, "float32") else []
    if zero_points == "premultiplied":
        words.append("premultiplied zeros")
    if ":" in str(activations).partition("/")[2]:
        words.append(str(activations))
    if overlaps:
        words.append("overlaps")
    return f" ({', '.join(words)})" if words else ""
