"""Sending launches to the PTX executor: CUDA's always, and Triton's where its interpreter cannot run them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.simulator.ptx import Allocation, UndefinedResult, execute
from quantbench.simulator.triton_arguments import triton_launch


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
        blocks, block, arguments, names, cluster, find = triton_launch(compiled, grid, given)
        if all(blocks):
            ptx, shared = compiled.asm["ptx"], compiled.metadata.shared
            self.run(ptx, compiled.name, blocks, block, arguments, shared, cluster, names, find)


def _is_within(spoiled: Allocation, output: Tensor) -> bool:
    return output.is_contiguous() and 0 <= spoiled.start - output.data_ptr() <= output.nbytes - spoiled.size
