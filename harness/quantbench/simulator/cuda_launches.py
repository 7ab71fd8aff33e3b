"""Launches of CUDA C++ on the simulated GPU, and what the compiler made of them."""

import math
from collections.abc import Sequence
from functools import cache

from quantbench.errors import KernelFault, Unsupported
from quantbench.kernels.nvrtc.compiler import Binary
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.kernels.nvrtc.launch import CudaLaunch
from quantbench.simulator.compiler_figures import Figures, GridLaunch, faults
from quantbench.simulator.gpu import PtxLaunch, SimulatedGpu
from quantbench.simulator.triton_launches import largest_tensor, read_usage, tensor_core_instructions

REGISTERS_OF_A_BLOCK = 2**16
_RESERVED_SHARED_BYTES = 1024  # from sm90 on, the binary counts the driver's own among the function's


class CudaLauncher:
    """From its creation on, every `quantbench.cuda_kernel` in this process launches through it."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu
        CudaKernel.launcher = self

    def architecture(self) -> str:
        if not self._gpu.target.startswith("sm"):
            raise Unsupported(f"CUDA C++ does not compile for {self._gpu.target}")
        return self._gpu.target

    def run(self, launch: CudaLaunch) -> None:
        target = self._gpu.target
        figures = figures_of(launch.name, launch.binary, launch.block, launch.shared_bytes, target)
        self._gpu.seen.append(GridLaunch(figures, launch.grid, largest_tensor(launch.arguments), "NVRTC"))
        if self._gpu.is_executing and (found := faults([figures], target, None)):  # a GPU would refuse the launch
            raise KernelFault(found[0])
        code, sizes = (launch.binary.ptx, launch.binary.entry), (launch.grid, launch.block)
        self._gpu.launch(
            PtxLaunch(*code, *sizes, launch.arguments, launch.shared_bytes, launch.cluster, overlaps=launch.overlaps)
        )


def figures_of(name: str, binary: Binary, block: Sequence[int], dynamic_bytes: int, target: str) -> Figures:
    """Raises KernelFault if no block has that many registers."""
    registers, spills, static, mma = usage_of(binary, target)
    if registers_of_a_block(registers, threads := math.prod(block)) > REGISTERS_OF_A_BLOCK:
        raise KernelFault(
            f"{name} has {registers} registers for each of {threads} threads, and a block has "
            f"{REGISTERS_OF_A_BLOCK} in all: use fewer threads, or give it __launch_bounds__({threads})"
        )
    return Figures(name, registers, spills, static + dynamic_bytes, mma)


def registers_of_a_block(registers: int, threads: int) -> int:
    """As they are allotted."""
    return math.ceil(registers / 8) * 8 * math.ceil(threads / 32) * 32


@cache
def usage_of(binary: Binary, target: str) -> tuple[int, int, int, str]:
    """Registers, spilled bytes, bytes of static shared memory and tensor-core instructions."""
    registers, spills, static = read_usage(binary.cubin, binary.entry)
    if int(target[2:]) >= 90:
        static = max(0, static - _RESERVED_SHARED_BYTES)
    body = binary.ptx.partition(f".entry {binary.entry}(")[2].partition(".entry ")[0]
    return registers, spills, static, tensor_core_instructions(body)
