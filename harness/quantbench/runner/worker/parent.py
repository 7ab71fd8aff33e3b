"""Child processes that answer requests, one line of JSON each way, and never outlive their parent. Imports no torch."""

import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from quantbench.errors import CoresBusy, DeviceLost, InputError, InterpreterError, KernelFault, Unsupported, is_refusal
from quantbench.files.cache import stand_ins_for_unwritable_caches
from quantbench.runner.worker.compilers import reporting_compilation

Message = dict[str, Any]

CASE_TIMEOUT = 300.0
MOST_TIMEOUT = 1e6
SETUP_TIMEOUT = 3600.0  # for our own work, such as loading a checkpoint
COMPILE_TIMEOUT = 3600.0  # the most that compiling and tuning add to one request's timeout

_OUR_STEPS = ("start", "set_up", "findings")
_IMPORTING_STEPS = ("declarations", "load")
_LEAST_IMPORT_SECONDS = 60
_PACKAGE = Path(__file__).parents[2]
_STACKS = "QUANTBENCH_STACKS"  # the descriptor that a dying child writes its stack to, and a compiling one touches
_LAST_LINES, _LAST_FRAMES, _MOST_ECHOED = 12, 4, 2**20
_POLL_SECONDS = 0.25
_ERRORS: dict[str, type[Exception]] = {
    "device lost": DeviceLost,
    "interpreter": InterpreterError,
    "cores busy": CoresBusy,
    "skip": Unsupported,
    "fail": KernelFault,
    "refuse": InputError,
}


class ChildLost(KernelFault):
    """It died, or gave no answer in time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # as subprocess gives it; None after a hang


def seconds_for(step: str, case_timeout: float) -> float:
    """Only a kernel's own code is held to --case-timeout."""
    if step in _OUR_STEPS:
        return max(case_timeout, SETUP_TIMEOUT)
    return max(case_timeout, _LEAST_IMPORT_SECONDS) if step in _IMPORTING_STEPS else case_timeout


def require_timeout(option: str, seconds: float) -> float:
    if not 0 < seconds <= MOST_TIMEOUT:
        raise InputError(f"{option} cannot be {seconds:g}: give seconds, above zero and up to {MOST_TIMEOUT:,.0f}")
    return seconds


class Child:
    """Runs a module of ours that calls `serve`. Started on first use, and again after it was stopped.

    With `echo`, what it prints is printed here after each request. Without, only a failure shows it.
    """

    def __init__(
        self, name: str, module: str, settings: Message, variables: Mapping[str, str] = {}, echo: bool = False
    ) -> None:
        self.name = name
        # Unbuffered, or a crash would take the last lines with it.
        self._command = [sys.executable, "-P", "-u", "-m", module, json.dumps(settings)]
        self._variables, self._echo = variables, echo
        self._processes: list[subprocess.Popen[str]] = []  # the watchdog, and the child
        self._log, self._stacks = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115 - see close()
        self._echoed = 0

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def ask(self, timeout: float, **request: Any) -> Message:
        self.send(**request)
        return self.receive(timeout)

    def send(self, **request: Any) -> None:
        if not self.is_running:
            self._start()
        with suppress(BrokenPipeError):  # `receive` says how it died
            print(json.dumps(request), file=self._processes[-1].stdin, flush=True)

    def fileno(self) -> int:
        assert self._processes[-1].stdout
        return self._processes[-1].stdout.fileno()

    def has_exited(self) -> bool:
        return self._processes[-1].poll() is not None

    def last_compiled(self) -> int:
        """A stamp that changes while it compiles or tunes."""
        return os.fstat(self._stacks.fileno()).st_mtime_ns

    def receive(self, timeout: float) -> Message:
        """Raises what the child's handler raised, or ChildLost."""
        try:
            reply = self._reply(timeout)
        except BaseException:  # an interrupt too, since the answer would be taken for the next request's
            self.stop()
            raise
        finally:
            self._echo_output()
        for key, error in _ERRORS.items():
            if key in reply:
                if error is DeviceLost:
                    self.stop()
                is_explained = self._echo or not issubclass(error, KernelFault)
                raise error("\n".join([reply[key], *([] if is_explained else self._last_lines())]))
        return reply

    def forget_output(self) -> None:
        _empty(self._log)
        self._echoed = 0

    def signal(self, number: signal.Signals) -> None:
        """To whatever a kernel has started, too."""
        if self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self._processes[0].pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGKILL)
        while self._processes:
            with suppress(BrokenPipeError), self._processes.pop() as process:  # closes the pipes, and waits
                process.kill()  # it may have left the group

    def close(self) -> None:
        self.stop()
        self._log.close()
        self._stacks.close()

    def _start(self) -> None:
        # The watchdog's pipe closes however this process ends, and it then kills the group that it leads.
        watchdog = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
        self._processes.append(subprocess.Popen(watchdog, stdin=subprocess.PIPE, text=True, process_group=0))
        _empty(self._stacks)
        # The package's own folder, for a checkout that was never installed. Site-packages must not come first.
        own = None if _PACKAGE.parent.name.endswith("-packages") else str(_PACKAGE.parent)
        path = os.pathsep.join(filter(None, [own, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, _STACKS: str(self._stacks.fileno()), **stand_ins_for_unwritable_caches()}
        child = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pass_fds=[self._stacks.fileno()],
            env={**os.environ, **variables, **self._variables},
            text=True,
            process_group=self._processes[0].pid,
        )
        self._processes.append(child)

    def _reply(self, timeout: float) -> Message:
        process = self._processes[-1]
        assert process.stdout
        deadline = _Deadline([self], timeout)
        if not _wait_for([self], deadline):
            process.send_signal(signal.SIGUSR1)  # it then writes its stack, even while C code holds the GIL
            time.sleep(_POLL_SECONDS)
            raise self._lost(deadline.complaint, None)
        if select.select([self], [], [], 0)[0] and (line := process.stdout.readline()).endswith("\n"):
            return json.loads(line)
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)  # for its own status, before we kill what is left
        self.stop()
        raise self._lost(_describe_exit(process.returncode), process.returncode)

    def _lost(self, how: str, status: int | None) -> ChildLost:
        frames = [line for line in _tail(self._stacks, 0) if line.startswith('  File "') and _is_kernels(line)]
        where = ["it was in:", *frames[:_LAST_FRAMES]] if frames else []
        return ChildLost("\n".join([f"{self.name} {how}", *where, *self._last_lines()]), status)

    def _last_lines(self) -> list[str]:
        lines = _tail(self._log, 0)[-_LAST_LINES:]
        return ["its last lines:", *(f"  {line[-300:]}" for line in lines)] if lines else []

    def _echo_output(self) -> None:
        if self._echo and (lines := _tail(self._log, self._echoed)):
            self._echoed = os.fstat(self._log.fileno()).st_size
            print("\n".join(lines), flush=True)


class _Deadline:
    """`timeout` from now, or from when one of the children was last seen to compile."""

    def __init__(self, children: Sequence[Child], timeout: float) -> None:
        self._children, self._timeout = children, timeout
        self._stamps = [child.last_compiled() for child in children]
        self._end = time.monotonic() + timeout
        self._latest_end = self._end + COMPILE_TIMEOUT

    def seconds_left(self) -> float:
        if (stamps := [child.last_compiled() for child in self._children]) != self._stamps:
            self._stamps, self._end = stamps, time.monotonic() + self._timeout
        return min(self._end, self._latest_end) - time.monotonic()

    @property
    def complaint(self) -> str:
        if self._end > self._latest_end:
            return f"was still compiling or tuning after {COMPILE_TIMEOUT:g} s, which is the most for one step"
        return f"gave no answer in {self._timeout:g} s"


def _empty(file: IO[bytes]) -> None:
    file.truncate(0)
    os.lseek(file.fileno(), 0, os.SEEK_SET)  # the child shares this offset, and would write past a hole


def _tail(file: IO[bytes], start: int) -> list[str]:
    start = max(start, os.fstat(file.fileno()).st_size - _MOST_ECHOED)
    return os.pread(file.fileno(), _MOST_ECHOED, start).decode(errors="replace").splitlines()


def _is_kernels(frame: str) -> bool:
    """A line of a traceback that is not the harness's own."""
    if f'"{_PACKAGE}/kernels/' in frame:
        return "/kernels/registry.py" not in frame and "/kernels/nvrtc/" not in frame
    return not any(place in frame for place in (f'"{_PACKAGE}/', '"<frozen ', "/contextlib.py", "/threading.py"))


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"died with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which is how the system ends a process when memory runs out"
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    return f"was killed by {name} ({signal.strsignal(-status)})"


def _wait_for(children: Sequence[Child], deadline: _Deadline) -> list[Child]:
    """Those that have answered or died. The pipe alone does not tell, since a kernel's fork may hold it open."""
    while True:
        ready = select.select(children, [], [], max(0, min(deadline.seconds_left(), _POLL_SECONDS)))[0]
        if (ready := ready or [child for child in children if child.has_exited()]) or deadline.seconds_left() <= 0:
            return ready


def receive_all(children: Sequence[Child], timeout: float) -> list[Message]:
    """The first to fail ends the wait, since the others may be waiting for it."""
    replies: dict[Child, Message] = {}
    deadline = _Deadline(children, timeout)
    while waiting := [child for child in children if child not in replies]:
        if not (ready := _wait_for(waiting, deadline)):
            raise ChildLost(f"{' and '.join(child.name for child in waiting)} {deadline.complaint}")
        replies |= {child: child.receive(0) for child in ready}
    return [replies[child] for child in children]


def describe_error(error: BaseException) -> str:
    """With the last of the kernel's own frames."""
    frames = [frame for frame in traceback.format_tb(error.__traceback__) if _is_kernels(frame)]
    shown = frames[-_LAST_FRAMES:] or traceback.format_tb(error.__traceback__)[-_LAST_FRAMES:]
    return f"{type(error).__name__}: {error}\n{''.join([*shown, *getattr(error, '__notes__', ())])}".rstrip()


def serve(make_handler: Callable[..., Callable[[Message], Message]]) -> None:
    """The child's side. `make_handler` takes the child's settings. A kernel prints to the log, and reads nothing."""
    stacks = int(os.environ[_STACKS])
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    with suppress(OSError):  # when memory runs out, the system is to end this process and not pytest's
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    handle = make_handler(**json.loads(sys.argv[1]))
    for line in requests:
        try:
            with reporting_compilation(partial(os.utime, stacks)):
                reply = handle(json.loads(line))
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            reply = _as_reply(error)
        print(json.dumps(reply), file=replies, flush=True)


def _as_reply(error: BaseException) -> Message:
    if key := next((key for key, kind in _ERRORS.items() if isinstance(error, kind)), None):
        return {key: str(error) or "unsupported"}
    if is_refusal(error):
        return {"skip": str(error)}
    if type(error).__name__ == "BdbQuit":
        return {"fail": "the kernel stopped at a breakpoint, and a worker has no terminal: add --in-process"}
    return {"fail": describe_error(error)}
