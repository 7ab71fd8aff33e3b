"""What an operation must provide. docs/how-it-works/extending.md says how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from quantbench.checkpoints.architectures.decoder import DEFAULT_MODEL
from quantbench.checkpoints.model import Model
from quantbench.errors import InputError
from quantbench.operations.inputs import FEW_ROWS, Draw, Kind, stamp
from quantbench.operations.options import Option, OptionValues
from quantbench.operations.probe import Probe
from quantbench.operations.trial import LARGEST_DECODE_BATCH, Arithmetic, Inputs, Trial


@dataclass(frozen=True)
class Problem:
    """One rank's operands in one format: what all kernels and batch sizes of a case have in common."""

    operation: "Operation"
    model: Model
    world: int
    site: Any  # one of the operation's `sites`
    request: str  # the format as asked for, such as "int4" or "fp8:block"
    options: OptionValues = ()
    batch: int | None = None  # where the operands grow with M. A case sets it

    def option(self, option: Option) -> int:
        return dict(self.options).get(option.name, option.default)

    @property
    def option_words(self) -> list[str]:
        """For a case's id."""
        return [option.word_for(value) for option in self.operation.options if (value := self.option(option))]

    @property
    def format(self) -> str:
        return self.request.partition(":")[0]

    @cached_property
    def settings(self) -> str:
        """The request, with every setting that it comes to."""
        try:
            return ":".join(dict.fromkeys(f"{self.request}:{self.operation.scheme(self)}".split(":")))
        except InputError:  # the format does not fit
            return self.request

    def refusal(self) -> str | None:
        """Why it cannot be measured, if it cannot."""
        try:
            self.operation.require_problem(self)
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class SmallProblem:
    """A small size with ragged edges, which real shapes lack."""

    label: str  # in the case's id
    model: str  # for `open_model`. Its first site is taken
    batch: int
    request: str | None = None  # None: the case's own
    is_for_any_batch: bool = False  # then several M that compile to the same launch share one check
    options: OptionValues = ()
    world: int = 1


@dataclass(frozen=True)
class Tiling:
    """The most that one program of a launch covers at a time."""

    rows: int  # of the inputs
    columns: int  # of the output
    depth: int  # terms of a sum


class Operands(ABC):
    """What stays the same from call to call, such as a layer's weights, on the CPU."""

    # True if a row's answer stays the same when rows are repeated. Prefill then needs a reference of only a few.
    can_repeat_rows = False
    # What a failure calls those two kinds of draw.
    massive_input = "values in the thousands"
    padded_input = "a row of zeros"

    def distinct_rows(self, kind: Kind, rows: int) -> int:
        """Of an input of so many. The reference is costly, and one input with no repeats shows any mix-up of rows."""
        if not self.can_repeat_rows:
            return rows
        return min(rows, LARGEST_DECODE_BATCH if kind in ("plain", "outliers") else FEW_ROWS)

    @property
    @abstractmethod
    def stored_bytes(self) -> int:
        """Of one copy. A call must read them all, unless `bytes_read` says otherwise."""

    @property
    @abstractmethod
    def bits_per_weight(self) -> float: ...

    @abstractmethod
    def copy(self, device: torch.device, number: int) -> object:
        """What a kernel's function is given, in memory of its own. Copies differ, so none can serve for another."""

    @abstractmethod
    def shifted(self, output: Tensor, steps: int) -> Tensor:
        """From one copy's output, that of the copy whose number is `steps` higher. `steps` may be negative."""

    @abstractmethod
    def draw(self, draw: Draw, arithmetic: Arithmetic) -> Inputs: ...

    @abstractmethod
    def trials(self, inputs: Sequence[Inputs], arithmetic: Arithmetic) -> list[Trial]:
        """The float64 reference and the limits. It takes many inputs at once, so that it can decode once for all."""

    @abstractmethod
    def bytes_and_flop(self, rows: int, dtype: torch.dtype) -> tuple[int, int]:
        """Of one call, with its inputs and output."""

    def bytes_read(self, rows: int) -> int:
        """Of the operands, by one timed call."""
        return self.stored_bytes

    @property
    def bytes_between_reads(self) -> int:
        """The least that timed calls read of one copy before any of it again. The number of copies follows."""
        return self.stored_bytes

    def variations(self, timed: Inputs) -> list[Inputs]:
        """More inputs for cold calls to take in turn. They keep the first tensor of `timed`, and are as much work."""
        return []

    def require_room(self, device: torch.device) -> None:  # noqa: B027 - most always fit
        """Raise Unsupported if the copies cannot fit in its memory."""

    @property
    def format_error(self) -> float | None:
        """The relative distance from the float operands, where those are known."""
        return None

    def cast(self, dtype: torch.dtype) -> Self:
        """As a kernel of this dtype gets them."""
        return self

    def stamp(self, inputs: Sequence[Tensor], count: int) -> None:
        """Change the timed inputs by too little to change the right answer. This suits those from `draw_input`."""
        stamp(inputs[0], count)


class Operation(ABC):
    """Lists problems without allocating anything, and loads one when it is asked to."""

    name: str
    formats: tuple[str, ...]
    options: tuple[Option, ...] = ()
    is_sized_by_batch = False  # True gives each M operands of its own, which `Problem.batch` sizes
    probe_model = DEFAULT_MODEL  # `doctor` tries kernels on its first site
    small_problems: tuple[SmallProblem, ...] = ()

    @abstractmethod
    def sites(self, model: Model) -> Sequence[Any]:
        """The places where the model does this. Each has a `name`, a unique `key`, a `shape_class` and its `layers`."""

    @abstractmethod
    def dimensions(self, problem: Problem) -> dict[str, int]:
        """The sizes that name a problem in tables and baselines."""

    @abstractmethod
    def load(self, problem: Problem) -> Operands:
        """Rank 0's."""

    def require_request(self, request: str) -> None:
        """Raise InputError unless it names one of the formats, or a variant of one."""
        if request not in self.formats:
            raise InputError(f"unknown format {request!r}: choose from {', '.join(self.formats)}")

    def requests(self, site: Any, asked: Sequence[str]) -> Sequence[str]:
        """The formats that a site is measured in. `asked` is --format, which may be empty."""
        return [request for request in asked or self.formats if request.partition(":")[0] in self.formats]

    def is_opt_in(self, site: Any) -> bool:
        """Whether a site has cases only where --shape names it, or in a whole decode step."""
        return False

    def step_requests(self, site: Any) -> Sequence[str]:
        """The format that an engine would use, for a site that a whole step needs and the options give none."""
        return []

    def require_models(self, models: Sequence[Model], asked: Sequence[str]) -> None:  # noqa: B027 - most need nothing
        """Raise InputError if these cannot be measured together in the formats that were asked for."""

    def require_problem(self, problem: Problem) -> None:  # noqa: B027 - most take any
        """Raise InputError if the format cannot take this site or this split."""

    def scheme(self, problem: Problem) -> str:
        """The format with every setting."""
        return problem.request

    def synthetic_request(self, problem: Problem) -> str:
        """The request that gives synthetic operands the same format."""
        return problem.request

    def rows(self, problem: Problem, batch: int) -> int:
        """Of the inputs."""
        return batch

    def calls_per_step(self, problem: Problem, batch: int) -> float:
        return len(problem.site.layers)

    def is_prefill(self, batch: int) -> bool:
        """Where each row brings operands of its own, they are requests that decode, however many there are."""
        return batch > LARGEST_DECODE_BATCH and not self.is_sized_by_batch

    def is_estimate(self, problem: Problem) -> bool:
        """Whether the rows and the calls follow from an assumed routing."""
        return False

    def is_small(self, problem: Problem) -> bool:
        """Whether the slow kernels run without being asked for."""
        return True

    def tiled_problems(self, problems: Sequence[Problem], rows: int, tiling: Tiling) -> list[list[SmallProblem]]:
        """Small problems that cross a launch's tiles. Of each inner list, the first that the kernel takes is run."""
        return []

    def probes(self, problem: Problem) -> Sequence[Probe]:
        """The untimed checks that follow a kernel's first case. operations/common_probes.py has some for any."""
        return ()

    def probe_scope(self, problem: Problem) -> Hashable:
        """Problems that agree in this share one run of each probe."""
        return replace(problem, batch=None)

    def layers_by_site(self, model: Model) -> dict[str, int]:
        """All that a whole decode step sums over."""
        return {site.key: len(site.layers) for site in self.sites(model)}
