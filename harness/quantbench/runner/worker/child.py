"""The worker's end of the pipe: it answers one request at a time. Imports no torch."""

import faulthandler
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from quantbench.errors import KernelFault, Unsupported, is_refusal
from quantbench.runner.worker.compilers import reporting_compilation
from quantbench.runner.worker.messages import ERRORS, Reply, Request, as_line, validated

PACKAGE = Path(__file__).parents[2]
STACKS = "QUANTBENCH_STACKS"  # the descriptor that a dying worker writes its stack to, and a compiling one touches
LAST_FRAMES = 4

Settings = TypeVar("Settings")


class Worker:
    def handle(self, request: Request[Self, Reply]) -> Reply:
        return request.run(self)


def serve(make_worker: Callable[[Settings], Worker], settings_type: type[Settings]) -> None:
    """A kernel prints to the log, and reads nothing."""
    stacks = int(os.environ[STACKS])
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    with suppress(OSError):  # when memory runs out, the system is to end this process and not pytest's
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _, settings = json.loads(sys.argv[1])
    worker = make_worker(validated(settings_type, settings))
    request_types: dict[str, type[Request]] = {kind.__name__: kind for kind in Request.__subclasses__()}
    gc.freeze()  # what was imported stays
    gc.enable()
    for name, content in map(json.loads, requests):
        try:
            with reporting_compilation(partial(os.utime, stacks)):
                line = as_line(worker.handle(validated(request_types[name], content)))
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            line = as_line(_as_one_of_ours(error))
        print(line, file=replies, flush=True)


def _as_one_of_ours(error: BaseException) -> Exception:
    if kind := next((kind for kind in ERRORS.values() if isinstance(error, kind)), None):
        return kind(str(error) or "unsupported")
    if is_refusal(error):
        return Unsupported(str(error))
    if type(error).__name__ == "BdbQuit":
        return KernelFault("the kernel stopped at a breakpoint, and a worker has no terminal: add --in-process")
    return KernelFault(describe_error(error))


def describe_error(error: BaseException) -> str:
    """With the last of the kernel's own frames."""
    frames = [frame for frame in traceback.format_tb(error.__traceback__) if is_kernels_frame(frame)]
    shown = frames[-LAST_FRAMES:] or traceback.format_tb(error.__traceback__)[-LAST_FRAMES:]
    return f"{type(error).__name__}: {error}\n{''.join([*shown, *getattr(error, '__notes__', ())])}".rstrip()


def is_kernels_frame(frame: str) -> bool:
    """A line of a traceback that is not the harness's own."""
    if f'"{PACKAGE}/kernels/' in frame:
        return "/kernels/registry.py" not in frame and "/kernels/nvrtc/" not in frame
    return not any(place in frame for place in (f'"{PACKAGE}/', '"<frozen ', "/contextlib.py", "/threading.py"))
