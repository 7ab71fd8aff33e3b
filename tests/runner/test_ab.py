"""`quantbench ab`. The planted changes are tenfold sleeps, so no verdict depends on the machine's speed."""

import json
import re
import shutil

import numpy as np
import pytest
from scipy import stats

from quantbench import InputError
from quantbench.checkpoints.model import bare_source, open_model
from quantbench.kernels.registry import Declaration
from quantbench.runner.ab.intervals import DecisionRule, estimate_ratio
from quantbench.runner.ab.pairing import Pairing
from quantbench.runner.ab.sides import resolve_sides
from quantbench.runner.cases.matrix import Selection, list_cases
from support.repositories import commit_all, git
from support.samples import ROOT, TINY_LLAMA, write_json

KERNELS = """
import time, torch, quantbench
from tuning import PAUSES, WRONG, REFUSED

assert open("tuning.py").read().endswith(f"{WRONG}, {REFUSED}"), "a relative path led to the other side"

@quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32)
def mine(layer):
    weight = layer.dequantize()

    def call(x):
        if len(x) == REFUSED:
            raise quantbench.Unsupported("not this M")
        time.sleep(PAUSES.get(len(x), 0.002))
        return x @ weight.T * (1.01 if len(x) == WRONG else 1)

    return call
"""


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "tuning.py").write_text("PAUSES, WRONG, REFUSED = {2: 0.02}, 0, 5")
    commit_all(folder)
    return folder


@pytest.fixture
def ab(command, tmp_path):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    selection = [f"--model={model}", "--shape=mlp_down", "--format=int4", "--hot", "--least-effect=50%"]
    return lambda folder, *arguments: command("-m", "quantbench", "ab", *arguments, *selection, cwd=folder)


def test_the_interval_is_yuens():
    sample = np.random.default_rng(0).standard_t(3, 30) * 0.05
    estimate = estimate_ratio(sample)
    # Against a sample with no scatter, scipy's two-sample form is the one-sample interval.
    expected = stats.ttest_ind(sample, np.linspace(0, 1e-12, 30), equal_var=False, trim=0.2).confidence_interval()
    assert np.log([estimate.low, estimate.high]) == pytest.approx(list(expected))


def test_an_alarm_needs_more_evidence_among_more_cases():
    sample = np.log(1.08) + np.linspace(-0.1, 0.1, 30)
    assert [DecisionRule(cases, 0.05).leaning(sample) for cases in (1, 300)] == ["slower", "inconclusive"]


@pytest.mark.parametrize(
    ("rounds", "noise", "outcome"),
    [
        ([1.0], 0.02, "same"),
        ([1.03], 0.005, "same"),
        ([1.0], 0.5, "inconclusive"),
        ([1.1], 0.02, "inconclusive"),
        ([1.1, 1.1], 0.02, "slower"),
        ([0.9, 0.9], 0.02, "faster"),
        ([1.3, 1.0], 0.002, "inconclusive"),
    ],
)
def test_a_change_needs_the_least_effect_and_two_rounds(rounds, noise, outcome):
    random = np.random.default_rng(0)
    assert (
        DecisionRule(24, 0.05).verdict([random.normal(np.log(ratio), noise, 40) for ratio in rounds]).outcome == outcome
    )


def test_kernels_are_paired_by_name_or_as_the_only_ones_left():
    def pairing(base, head):
        return Pairing(*([kernel(name) for name in side] for side in (base, head)))

    def kernel(name):
        return Declaration(name, ("int4",), ("cpu",))

    assert [pairing("ab", "ac").rival(kernel(name), "cpu", "int4").name for name in "ac"] == ["a", "b"]
    assert pairing("ab", "acd").rival(kernel("c"), "cpu", "int4") is None
    assert pairing("a", "").gone(["cpu"]) == ["a (int4)"]


def test_every_verdict_on_a_working_tree_that_is_left_as_it_was(ab, repository, tmp_path):
    (repository / "tuning.py").write_text("PAUSES, WRONG, REFUSED = {1: 0.02}, 3, 4")
    before = git(repository, "status", "--porcelain", "--ignored"), git(repository, "diff")
    outcome = ab(
        repository, "HEAD", "--kernel-file=kernels.py", "--batch=1,2,3,4,5,6", f"--save={tmp_path / 'ab.json'}"
    )
    assert outcome.code == 1
    rows = [line.split() for line in outcome.output.splitlines() if line.startswith("cpu-tiny")][:6]
    verdicts = [(row[0].split("-")[4], row[-1]) for row in rows]
    assert verdicts == [
        ("M3", "wrong"),
        ("M4", "lost"),
        ("M1", "slower"),
        ("M2", "faster"),
        ("M6", "same"),
        ("M5", "new"),
    ]
    assert "is wrong in working tree: wrong result before timing" in outcome.output
    assert "One decode step" not in outcome.output  # its one kernel was wrong
    assert (git(repository, "status", "--porcelain", "--ignored"), git(repository, "diff")) == before

    saved = json.loads((tmp_path / "ab.json").read_text())
    assert sorted(saved["failures"].values()) == ["lost", "wrong"]
    assert [record["extra_info"]["verdict"]["outcome"] for record in saved["benchmarks"]] == [
        "slower",
        "faster",
        "same",
    ]
    assert str(tmp_path) not in json.dumps(saved)


@pytest.mark.slow
def test_other_arithmetic_is_never_called_plain_faster(ab, repository, command, tmp_path):
    (repository / "slow.py").write_text(KERNELS.replace("0.002", "0.02"))
    (repository / "bf16.py").write_text(
        KERNELS.replace("float32", "bfloat16").replace("x @ weight.T", "(x.float() @ weight.T).bfloat16()")
    )
    outcome = ab(repository, "slow.py", "bf16.py", "--batch=1", f"--save={tmp_path / 'ab.json'}")
    comment = command("-m", "quantbench", "report", "--markdown", tmp_path / "ab.json").output
    for text in (outcome.output, comment):
        assert "mine has other arithmetic: dtype float32 in the base and bfloat16 in the head" in text
        assert text.count("faster with other arithmetic") == 2
        assert not re.search(r"\d faster(?! with)", text)
    assert "One decode step" in outcome.output
    assert "base: slow.py at no known commit" in comment


@pytest.mark.slow
def test_changed_registers_are_listed_without_a_gpu(ab, command, tmp_path):
    source = (
        (ROOT / "tests" / "support" / "planted_triton.py")
        .read_text()
        .replace("assert torch.cuda.get_device_capa", "# ")
    )
    (tmp_path / "old.py").write_text(source)
    (tmp_path / "new.py").write_text(source.replace('"REGISTERS", "48"', '"REGISTERS", "32"'))
    outcome = ab(tmp_path, "old.py", "new.py", "-m", "sm120", "-k", "spills", "--batch=8", "--save=ab.json")
    assert re.search(r"planted_spills +matmul +48 to 32", outcome.output), outcome.output
    comment = command("-m", "quantbench", "report", "--markdown", tmp_path / "ab.json").output
    assert "| planted_spills | matmul | 48 to 32 |" in comment


def test_two_unchanged_files_pass_with_json_alone_on_stdout(ab, repository):
    (repository / "renamed.py").write_text(KERNELS.replace("mine", "renamed"))
    outcome = ab(repository, "kernels.py", "renamed.py", "--batch=1", "--json")
    assert outcome.code == 0, outcome.output
    result = json.loads(outcome.output[outcome.output.index("{") :])  # after the progress on stderr
    (case,), (step,) = result["cases"], result["steps"]
    assert (case["outcome"], step["base_seconds"]) == ("same", pytest.approx(3 * case["base_seconds"]))


def test_a_revision_of_quantbench_runs_its_own_formats_and_kernels(ab, tmp_path):
    package = tmp_path / "clone" / "harness" / "quantbench"
    shutil.copytree(ROOT / "harness" / "quantbench", package, ignore=shutil.ignore_patterns("__pycache__"))
    commit_all(tmp_path / "clone")
    # Were the reference to decode with this too, the fault would cancel out.
    with (package / "formats" / "int4.py").open("a") as source:
        source.write("\nright = Int4Weight.decode\nInt4Weight.decode = lambda self: right(self) * 1.01\n")
    outcome = ab(tmp_path / "clone", "HEAD", "--batch=1", "-k", "decode_matmul")
    assert outcome.code == 1
    assert "torch_decode_matmul is wrong in working tree" in outcome.output
    assert "the output is 1.01 times the reference" in outcome.output
    assert "and in HEAD" not in outcome.output


def test_a_revision_that_would_import_the_working_tree_is_refused(ab, repository):
    (repository / "lib").mkdir()
    (repository / "lib" / "elsewhere.py").touch()
    (repository / "kernels.py").write_text(
        f"import sys\nsys.path.append({str(repository / 'lib')!r})\nimport elsewhere\n{KERNELS}"
    )
    commit_all(repository)
    assert "imports elsewhere from the working tree" in ab(repository, "HEAD", "--kernel-file=kernels.py").error_line()


def test_a_selected_case_that_is_gone_from_head_fails(ab, repository):
    second = '\n@quantbench.kernel(formats=["int4"], targets=["cpu"])\ndef other(layer): ...\n'
    (repository / "two.py").write_text(KERNELS + second)
    outcome = ab(repository, "two.py", "kernels.py", "--batch=1", "--save=ab.json")
    assert "the base has 1 selected case that HEAD cannot run" in outcome.error_line()
    saved = json.loads((repository / "ab.json").read_text())
    assert list(saved["failures"]) == ["test_linear[cpu-tiny-tp2-mlp_down-M1-int4-other]"]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--allow-unchecked", "-kmine"])
def test_a_removal_that_is_allowed_or_not_selected_passes(ab, repository, option):
    (repository / "two.py").write_text(KERNELS + KERNELS.replace("mine", "other"))
    assert ab(repository, "two.py", "kernels.py", "--batch=1", option).code == 0


@pytest.mark.parametrize(
    ("head", "gone"),
    [
        ({"a": "int4 int8", "b": "int4"}, []),
        ({"a": "int4", "b": "int4"}, ["int8-a"]),
        ({"a": "int4 int8", "renamed": "int4"}, []),
        ({"a": "int4 int8", "c": "int4", "d": "int4"}, ["int4-b"]),
        ({"a": "int4:g32 int8", "b": "int4"}, ["int4-a"]),
    ],
)
def test_a_case_is_gone_when_nothing_on_head_is_set_against_it(head, gone):
    def cases(kernels):
        return list_cases(Selection([open_model(bare_source("256x256"))], kernels, ["cpu"], batches=[1]))

    sides = ({"a": "int4 int8", "b": "int4"}, head)
    pairing = Pairing(*([Declaration(k, tuple(v.split()), ("cpu",)) for k, v in side.items()] for side in sides))
    found = pairing.gone_cases(cases(pairing.of_either_side()), cases(pairing.head))
    assert [case.id.partition("-M1-")[2] for case in found] == gone
    assert {case.kernel for case in found} <= set(pairing.dropped())


def test_a_match_that_compared_nothing_is_never_green(ab, repository):
    outcome = ab(repository, "kernels.py", "kernels.py", "-m", "sm120")
    assert (outcome.code, "nothing of sm120 was compared" in outcome.error_line()) == (1, True)


@pytest.mark.parametrize(
    ("given", "files", "message"),
    [
        ("no-such-branch", [], "is no revision"),
        ("--all", [], "is no revision"),
        ("none.py", [], "no kernel file"),
        ("HEAD", [], "name their file with --kernel-file"),
        ("HEAD", ["untracked.py"], "commit the file"),
        ("HEAD", ["kernels.py", "typo.py"], "neither side has"),
    ],
)
def test_a_side_that_is_not_there_is_refused(repository, tmp_path, monkeypatch, given, files, message):
    monkeypatch.chdir(repository)
    with pytest.raises(InputError, match=message):
        resolve_sides(given, None, [repository / name for name in files], tmp_path / "scratch")
