"""Sending launches to the PTX executor: CUDA's always, and Triton's where its interpreter cannot run them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import KernelFault, Unsupported
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.simulator.ptx import Allocation, UndefinedResult, execute

_WARP = 32


class PtxLaunches:
    """A kernel may spoil scratch that nothing reads. So within a case, a spoiled tensor is judged by the output."""

    def __init__(self) -> None:
        self.count, self._is_in_a_case = 0, False
        self._spoiled: list[UndefinedResult] = []

    def run(self, *launch: Any, **options: Any) -> None:
        self.count += 1
        try:
            with torch._C.DisableTorchFunction():  # our own tensors need not pass for a GPU's
                execute(*launch, **options)
        except UndefinedResult as error:
            if not self._is_in_a_case:
                raise
            self._spoiled.append(error)

    def require_defined(self, output: object) -> None:
        for error in self._spoiled:
            if isinstance(output, Tensor) and any(_is_within(spoiled, output) for spoiled in error.spoiled):
                self._spoiled = []
                raise error

    @contextmanager
    def of_a_case(self) -> Iterator[None]:
        self.count, self._spoiled, self._is_in_a_case = 0, [], True
        try:
            yield
        except KernelFault as fault:
            if not self._spoiled:
                raise
            raise KernelFault(f"{fault}\nThis may be the cause:\n{self._spoiled[0]}") from None
        finally:
            self._is_in_a_case = False

    def run_triton(self, compiled: Any, grid: Any, given: Mapping[str, object]) -> None:
        """`given` has every parameter of the function, in order."""
        metadata = compiled.metadata
        if metadata.num_ctas > 1 or metadata.global_scratch_size:
            raise Unsupported("the PTX executor takes neither num_ctas nor descriptors that are made on the device")
        blocks = (*map(int, grid(given) if callable(grid) else grid), 1, 1)[:3]
        passed = dict(_flattened(list(given), list(given.values()), list(compiled.src.signature.values())))
        arguments = [*passed.values(), None, None]  # Triton's two scratch buffers
        if all(blocks):
            block = (_WARP * metadata.num_warps, 1, 1)
            self.run(compiled.asm["ptx"], compiled.name, blocks, block, arguments, metadata.shared, names=list(passed))


def _is_within(spoiled: Allocation, output: Tensor) -> bool:
    return output.is_contiguous() and 0 <= spoiled.start - output.data_ptr() <= output.nbytes - spoiled.size


def _flattened(names: Sequence[str], values: Sequence[Any], kinds: Sequence[Any]) -> Iterator[tuple[str, Argument]]:
    """`kinds` are the types of Triton's signature."""
    for name, value, kind in zip(names, values, kinds, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened([f"{name}[{index}]" for index in range(len(kind))], value, kind)
        elif kind.startswith("tensordesc"):
            raise Unsupported("the PTX executor takes no tensor descriptors")
        elif kind.startswith("*"):
            yield name, np.uint64(value) if isinstance(value, int) else getattr(value, "base", value)
        elif kind == "bf16":
            yield name, np.int16(torch.tensor(value).bfloat16().view(torch.int16).item())
        elif kind != "constexpr":
            letter, bits = kind[0], int(kind.lstrip("iufp"))
            yield name, np.dtype(f"{letter}{max(bits // 8, 1)}").type(value)
