"""What `quantbench perplexity` found, and the file that it is saved as."""

import math
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import Annotated, Any

from quantbench.files.schema import Bounds, read_as
from quantbench.files.versioned import FileFormat
from quantbench.results.details import ServerInfo

LARGEST_LOSS = 700  # past which exp() is no float


@dataclass(frozen=True)
class ServedPerplexity:
    label: str
    engine: str
    model: str
    server: ServerInfo
    text: str  # its name
    tokenizer: str  # whose
    inputs_sha256: str  # of the windows' token ids, as in a choice
    window_tokens: Annotated[int, Bounds(gt=1)]  # of which the first is not predicted
    window_losses: list[Annotated[float, Bounds(ge=0, le=LARGEST_LOSS)]]  # each window's mean, in nats a token
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.window_losses:
            raise ValueError("it has no windows")

    @property
    def perplexity(self) -> float:
        return math.exp(fmean(self.window_losses))

    @property
    def tokens(self) -> int:
        return len(self.window_losses) * (self.window_tokens - 1)

    def as_stored(self) -> dict[str, Any]:
        totals = {"perplexity": self.perplexity, "tokens": self.tokens}
        return PERPLEXITY_FILE.stamped({"kind": "perplexity", **totals, **asdict(self)})


PERPLEXITY_FILE: FileFormat[ServedPerplexity] = FileFormat(
    partial(read_as, ServedPerplexity), "is a damaged perplexity", "measure it again with `quantbench perplexity`"
)
