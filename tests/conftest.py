import os
import subprocess
import sys
from dataclasses import dataclass
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, settings

from support.forking import run_pytest
from support.samples import ROOT, TINY_LLAMA, write_json

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only a missing GPU may skip a test in CI: {report.longrepr}"
    return report


@dataclass
class Outcome:
    code: int
    output: str

    def error_line(self):
        """The run was refused, in one line and with no traceback."""
        lines = [line for line in self.output.splitlines() if line.startswith("ERROR")]
        assert self.code != 0, self.output
        assert "Traceback" not in self.output
        assert "INTERNALERROR" not in self.output
        assert len(lines) == 1, self.output
        return lines[0]


def users_environment():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "harness"), "COLUMNS": "120", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PYTEST_XDIST_WORKER", None)  # it would switch timing off
    environment.pop("CI", None)  # a planted test may skip on purpose
    return environment | {"PYTEST_ADDOPTS": "-o verbosity_quantbench=1"}  # every table and failure


@pytest.fixture(scope="session")
def command():
    """Run Python in a new process that sees no GPU, as a user would from `cwd`."""

    def run(*arguments, cwd=ROOT, typed="", **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=users_environment() | variables,
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        return Outcome(done.returncode, done.stdout)

    return run


@pytest.fixture(scope="session")
def outcomes_of(tmp_path_factory):
    """Run the checks that need no GPU. -> {case: (outcome, message)}, the run, and the folder that it saves in"""

    def run(*arguments, file="bench/test_triton.py"):
        folder = tmp_path_factory.mktemp("simulated")
        places = [f"--benchmark-storage={folder}", f"--failures={folder}", f"--junitxml={folder / 'junit.xml'}"]
        code = run_pytest([file, *places, *arguments], ROOT, users_environment(), folder / "log")
        outcomes = {
            case.get("name"): (case[0].tag, case[0].get("message")) if len(case) else ("passed", "")
            for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
        }
        return outcomes, Outcome(code, (folder / "log").read_text()), folder

    return run


@pytest.fixture
def card():
    """The simulated GPU that this process takes for a real one."""
    from sitecustomize import CARD

    CARD.reset()
    return CARD


@pytest.fixture
def suite(command, tmp_path):
    """Run the kernel cases briefly, with baselines under tmp_path. A tiny model is the default."""
    tiny = write_json(tmp_path / "tiny.json", TINY_LLAMA)

    def run(*arguments, models=(tiny,), **variables):
        fixed = ["-p", "no:cacheprovider", "--benchmark-max-time=0.01", f"--benchmark-storage={tmp_path / 'baselines'}"]
        fixed.append(f"--failures={tmp_path / 'failures'}")
        chosen = [f"--model={model}" for model in models]
        arguments = ["bench/test_kernels.py", *fixed, *chosen, *arguments]
        if {"PYTHONPATH", "typed"} & variables.keys():  # these take effect as Python starts
            return command("-m", "pytest", *arguments, **variables)
        code = run_pytest(arguments, ROOT, users_environment() | variables, tmp_path / "output.log")
        return Outcome(code, (tmp_path / "output.log").read_text())

    return run
