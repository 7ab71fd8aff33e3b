"""Seeing from a worker's Python stack that it is compiling or tuning, and so has not hung."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

# Modules and functions below which no kernel can hang, by the start of their full names.
_COMPILERS = (
    "cutlass.base_dsl.compiler.",  # CuTe DSL
    "flashinfer.jit.",
    "quantbench.kernels.nvrtc.compiler.compile",
    "quantbench.kernels.cpp.",
    "quantbench.simulator.ptx.",  # which ends an endless loop itself
    "tilelang.engine.",
    "torch._dynamo.convert_frame._compile",
    "torch.cuda._utils._nvrtc_compile",
    "torch.utils.cpp_extension.",
    "triton.compiler.compiler.compile",
    "triton.runtime.build.",
)
# A tuner calls one of these for each setting. They run the kernel, which may hang, so only a new call is progress.
_TUNING_STEPS = ("_bench", "_profile_single_kernel", "try_config")
_TUNERS = ("triton.runtime.autotuner", "flashinfer.autotuner", "tensorrt_llm._torch.autotuner", "quantbench.simulator")
# Most timed steps are over before the first look.
_LOOK_SECONDS = 0.5


@contextmanager
def reporting_compilation(report: Callable[[], object]) -> Iterator[None]:
    """Calls `report` again and again while this thread is compiling or tuning."""
    watched, is_done = threading.get_ident(), threading.Event()

    def watch() -> None:
        last_step = None
        while not is_done.wait(_LOOK_SECONDS):
            is_compiling, step = _look_at(sys._current_frames()[watched])
            if is_compiling or (step and step is not last_step):
                report()
            last_step = step

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def _look_at(innermost: FrameType) -> tuple[bool, FrameType | None]:
    """Whether it is inside a compiler, and the tuning step that it is in."""
    is_compiling, step = False, None
    for frame, _ in walk_stack(innermost):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_compiling |= f"{module}.{function}".startswith(_COMPILERS)
        if function in _TUNING_STEPS and module.startswith(_TUNERS):
            step = frame
    return is_compiling, step
