"""One projection's tensors as a layout sees them, and what a layout says about them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from quantbench.checkpoints.quantization.per_module import contradiction, unsupported
from quantbench.checkpoints.safetensors_file import TensorInfo
from quantbench.checkpoints.store import Store
from quantbench.errors import InputError
from quantbench.formats.linear import Part
from quantbench.formats.schemes import Scheme

FLOATS = ("BF16", "F16", "F32")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")


@dataclass(frozen=True)
class Stored:
    """What the headers say of a projection, and how to load it."""

    scheme: Scheme
    shape: tuple[int, int]  # N, K
    load: Callable[[], Part]
    doubt: Callable[[], str | None] = lambda: None  # reads tensors, and says if they can be read in two ways
    untimed: str = ""  # a step of this layer that the suite leaves out, as a sentence
    activations: str | None = None  # as in Part


@dataclass(frozen=True)
class Module:
    """Tensors are named by suffix: ".qweight" is `<name>.qweight`."""

    name: str
    store: Store
    origin: str
    model_type: str
    expert: int | None = None  # set where the tensors hold all experts, along their first axis

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.store.tensors

    def within_fused_experts(self) -> "Module | None":
        """`experts.3.down_proj` as entry 3 of `experts.down_proj`."""
        if match := _ONE_EXPERT.fullmatch(self.name):
            return replace(self, name=f"{match[1]}.{match[3]}", expert=int(match[2]))
        return None

    def info(self, suffix: str) -> TensorInfo:
        if not self.has(suffix):
            raise self.contradiction(f"has no tensor {suffix.lstrip('._')}")
        return self.store.tensors[self.name + suffix]

    def expect(self, suffix: str, dtypes: Sequence[str], *shapes: Sequence[int | None]) -> tuple[int, ...]:
        """The tensor's shape, which must be one of `shapes`. None stands for any length."""
        info = self.info(suffix)
        if info.dtype not in dtypes or not any(_fits(info.shape, shape) for shape in shapes):
            wanted = str(list(shapes[0])).replace("None", "any")
            found = f"{info.dtype} {list(info.shape)}"
            raise self.contradiction(f"stores {suffix.lstrip('._')} as {found}, not as {dtypes[0]} {wanted}")
        if self.expert is not None and self.expert >= info.shape[0]:
            raise self.error(f"has {info.shape[0]} experts: there is no expert {self.expert}")
        return info.shape

    def load(self, suffix: str) -> Tensor:
        return self.store.load(self.name + suffix, self.expert)

    def load_finite(self, suffix: str) -> Tensor:
        """float32"""
        values = self.load(suffix).float()
        self.require_finite(suffix, bool(values.isfinite().all()))
        return values

    def require_finite(self, suffix: str, is_finite: bool) -> None:
        if not is_finite:
            raise self.error(f"has NaN or infinity in {suffix.lstrip('._')}: download or export the checkpoint again")

    def contradiction(self, what: str) -> InputError:
        return self.error(str(contradiction(what)))

    def unsupported(self, what: str) -> InputError:
        return self.error(str(unsupported(what)))

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {self.name} {message}")


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        length > 0 and wanted in (None, length) for length, wanted in zip(shape, pattern, strict=True)
    )
