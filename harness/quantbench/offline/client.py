"""Asking the worker processes to compile and to interpret."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from quantbench.cases.matrix import Case
from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.offline.figures import Figures
from quantbench.offline.shapes import SmallShape

TIMEOUT_SECONDS = 300
_LOG_TAIL = 2000


@cache
def triton_version() -> str:
    # From the module, since the distribution has other names in ROCm builds of torch.
    try:
        return import_module("triton").__version__
    except ImportError:
        raise InputError("Triton is not installed, so nothing can be compiled or interpreted: install it") from None


class Worker:
    """Started on first use, and again after it has died."""

    def __init__(self, kernel_files: Sequence[Path], interpret: bool) -> None:
        self._command = [sys.executable, "-P", "-m", f"{__package__}.worker", *map(str, kernel_files)]
        # The package's own folder, for a checkout that was never installed.
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        self._variables = {"PYTHONPATH": path, "TRITON_INTERPRET": str(int(interpret)), "CUDA_VISIBLE_DEVICES": ""}
        self._process: subprocess.Popen[str] | None = None
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 - closed in close()

    def ask(self, **request: Any) -> dict[str, Any]:
        triton_version()
        self._log.truncate(0)
        self._process = process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._variables,
            text=True,
        )
        assert process.stdin
        assert process.stdout
        print(json.dumps(request), file=process.stdin, flush=True)
        is_ready = select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
        if not (line := is_ready and process.stdout.readline()):
            self._stop()
            how = f"died with status {process.returncode}" if is_ready else f"gave no answer in {TIMEOUT_SECONDS} s"
            raise KernelFault(f"the process that ran {request['kernel']} {how}\n{self._printed()}")
        reply = json.loads(line)
        if "skip" in reply:
            raise Unsupported(reply["skip"])
        if "fail" in reply:
            raise KernelFault(f"{reply['fail']}\n{self._printed()}".strip())
        return reply

    def close(self) -> None:
        self._stop()
        self._log.close()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read()[-_LOG_TAIL:]


class Offline:
    def __init__(self, kernel_files: Sequence[Path]) -> None:
        self._compiler, self._interpreter = Worker(kernel_files, False), Worker(kernel_files, True)

    def compile(self, case: Case) -> list[Figures]:
        """Each distinct launch of one call, compiled for the case's target."""
        problem = case.problem
        reply = self._compiler.ask(
            kernel=case.kernel.name,
            target=case.target,
            model=problem.model.source,
            site=problem.model.sites.index(problem.site),
            format=problem.request,
            world=problem.world,
            rows=case.rows,
        )
        return [Figures(*launch) for launch in reply["launches"]]

    def interpret(self, kernel: str, target: str, request: str, shape: SmallShape) -> float:
        """The relative L2 error, after the same checks as a timed case."""
        return self._interpreter.ask(kernel=kernel, target=target, format=request, **asdict(shape))["rel_error"]

    def close(self) -> None:
        self._compiler.close()
        self._interpreter.close()
