"""What takes a GPU's place for `quantbench.cuda_kernel`: one notes the compiler's figures, one runs the PTX."""

import math
from functools import cache

from torch import Tensor

from quantbench.errors import KernelFault, Unsupported
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.kernels.nvrtc.launch import CudaLaunch
from quantbench.operations.operation import Tiling
from quantbench.simulator.compiler_figures import Figures, Launch, faults
from quantbench.simulator.ptx_launches import PtxLaunches
from quantbench.simulator.triton_launches import largest_tensor, read_usage, tensor_core_instructions

_RESERVED_SHARED_BYTES = 1024  # from sm90 on, the binary counts the driver's own among the function's
_REGISTERS_OF_A_BLOCK = 2**16
_MOST_TOKENS, _COLUMN_RANGE, _DEPTH = 64, (16, 256), 256


class _AbsentGpu:
    """From its creation on, every CUDA launch in this process comes to it."""

    def __init__(self, target: str) -> None:
        self._target = target
        self.seen: list[CudaLaunch] = []
        CudaKernel.launcher = self

    def architecture(self) -> str:
        if not self._target.startswith("sm"):
            raise Unsupported(f"CUDA C++ does not compile for {self._target}")
        return self._target

    def run(self, launch: CudaLaunch) -> None:
        self.seen.append(launch)

    def _figures(self, launch: CudaLaunch) -> Figures:
        registers, spills, static, mma = _usage(launch.binary, self._target)
        threads = math.prod(launch.block)
        if math.ceil(registers / 8) * 8 * math.ceil(threads / 32) * 32 > _REGISTERS_OF_A_BLOCK:  # as they are allotted
            raise KernelFault(
                f"{launch.name} has {registers} registers for each of {threads} threads, and a block has "
                f"{_REGISTERS_OF_A_BLOCK} in all: use fewer threads, or give it __launch_bounds__({threads})"
            )
        return Figures(launch.name, registers, spills, static + launch.shared_bytes, mma)


class CudaRecorder(_AbsentGpu):
    def launches(self, output: object) -> list[Launch]:
        """Of the call that gave `output`."""
        shape = output.shape if isinstance(output, Tensor) and output.ndim > 1 else (1, 1)
        return [
            Launch(self._figures(launch), _tiling(launch, shape[0], shape[-1]), largest_tensor(launch.arguments), {})
            for launch in self.seen
        ]


class CudaExecutor(_AbsentGpu):
    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.ptx = PtxLaunches()

    def run(self, launch: CudaLaunch) -> None:
        if found := faults([self._figures(launch)], self._target, None):  # a GPU would refuse the launch
            raise KernelFault(found[0])
        code, sizes = (launch.binary.ptx, launch.binary.entry), (launch.grid, launch.block)
        self.ptx.run(*code, *sizes, launch.arguments, launch.shared_bytes, launch.cluster)


@cache
def _usage(binary: Binary, target: str) -> tuple[int, int, int, str]:
    registers, spills, static = read_usage(binary.cubin, binary.entry)
    if int(target[2:]) >= 90:
        static = max(0, static - _RESERVED_SHARED_BYTES)
    body = binary.ptx.partition(f".entry {binary.entry}(")[2].partition(".entry ")[0]
    return registers, spills, static, tensor_core_instructions(body)


def _tiling(launch: CudaLaunch, rows: int, columns: int) -> Tiling:
    """A guess, since C++ names no tile: the grid's longest side is taken to cut the output's columns."""
    share = 1 << (math.ceil(columns / max(launch.grid)) - 1).bit_length()
    return Tiling(min(rows, _MOST_TOKENS), min(max(share, _COLUMN_RANGE[0]), _COLUMN_RANGE[1]), _DEPTH)
