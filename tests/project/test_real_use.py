"""The slow tests: a published model, the package as it is installed, and the manual's commands."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from typer.main import get_command

from quantbench.cli import app
from quantbench.formats.schemes import FORMATS
from support.fake_server import fake_server
from support.forking import run_module
from support.manual import PAGES
from support.manual_commands import SMOL, is_run, shortened, write_readers_files
from support.samples import ROOT

pytestmark = pytest.mark.slow


def test_smollm2_is_saved_and_compared_in_all_eight_formats(suite, tmp_path):
    saving = suite("--batch=1,16", "--benchmark-save=first", models=[SMOL])
    assert saving.code == 0, saving.output
    (path,) = tmp_path.glob("baselines/*/0001_first.json")
    results = [record["extra_info"] for record in json.loads(path.read_text())["benchmarks"]]
    assert {result["format"] for result in results} == set(FORMATS)
    assert {r["scheme"] for r in results if r["format"] == "paro_int4" and r["K"] == 576} == {"paro_int4:g64:r64"}
    assert "incomplete" not in saving.output

    # The limit is one that no machine's noise reaches: this tests the comparing, not the speed.
    selection = "--batch=1,16", "--shape=attn_out", "--format=int4,mxfp4"
    selected = [one for one in results if one["shape"] == "attn_out" and one["format"] in ("int4", "mxfp4")]
    comparing = suite(*selection, "--benchmark-compare", "--benchmark-compare-fail=median:60", models=[SMOL])
    assert comparing.code == 0, comparing.output
    assert f"{len(selected)} compared, 0 slower" in comparing.output


def install(requirement, site):
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement], check=True)
    return site


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder that it is installed in."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(built).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"quantbench"}
    return install(built, folder / "site")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_in_an_empty_folder(command, wheel, tmp_path, source):
    site = wheel if source == "wheel" else install(f"git+{ROOT.as_uri()}", tmp_path / "site")
    empty = tmp_path / "empty"
    empty.mkdir()

    arguments = "run", "--shape=attn_out", "--batch=1", "--format=mxfp4", "--benchmark-save=first"
    outcome = command(site / "bin" / "quantbench", *arguments, cwd=empty, PYTHONPATH=str(site))
    assert outcome.code == 0, outcome.output
    assert f"rootdir: {site / 'quantbench' / 'bundled'}" in outcome.output
    assert list(empty.glob("baselines/*/0001_first.json"))
    assert "--kernel-file" not in command("-m", "pytest", "--help", cwd=empty, PYTHONPATH=str(site)).output


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a clone of the working tree would hold, with the reader's own files committed on top."""
    folder = tmp_path_factory.mktemp("clone")
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    write_readers_files(folder)
    for step in ("init --initial-branch=main", "add .", "commit --message=clone", "tag v1", "tag v2"):
        git(folder, *step.split())
    return folder


@pytest.fixture
def type_in(clone, tmp_path):
    """Run a command in the clone, with the package that is in `site`. -> its output"""

    def run(words, site):
        log = tmp_path / "output.log"
        environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        for name in ("PYTEST_XDIST_WORKER", "PYTHONDONTWRITEBYTECODE"):  # one stops all timing, and the other is slow
            environment.pop(name, None)
        if words[0] in ("pytest", "quantbench"):
            code = run_module(words, clone, environment, log)
        else:
            with log.open("w") as output:
                code = subprocess.run(words, cwd=clone, env=environment, stdout=output, stderr=output).returncode
        assert code == 0, f"{' '.join(words)}\n{log.read_text()}"
        return log.read_text()

    yield run
    git(clone, "reset", "--hard")
    git(clone, "clean", "-dfx", "--exclude=__pycache__")


@pytest.mark.parametrize("page", [name for name, page in PAGES.items() if any(map(is_run, page.commands))])
def test_the_manuals_commands_run(page, type_in, clone, wheel):
    """In a page's order: `quantbench` from the wheel, and the others from a fresh clone.

    They are not run at full size. manual_commands.py lists what is added to each, and those that are left out.
    """
    with fake_server() as server:
        for command in filter(is_run, PAGES[page].commands):
            type_in(shortened(command, server.url), wheel if command.startswith("quantbench") else clone / "harness")


def subcommands(command, words):
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from subcommands(subcommand, [*words, name])


@pytest.mark.parametrize("source", ["wheel", "clone"])
def test_every_command_has_help(source, type_in, clone, wheel):
    for words in subcommands(get_command(app), ["quantbench"]):
        assert "usage:" in type_in([*words, "--help"], wheel if source == "wheel" else clone / "harness").lower()
    if source == "clone":
        assert "--kernel-file" in type_in(["pytest", "--help"], clone / "harness")
