"""The client's end of the pipe: it starts a worker's process, which never outlives it. Imports no torch."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from quantbench.errors import DeviceLost, InputError, KernelFault
from quantbench.files.cache import stand_ins_for_unwritable_caches
from quantbench.runner.worker.child import LAST_FRAMES, PACKAGE, STACKS, is_kernels_frame
from quantbench.runner.worker.messages import ERRORS, Reply, Request, as_line

CASE_TIMEOUT = 300.0
MOST_TIMEOUT = 1e6
COMPILE_TIMEOUT = 3600.0  # the most that compiling and tuning add to one request's timeout

_LAST_LINES, _MOST_ECHOED = 12, 2**20
_POLL_SECONDS, _STACK_SECONDS = 0.25, 10.0


class WorkerLost(KernelFault):
    """It died, or gave no answer in time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # as subprocess gives it; None after a hang


def require_timeout(option: str, seconds: float) -> float:
    if not 0 < seconds <= MOST_TIMEOUT:
        raise InputError(f"{option} cannot be {seconds:g}: give seconds, above zero and up to {MOST_TIMEOUT:,.0f}")
    return seconds


class WorkerProcess:
    """Runs a module of ours that calls `serve`. Started on first use, and again after it was stopped.

    With `echo`, what it prints is printed here after each request. Without, only a failure shows it.
    """

    def __init__(
        self, name: str, module: str, settings: object, variables: Mapping[str, str] = {}, echo: bool = False
    ) -> None:
        self.name = name
        # Unbuffered, or a crash would take the last lines with it.
        self._command = [sys.executable, "-P", "-u", "-m", str(__package__), module, as_line(settings)]
        self._variables, self._echo = variables, echo
        self._processes: list[subprocess.Popen[str]] = []  # the watchdog, and the child
        self._log, self._stacks = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115 - see close()
        self._echoed = 0

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def start(self) -> None:
        # The watchdog's pipe closes however this process ends, and it then kills the group that it leads.
        watchdog = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
        self._processes.append(subprocess.Popen(watchdog, stdin=subprocess.PIPE, text=True, process_group=0))
        _empty(self._stacks)
        # The package's own folder, for a checkout that was never installed. Site-packages must not come first.
        own = None if PACKAGE.parent.name.endswith("-packages") else str(PACKAGE.parent)
        path = os.pathsep.join(filter(None, [own, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, STACKS: str(self._stacks.fileno()), **stand_ins_for_unwritable_caches()}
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

    def ask(self, request: Request[Any, Reply], timeout: float) -> Reply:
        self.send(request)
        return self.receive(request, timeout)

    def send(self, request: Request) -> None:
        if not self.is_running:
            self.start()
        with suppress(BrokenPipeError):  # `receive` says how it died
            print(as_line(request), file=self._processes[-1].stdin, flush=True)

    def fileno(self) -> int:
        assert self._processes[-1].stdout
        return self._processes[-1].stdout.fileno()

    def has_exited(self) -> bool:
        return self._processes[-1].poll() is not None

    def last_compiled(self) -> int:
        """A stamp that changes while it compiles or tunes."""
        return os.fstat(self._stacks.fileno()).st_mtime_ns

    def receive(self, request: Request[Any, Reply], timeout: float) -> Reply:
        """Raises what the request raised in the worker, or WorkerLost."""
        try:
            name, content = json.loads(self._read_line(max(timeout, request.least_timeout)))
        except BaseException:  # an interrupt too, since the answer would be taken for the next request's
            self.stop()
            raise
        finally:
            self._echo_output()
        if error := ERRORS.get(name):
            if error is DeviceLost:
                self.stop()
            is_explained = self._echo or not issubclass(error, KernelFault)
            raise error("\n".join([content, *([] if is_explained else self._last_lines())]))
        return request.read_reply(content)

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

    def _read_line(self, timeout: float) -> str:
        process = self._processes[-1]
        assert process.stdout
        deadline = _Deadline([self], timeout)
        if not _wait_for([self], deadline):
            self._dump_stack()
            raise self._lost(deadline.complaint, None)
        if select.select([self], [], [], 0)[0] and (line := process.stdout.readline()).endswith("\n"):
            return line
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)  # for its own status, before we kill what is left
        self.stop()
        raise self._lost(_describe_exit(process.returncode), process.returncode)

    def _dump_stack(self) -> None:
        """The child writes it even while C code holds the GIL, but only once it has a core."""
        size, end = os.fstat(self._stacks.fileno()).st_size, time.monotonic() + _STACK_SECONDS
        self._processes[-1].send_signal(signal.SIGUSR1)
        while os.fstat(self._stacks.fileno()).st_size == size and time.monotonic() < end and not self.has_exited():
            time.sleep(_POLL_SECONDS / 10)
        time.sleep(_POLL_SECONDS)  # for the rest of its lines

    def _lost(self, how: str, status: int | None) -> WorkerLost:
        frames = [line for line in _tail(self._stacks, 0) if line.startswith('  File "') and is_kernels_frame(line)]
        where = ["it was in:", *frames[:LAST_FRAMES]] if frames else []
        return WorkerLost("\n".join([f"{self.name} {how}", *where, *self._last_lines()]), status)

    def _last_lines(self) -> list[str]:
        lines = _tail(self._log, 0)[-_LAST_LINES:]
        return ["its last lines:", *(f"  {line[-300:]}" for line in lines)] if lines else []

    def _echo_output(self) -> None:
        if self._echo and (lines := _tail(self._log, self._echoed)):
            self._echoed = os.fstat(self._log.fileno()).st_size
            print("\n".join(lines), flush=True)


class _Deadline:
    """`timeout` from now, or from when one of the children was last seen to compile."""

    def __init__(self, children: Sequence[WorkerProcess], timeout: float) -> None:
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


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"died with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which is how the system ends a process when memory runs out"
    name = {known.value: known.name for known in signal.Signals}.get(-status, f"signal {-status}")
    return f"was killed by {name} ({signal.strsignal(-status)})"


def _wait_for(children: Sequence[WorkerProcess], deadline: _Deadline) -> list[WorkerProcess]:
    """Those that have answered or died. The pipe alone does not tell, since a kernel's fork may hold it open."""
    while True:
        ready = select.select(children, [], [], max(0, min(deadline.seconds_left(), _POLL_SECONDS)))[0]
        if (ready := ready or [child for child in children if child.has_exited()]) or deadline.seconds_left() <= 0:
            return ready


def receive_all(children: Sequence[WorkerProcess], request: Request[Any, Reply], timeout: float) -> list[Reply]:
    """The first to fail ends the wait, since the others may be waiting for it."""
    replies: dict[WorkerProcess, Reply] = {}
    deadline = _Deadline(children, timeout)
    while waiting := [child for child in children if child not in replies]:
        if not (ready := _wait_for(waiting, deadline)):
            raise WorkerLost(f"{' and '.join(child.name for child in waiting)} {deadline.complaint}")
        replies |= {child: child.receive(request, 0) for child in ready}
    return [replies[child] for child in children]
