"""Launches of Triton and Gluon on the simulated GPU, and what the compiler made of them.

The launch goes through Triton's own path up to the compiler, so constants, warps, stages and alignment hints are those
that a device would get.
"""

import math
import random
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch
import triton
from triton.compiler import ASTSource
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from quantbench.errors import KernelFault, first_line
from quantbench.operations.operation import Tiling
from quantbench.simulator.compiler_figures import SHARED_LIMITS, Figures, Launch
from quantbench.simulator.counting import open_counts
from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.triton_arguments import triton_launch

_PTX_MMA = re.compile(r"\b(?:mma\.sync|mma\.sp|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)[\w.:]*")
_AMD_MMA = re.compile(r"\bv_(?:wmma|mfma)\w*")
_DOT = re.compile(r"tt\.dot(_scaled)? .*? : tensor<([\dx]+)x\D.* -> tensor<([\dx]+)x\D")
_TENSOR = re.compile(r"tensor<((?:\d+x)+)")
_DEEPEST = 1024
_DROPPED_BY_THE_TUNER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@dataclass(frozen=True)
class Preference:
    """There is nothing to time, so an autotuned kernel gets the config nearest to `settings`, or a random one."""

    seed: int = 0
    settings: Mapping[str, str] = field(default_factory=dict)
    first_choices: dict[Autotuner, dict] = field(default_factory=dict)  # what each tuner's cache would hold on a device

    def rank(self, config: Mapping[str, str]) -> float:
        unlike = sum(config.get(name) != value for name, value in self.settings.items())
        return unlike + random.Random(f"{self.seed} {config}").random()


class TritonLauncher:
    """From its creation on, every launch in this process is compiled, noted and sent to the simulated GPU."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self.preference = Preference()
        self.launches: list[Launch] = []
        self.dropped: list[str] = []  # why, for each autotune config that a device would pass over
        self._gpu, self._target = gpu, gpu.target
        self._known: dict[str, tuple[Figures, Tiling]] = {}
        self._config: dict[str, str] = {}  # of the launch in hand
        run, tune, digest = JITFunction.run, Autotuner.run, ASTSource.hash
        # Triton's cache ignores a file's path, so a fault would name whichever copy of it was compiled first.
        ASTSource.hash = lambda source: sha256(
            f"{digest(source)}{source.fn.fn.__code__.co_filename}".encode()
        ).hexdigest()

        def launch(function: JITFunction, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
            compiled = run(function, *arguments, grid=grid, warmup=True, **options)
            if compiled.hash not in self._known:
                tiling = read_tiling(compiled.asm["ttir" if "ttir" in compiled.asm else "ttgir"])  # Gluon starts there
                self._known[compiled.hash] = read_figures(compiled), tiling
            largest = largest_tensor((*arguments, *options.values()))
            self.launches.append(Launch(*self._known[compiled.hash], largest, self._config))
            if gpu.is_executing and not (warmup or self._config):
                self._require_fit(self.launches[-1])
                named = {name: options[name] for name in function.arg_names if name in options}
                (bound := function.signature.bind(*arguments, **named)).apply_defaults()
                self._send(compiled, grid, bound.arguments)
            return compiled

        def try_config(tuner: Autotuner, *arguments: Any, config: Any, **options: Any) -> list[float]:
            # Which one a device would pick is not known, so every one that it could pick is kept.
            self._config = settings_of(config)
            try:
                if config.pre_hook:  # which may set a descriptor's block shape
                    config.pre_hook(tuner.nargs | options | config.all_kwargs())
                tuner.fn.run(*arguments, **options, **config.all_kwargs())
                self._require_fit(self.launches[-1])
            except _DROPPED_BY_THE_TUNER as error:
                self.dropped.append(first_line(error))
                return [math.inf] * 3
            finally:
                self._config = {}
            return [self.preference.rank(settings_of(config))] * 3

        def tune_anew(tuner: Autotuner, *arguments: Any, **options: Any) -> Any:
            """But not in a call that a device would time, since the hooks that tuning runs are no work of that."""
            first_choices = self.preference.first_choices.get(tuner, {})
            known = first_choices if gpu.is_capturing or open_counts else {}
            tuner.cache, tuner.cache_results = dict(known), False
            before = len(self.launches)
            compiled = tune(tuner, *arguments, **options)
            if len(tuner.cache) == len(known):  # it had nothing to choose
                return compiled
            if len(self.launches) == before + 1:
                raise KernelFault(
                    f"no autotune config of {tuner.base_fn.__name__} fits {gpu.target}: {self.dropped[-1]}"
                )
            self.launches.pop()  # the chosen config, which is there already
            self.preference.first_choices[tuner] = tuner.cache | first_choices
            return compiled

        JITFunction.run, Autotuner._bench, Autotuner.run = launch, try_config, tune_anew

    def _send(self, compiled: Any, grid: Any, given: Mapping[str, object]) -> None:
        with self._gpu.keeping_faults():
            launch = triton_launch(compiled, grid, given)
        if all(launch.grid):
            self._gpu.launch(launch)

    def _require_fit(self, launch: Launch) -> None:
        if launch.figures.shared_bytes > SHARED_LIMITS[self._target]:
            self.launches.pop()
            raise OutOfResources(launch.figures.shared_bytes, SHARED_LIMITS[self._target], "shared memory")


def settings_of(config: Any) -> dict[str, str]:
    return {name: str(value) for name, value in config.all_kwargs().items()}


def largest_tensor(arguments: Iterable[object]) -> int:
    tensors = (getattr(argument, "base", argument) for argument in arguments)  # descriptors wrap theirs
    return max((tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)), default=0)


def read_tiling(ttir: str) -> Tiling:
    """From the shapes in Triton's IR, whatever the kernel calls its constants. Where in doubt, it errs large."""
    if dots := _DOT.findall(ttir):
        first, second = max((_extents(result)[-2:] for _, _, result in dots), key=math.prod)
        # Several products a step, or packed operands, cover more terms than one operand has columns.
        depth = sum(_extents(left)[-1] * (2 if is_scaled else 1) for is_scaled, left, _ in dots)
        return Tiling(first, max(first, second), min(depth, _DEEPEST))
    largest = max(map(_extents, _TENSOR.findall(ttir)), key=math.prod, default=[1])
    return Tiling(min(largest) if len(largest) > 2 else 1, min(max(largest), _DEEPEST), min(max(largest), _DEEPEST))


def _extents(shape: str) -> list[int]:
    return list(map(int, shape.strip("x").split("x")))


def read_figures(compiled: Any) -> Figures:
    if assembly := compiled.asm.get("amdgcn"):
        registers, spills = (
            _number(rf"\.{name}:\s+(\d+)", assembly) for name in ("vgpr_count", "private_segment_fixed_size")
        )
        mma = " ".join(sorted(set(_AMD_MMA.findall(assembly))))
    else:
        registers, spills, _ = read_usage(compiled.asm["cubin"], compiled.name)
        mma = tensor_core_instructions(compiled.asm["ptx"])
    return Figures(compiled.name, registers, spills, compiled.metadata.shared, mma)


def read_usage(cubin: bytes, function: str) -> tuple[int, int, int]:
    """Registers, bytes of stack, which is where spills go, and bytes of static shared memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = listing.partition(f"Function {function}:")[2].partition("Function ")[0]
    return _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage), _number(r"SHARED:(\d+)", usage)


def tensor_core_instructions(ptx: str) -> str:
    return " ".join(sorted(set(_PTX_MMA.findall(ptx))))


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
