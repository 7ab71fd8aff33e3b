"""Recording a kernel's Triton launches, and compiling each for a target that need not be present.

The launch goes through Triton's own path up to the compiler, so constants, warps, stages and alignment hints are those
that a device would get.
"""

import re
import subprocess
import tempfile
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from quantbench.offline.figures import Figures

_PTX_MMA = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)[\w.:]*")
_AMD_MMA = re.compile(r"\bv_(?:wmma|mfma)\w*")


class AbsentDevice:
    """Stands in for Triton's driver. It names a target, and can launch nothing."""

    def __init__(self, target: str) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        is_amd = self._target.startswith("gfx")
        return GPUTarget("hip", self._target, 32) if is_amd else GPUTarget("cuda", int(self._target[2:]), 32)

    def get_current_device(self) -> str:
        return self._target  # Triton keeps compiled kernels apart by this

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


class Recorder:
    """From its creation on, every launch in this process is compiled and noted, and none is run."""

    def __init__(self) -> None:
        self.launches: list[Figures] = []
        self._known: dict[str, Figures] = {}
        run = JITFunction.run

        def compile_only(function: JITFunction, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
            compiled = run(function, *arguments, grid=grid, warmup=True, **options)
            if compiled.hash not in self._known:
                self._known[compiled.hash] = read_figures(compiled)
            self.launches.append(self._known[compiled.hash])
            return compiled

        def try_config(tuner: Autotuner, *arguments: Any, config: Any, **options: Any) -> list[float]:
            # Which one a device would pick is not known, so every one must be sound.
            tuner.fn.run(*arguments, **options, **config.all_kwargs())
            return [0.0] * 3

        def forget_choices(tuner: Autotuner, *arguments: Any, **options: Any) -> Any:
            tuner.cache, tuner.cache_results = {}, False
            return tune(tuner, *arguments, **options)

        tune = Autotuner.run
        JITFunction.run, Autotuner._bench, Autotuner.run = compile_only, try_config, forget_choices


def read_figures(compiled: Any) -> Figures:
    if assembly := compiled.asm.get("amdgcn"):
        registers, spills = (
            _number(rf"\.{name}:\s+(\d+)", assembly) for name in ("vgpr_count", "private_segment_fixed_size")
        )
        instructions = _AMD_MMA.findall(assembly)
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        instructions = _PTX_MMA.findall(compiled.asm["ptx"])
    return Figures(compiled.name, registers, spills, compiled.metadata.shared, " ".join(sorted(set(instructions))))


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
