"""A worker that goes through the Python of real compilers, each with a fake that sleeps in the place of its work."""

import ctypes
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from quantbench.runner.worker import compilers
from quantbench.runner.worker.child import Worker, serve
from quantbench.runner.worker.messages import Request


def fake_program(folder, seconds):
    path = Path(folder, "fake_compiler")
    path.write_text(f'#!/bin/sh\ncase "$*" in *core.cpp*|-v*) sleep {seconds};; esac\nexit 1\n')
    path.chmod(0o755)
    return path


def our_cpp(folder, seconds):
    from quantbench.kernels.cpp import build

    os.environ["CXX"] = str(fake_program(folder, seconds / 2))  # it is tried with and without OpenMP
    build(Path(folder))


def nvrtc(folder, seconds):
    from quantbench.kernels.nvrtc.compiler import nvrtc_for

    (source := Path(folder, "empty.cu")).write_text("__global__ void empty() {}")
    compiler = nvrtc_for("sm80")
    compiler._library.nvrtcCompileProgram = lambda *_: time.sleep(seconds) or 1
    compiler.compile(source, "empty", [], {})


def torch_extension(folder, seconds):
    from torch.utils import cpp_extension

    cpp_extension._write_ninja_file_and_build_library = lambda *_, **__: time.sleep(seconds)
    cpp_extension.load_inline(f"empty{seconds:.0f}", "", build_directory=folder)


def triton_compiler(folder, seconds):
    import triton
    from triton.backends.compiler import GPUTarget

    triton.compiler.compiler.make_backend = lambda target: time.sleep(seconds)
    triton.compile(f"{folder}/absent.ttir", GPUTarget("cuda", 80, 32))


def triton_tuner(folder, seconds, settings=10):
    import triton

    def fake_bench(call, quantiles):
        time.sleep(seconds / settings)
        return [1.0] * 3

    def kernel(): ...

    configs = [triton.Config({"TILE": tile}) for tile in range(settings)]
    triton.autotune(configs, key=[], do_bench=fake_bench)(triton.jit(kernel)).run()


def hang_while_tuning(folder, seconds):
    triton_tuner(folder, 2000, settings=2)


def hang_after_compiling(folder, seconds):
    try:
        our_cpp(folder, seconds)
    finally:
        ctypes.PyDLL(None).sleep(1000)  # holding the GIL


def hang_without_a_core(folder, seconds):
    subprocess.Popen(["sh", "-c", f"while sleep {seconds}; do kill -CONT {os.getpid()} || exit; done"])
    os.kill(os.getpid(), signal.SIGSTOP)  # by itself, so that it stops in this frame
    time.sleep(1000)


@dataclass(frozen=True)
class Compile(Request):
    work: str
    folder: str
    seconds: float

    def run(self, worker) -> dict:
        start = time.monotonic()
        try:
            globals()[self.work](self.folder, self.seconds)
        except Exception as error:  # a fake compiles nothing
            return {"seconds": time.monotonic() - start, "error": repr(error)}
        return {"seconds": time.monotonic() - start}


if __name__ == "__main__":
    import torch.utils.cpp_extension  # noqa: F401 - so that no request waits for an import
    import triton  # noqa: F401

    compilers._LOOK_SECONDS = 0.05
    serve(lambda _: Worker(), None)
