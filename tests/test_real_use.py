"""The slow tests: a published model, and the package as it is installed."""

import json
import subprocess
import sys
import zipfile

import pytest

from quantbench.formats.schemes import FORMATS
from samples import ROOT

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_is_saved_and_compared_in_all_eight_formats(suite, tmp_path):
    saving = suite("--batch=1,16", "--benchmark-save=first", models=[SMOL])
    assert saving.code == 0, saving.output
    (path,) = tmp_path.glob("baselines/*/0001_first.json")
    results = [record["extra_info"] for record in json.loads(path.read_text())["benchmarks"]]
    assert {result["format"] for result in results} == set(FORMATS)
    assert {r["scheme"] for r in results if r["format"] == "paro_int4" and r["K"] == 576} == {"paro_int4:g64:r64"}
    assert "incomplete" not in saving.output

    # The limit is one that no machine's noise reaches: this tests the comparing, not the speed.
    comparing = suite("--batch=1,16", "--benchmark-compare", "--benchmark-compare-fail=median:60", models=[SMOL])
    assert comparing.code == 0, comparing.output
    assert f"{len(results)} compared, 0 slower" in comparing.output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_in_an_empty_folder(command, tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        top_level = {name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {name for name in top_level if not name.endswith(".dist-info")} == {"quantbench"}
    site, empty = tmp_path / "site", tmp_path / "empty"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement], check=True)
    empty.mkdir()

    arguments = "run", "--shape=attn_out", "--batch=1", "--format=mxfp4", "--benchmark-save=first"
    outcome = command(site / "bin" / "quantbench", *arguments, cwd=empty, PYTHONPATH=str(site))
    assert outcome.code == 0, outcome.output
    assert f"rootdir: {site / 'quantbench' / 'bundled'}" in outcome.output
    assert list(empty.glob("baselines/*/0001_first.json"))
    assert "--kernel-file" not in command("-m", "pytest", "--help", cwd=empty, PYTHONPATH=str(site)).output
