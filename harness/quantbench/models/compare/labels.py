"""The labels of arms, as users spell them."""

import re
from collections.abc import Collection, Sequence

from quantbench.errors import InputError

_FLOAT_LABEL = re.compile(r"(?i)(.*[\W_])?(bf16|fp?16|fp?32|b?float(16|32)?|base(line)?)")
_QUANTIZED_LABEL = re.compile(r"(?i)fp[48]|int[48]|q\d|awq|gptq")


def is_float_label(label: str) -> bool:
    return bool(_FLOAT_LABEL.fullmatch(label)) and not _QUANTIZED_LABEL.search(label)


def find_label(spelling: str, labels: Collection[str]) -> str | None:
    """In another letter case too, if that is not ambiguous."""
    alike = [label for label in dict.fromkeys(labels) if label.casefold() == spelling.strip().casefold()]
    return spelling if spelling in labels else alike[0] if len(alike) == 1 else None


def labelled_values(option: str, given: Sequence[str], labels: Collection[str], notes: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        # Either side may hold an equals sign of its own.
        cuts = [(text[: match.start()], text[match.end() :].strip()) for match in re.finditer("=", text)]
        if not cuts or not cuts[-1][0].strip() or not cuts[-1][1]:
            raise InputError(f"{option} cannot be {text!r}: write it as LABEL=VALUE")
        label, value = next(((found, rest) for name, rest in cuts if (found := find_label(name, labels))), (None, ""))
        if label is None:
            notes.append(
                f"{option} for {cuts[0][0]!r} is not used: that label is unknown; there are {', '.join(labels)}"
            )
        elif pairs.setdefault(label, value) != value:
            raise InputError(f"{option} gives {label} both {pairs[label]} and {value}: keep one")
    return pairs
