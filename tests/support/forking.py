"""Running pytest or quantbench in a process forked with torch already imported, which saves seconds a run."""

import multiprocessing
import os
import runpy
import sys
from functools import cache

import cpuinfo

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "scipy.special", "rich.table"])
_cpu_info = cache(cpuinfo.get_cpu_info)


def run_pytest(arguments, cwd, environment, log):
    return run_module(["pytest", *arguments], cwd, environment, log)


def run_module(words, cwd, environment, log):
    """The exit code of `python -m WORDS`. The output goes to `log`."""
    process = _CONTEXT.Process(target=_main, args=(list(map(str, words)), cwd, environment, log, _cpu_info()))
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


def _main(words, cwd, environment, log, cpu_info):
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv = words
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    cpuinfo.get_cpu_info = lambda: cpu_info
    runpy.run_module(words[0], run_name="__main__")
