"""What the simulated GPU says of itself: the figures of its target's usual card."""

from quantbench.kernels.triton.settings import SETTINGS
from quantbench.simulator.compiler_figures import SHARED_LIMITS
from quantbench.simulator.cuda_launches import REGISTERS_OF_A_BLOCK, registers_of_a_block

DEFAULT_SHARED_BYTES = 48 * 1024  # a block may have more only if its function opts in
_L2_MEBIBYTES = {"sm70": 6, "sm80": 40, "sm89": 72, "sm90": 50, "sm100": 126, "sm120": 96}


def device_attributes(target: str) -> dict[int, int]:
    """By their numbers in cudaDeviceAttr, which the driver shares."""
    major, minor = divmod(int(target[2:]), 10)
    threads, blocks, shared_bytes = _of_a_processor(target)
    return {
        **dict(enumerate([1024, 1024, 1024, 64, 2**31 - 1, 65535, 65535], 1)),  # a block's threads; block; grid
        8: DEFAULT_SHARED_BYTES,
        9: 2**16,  # constant memory
        10: 32,  # warp
        12: REGISTERS_OF_A_BLOCK,
        **{13: 2_000_000, 36: 10_000_000, 37: 512},  # two clocks and the bus, which no result depends on
        16: SETTINGS[target].processors,
        20: 0,  # compute mode
        38: _L2_MEBIBYTES[target] * 2**20,
        39: threads,
        41: 1,  # unified addressing
        75: major,
        76: minor,
        81: shared_bytes,
        82: REGISTERS_OF_A_BLOCK,  # of a processor
        95: 1,  # cooperative launches
        97: SHARED_LIMITS[target],
        106: blocks,
        111: shared_bytes - SHARED_LIMITS[target],  # what the driver keeps of each block's
        120: int(major >= 9),  # clusters
    }


def resident_blocks(target: str, threads: int, registers: int, shared_bytes: int) -> int:
    """How many fit on one processor."""
    most_threads, most_blocks, most_shared = _of_a_processor(target)
    by_registers = REGISTERS_OF_A_BLOCK // max(registers_of_a_block(registers, threads), 1)
    by_shared = most_shared // max(shared_bytes + most_shared - SHARED_LIMITS[target], 1)
    return min(most_blocks, most_threads // max(threads, 32), by_registers, by_shared)


def _of_a_processor(target: str) -> tuple[int, int, int]:
    """The most threads, blocks and bytes of shared memory."""
    threads, blocks = (1536, 24) if target in ("sm89", "sm120") else (2048, 32)
    return threads, blocks, SHARED_LIMITS[target] + (0 if target == "sm70" else 1024)
