"""A command-line option that belongs to one operation, such as --context."""

from dataclasses import dataclass

OptionValues = tuple[tuple[str, int], ...]  # (name, value) of each, with 1 for a flag. One that is off is left out


@dataclass(frozen=True)
class Option:
    """List it in `Operation.options`, and read it with `Problem.option`.

    It then reaches case ids, workers, `profile`, the tables and the stored conditions. `ab` needs a line for it.
    """

    name: str  # "expert_parallel" is --expert-parallel
    word: str  # in a case's id, followed by the number unless this is a flag
    help: str
    most: int | None = None  # None makes it a flag. Otherwise it takes a list of numbers, with cases for each
    default: int = 0

    @property
    def argument(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_flag(self) -> bool:
        return self.most is None

    def word_for(self, value: int) -> str:
        return self.word if self.is_flag else f"{self.word}{value}"

    def argument_for(self, word: str) -> str | None:
        """What puts that word in an id, if it is this option's."""
        if self.is_flag:
            return self.argument if word == self.word else None
        number = word.removeprefix(self.word)
        return f"{self.argument}={number}" if number != word and number.isdecimal() else None
