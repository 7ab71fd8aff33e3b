"""The checks on numbers and lists in options."""

from quantbench.errors import InputError


def require_within(option: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN is within nothing
        raise InputError(f"{option} cannot be {value}: use a number from {lowest:,} to {highest:,}")


def listed(option: str, given: list[str]) -> list[str]:
    """The words of an option that is repeated or has commas."""
    words = ",".join(given).lower().replace(",", " ").split()
    if given and not words:
        raise InputError(f"{option} is empty: give it a value, or leave it out")
    return list(dict.fromkeys(words))
