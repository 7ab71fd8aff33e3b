"""Child processes that answer requests, one line of JSON each way, and that never outlive their parent."""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantbench.errors import InputError, KernelFault, Unsupported

Message = dict[str, Any]

_LOG_TAIL = 2000
_PR_SET_PDEATHSIG = 1
_PARENT = "QUANTBENCH_PARENT"
_ERRORS: dict[str, type[Exception]] = {"skip": Unsupported, "fail": KernelFault, "refuse": InputError}


class ChildLost(KernelFault):
    """It died, or gave no answer in time."""


class Child:
    """Runs a module of ours that calls `serve`. Started on first use, and again after it was stopped."""

    def __init__(
        self, name: str, module: str, arguments: Sequence[str] = (), variables: Mapping[str, str] = {}
    ) -> None:
        self.name = name
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        # The package's own folder, for a checkout that was never installed.
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        self._variables = {"PYTHONPATH": path, _PARENT: str(os.getpid()), **variables}
        self._process: subprocess.Popen[str] | None = None
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 - closed in close()

    def send(self, **request: Any) -> None:
        self._log.truncate(0)
        self._process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._variables,
            text=True,
            process_group=0,  # so that a signal reaches whatever a kernel has started, too
        )
        with suppress(BrokenPipeError):  # `receive` says how it died
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def fileno(self) -> int:
        assert self._process
        assert self._process.stdout
        return self._process.stdout.fileno()

    def receive(self, timeout: float) -> Message:
        """Raises what the child's handler raised, or ChildLost."""
        process = self._process
        assert process
        assert process.stdout
        is_ready = select.select([self], [], [], timeout)[0]
        if not (line := is_ready and process.stdout.readline()):
            self.stop()
            how = f"died with status {process.returncode}" if is_ready else f"gave no answer in {timeout:g} s"
            raise ChildLost(f"{self.name} {how}\n{self._printed()}".strip())
        reply = json.loads(line)
        for key, error in _ERRORS.items():
            if key in reply:
                raise error(f"{reply[key]}\n{self._printed() if error is KernelFault else ''}".strip())
        return reply

    def signal(self, number: signal.Signals) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def stop(self) -> None:
        if process := self._process:
            self.signal(signal.SIGKILL)
            self._process = None
            with suppress(BrokenPipeError), process:  # closes the pipes, and waits
                pass

    def close(self) -> None:
        self.stop()
        self._log.close()

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read()[-_LOG_TAIL:]


def receive_all(children: Sequence[Child], timeout: float) -> list[Message]:
    """The first to fail ends the wait, since the others may be waiting for it."""
    replies: dict[Child, Message] = {}
    deadline = time.monotonic() + timeout
    while waiting := [child for child in children if child not in replies]:
        ready = select.select(waiting, [], [], max(0, deadline - time.monotonic()))[0]
        if not ready:
            raise ChildLost(f"{' and '.join(child.name for child in waiting)} gave no answer in {timeout:g} s")
        replies |= {child: child.receive(0) for child in ready}
    return [replies[child] for child in children]


def serve(handle: Callable[[Message], Message]) -> None:
    """The child's side. What a kernel prints goes to stderr, and what it reads is empty."""
    if sys.platform == "linux":  # even if the parent is killed outright while this one hangs or is paused
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[_PARENT]):
        return  # it ended during our imports
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        try:
            reply = handle(json.loads(line))
        except tuple(_ERRORS.values()) as error:
            reply = {key: str(error) or "unsupported" for key, kind in _ERRORS.items() if isinstance(error, kind)}
        print(json.dumps(reply), file=replies, flush=True)
