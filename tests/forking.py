"""Running pytest in a process that is forked with torch already imported, which saves seconds on every run."""

import multiprocessing
import os
import sys
from functools import cache

import cpuinfo

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "scipy.special", "rich.table"])
_cpu_info = cache(cpuinfo.get_cpu_info)


def run_pytest(arguments, cwd, environment, log):
    """The exit code. The output goes to `log`."""
    process = _CONTEXT.Process(target=_main, args=(list(map(str, arguments)), cwd, environment, log, _cpu_info()))
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


def _main(arguments, cwd, environment, log, cpu_info):
    import pytest

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    cpuinfo.get_cpu_info = lambda: cpu_info
    sys.exit(int(pytest.main(arguments)))
