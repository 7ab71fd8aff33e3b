"""`quantbench report` on serving arms: speed-ups and accuracy. The times and scores here are made up."""

import json
import math

import pytest
from scipy.stats import binomtest

from quantbench.models.compare.scores import Score
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run
from support.samples import write_json
from support.serving_support import column, parsed, printed, refusal

pytest_plugins = ["support.arm_fixtures"]


def served(path, label, e2e_ms, counted=128, **more):
    """`e2e_ms` is by concurrency."""
    info = {"kind": "serving", "label": label, "engine": "vllm", "model": "m", "input_len": 1024, "output_len": 128}
    metrics = {
        level: {"e2e_p50_ms": ms, "tpot_mean_ms": 1, "output_tokens_mean": counted} for level, ms in e2e_ms.items()
    }
    infos = [info | more | {"concurrency": level, "metrics": metrics[level]} for level in e2e_ms]
    write_run(path, Run.of([Record.from_samples(label, [1.0], fields) for fields in infos]))
    return path


def whole_models(path):
    info = {"kind": "model", "method": "torch", "model": "m", "workload": "256 tokens", "accuracy_samples": 255}
    variants = [("int8", 1.0, 1e6, 14.7), ("fp32", 2.0, 4e6, 14.0)]
    infos = [
        info | {"label": label, "is_float": label == "fp32", "size_bytes": size, "accuracy": {"perplexity": perplexity}}
        for label, _, size, perplexity in variants
    ]
    named = zip(variants, infos, strict=True)
    write_run(path, Run.of([Record.from_samples(label, [seconds], fields) for (label, seconds, *_), fields in named]))
    return path


def lm_eval(path, strict, model_name="somebody/else"):
    gsm8k = {"alias": "gsm8k", "sample_len": 1319, "exact_match,strict-match": strict}
    gsm8k |= {"exact_match_stderr,strict-match": "N/A", "exact_match,flexible-extract": 0.9}
    results = {"mmlu": {"acc,none": 0.6}, "law": {"acc,none": 0.5}, "math": {"acc,none": 0.7}, "gsm8k": gsm8k}
    counts = {task: {"original": 9999, "effective": n} for task, n in {"gsm8k": 1319, "law": 50, "math": 70}.items()}
    groups = {"mmlu": ["law", "math"], "gsm8k": []}
    return write_json(
        path, {"results": results, "n-samples": counts, "group_subtasks": groups, "model_name": model_name}
    )


def test_speed_and_accuracy_have_the_same_base(plain):
    given = (plain, "--accuracy=bf16=0.8", "--accuracy", "FP8=78%")
    for options, speedups, differences in [
        ((), [1, 1.5], [None, -0.02]),
        (("--base=fp8",), [1, 1 / 1.5], [None, 0.02]),
    ]:
        assert list(column("speedup", *given, *options).values()) == pytest.approx(speedups)
        assert list(column("accuracy_difference", *given, *options).values()) == pytest.approx(differences)
    assert printed("report", *given).splitlines()[4].split() == [
        "fp8",
        "sglang",
        "7.50*",
        "1000",
        "128",
        "1.50x",
        "78.0%",
        "-2.0",
        "pt",
    ]
    assert "TPOT from plain rows may include prefill: bf16, fp8" in printed("report", *given)


def test_a_missing_accuracy_is_not_made_up(plain):
    text = printed("report", plain, "--accuracy=fp8=0.7", "--accuracy=fp4=0.1")
    assert "FILL IN" in text.splitlines()[3]
    assert ("gsm8k_eval.py --port 8000" in text, "sglang.test.run_eval" in text) == (True, False)
    assert "'fp4' is not used: that label is unknown" in text
    assert column("accuracy_difference", plain, "--accuracy=fp8=0.7") == {"bf16": None, "fp8": None}
    assert "--port 30000 --eval-name gsm8k" in column("accuracy_command", plain)["fp8"]


@pytest.mark.parametrize(("right", "asked"), [(0, 10), (156, 200), (1029, 1319), (5, 5)])
def test_the_interval_is_wilsons(right, asked):
    expected = binomtest(right, asked).proportion_ci(method="wilson")
    assert Score("gsm8k", right / asked, "", samples=asked).interval == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize("asked", [200, 1319, 100_000])
def test_a_difference_is_within_the_interval_when_the_normal_test_says_so(plain, asked):
    options = (plain, f"--accuracy=bf16=0.8@{asked}", f"--accuracy=fp8={round(0.76 * asked)}/{asked}")
    is_within = 1.96 * math.sqrt((0.8 * 0.2 + 0.76 * 0.24) / asked) > 0.04
    assert column("difference_within_interval", *options)["fp8"] is is_within
    assert ("within its 95% interval" in printed("report", *options)) is is_within


def test_each_concurrency_is_compared_with_its_own(tmp_path):
    files = served(tmp_path / "a", "new", {1: 50, 4: 100, 16: 9}), served(tmp_path / "b", "old", {4: 400, 1: 100})
    report = parsed("report", *files, "--base=old")
    assert [(row["label"], row["concurrency"], row["speedup"]) for row in report["rows"]] == [
        *(("old", 1, 1), ("new", 1, 2), ("old", 4, 1), ("new", 4, 4), ("new", 16, None))
    ]
    assert "old was not run at concurrency 16" in report["notes"][0]
    assert "prefill" not in str(report["notes"])


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"input_len": 1000}, "1000 input tokens against 1024"),
        ({"output_len": 64}, "64 output tokens against 128"),
        ({"counted": 24}, "24 output tokens counted against 128"),
    ],
)
def test_other_lengths_are_named_and_get_no_speed_up(tmp_path, change, note):
    files = served(tmp_path / "a", "bf16", {1: 100}), served(tmp_path / "b", "fp8", {1: 10}, failed=3, **change)
    assert column("speedup", *files)["fp8"] is None
    assert all(said in printed("report", *files) for said in (note, "fp8: 3 requests failed"))


def test_a_repeated_label_is_named_and_both_are_kept(tmp_path):
    files = served(tmp_path / "a", "fp8", {1: 100}), served(tmp_path / "b", "fp8", {1: 50})
    assert column("speedup", *files) == {"fp8": 1, "fp8 (2)": 2}
    assert "fp8 is repeated: the one in b" in printed("report", *files)


def test_lm_eval_results(plain, tmp_path):
    by_name, by_model = lm_eval(tmp_path / "bf16.json", 0.8), lm_eval(tmp_path / "results_1.json", 0.75, "fp8")
    files, stray = (plain, by_name, by_model), lm_eval(tmp_path / "a=b.json", 0.1)
    assert column("accuracy", *files, stray) == {"bf16": 0.8, "fp8": 0.75}
    assert "a=b.json is not used" in printed("report", *files, stray)
    assert column("accuracy", *files, f"--accuracy=fp8={stray}")["fp8"] == 0.1
    assert column("accuracy", *files, "--task=gsm8k:flexible-extract")["fp8"] == 0.9
    assert column("accuracy_samples", *files)["fp8"] == 1319
    assert column("accuracy_samples", *files, "--task=mmlu")["fp8"] == 120
    assert "has mmlu, law, math, gsm8k" in refusal("report", *files, "--task=piqa")
    vllm = write_json(tmp_path / "vllm.json", {"accuracy": 0.5, "num_questions": 200})
    assert column("accuracy", plain, f"--accuracy=fp8={vllm}")["fp8"] == 0.5


def test_whole_model_results_are_arms_and_lend_their_accuracy(plain, tmp_path):
    run = whole_models(tmp_path / "run.json")
    assert column("speedup", run) == {"fp32": 1, "int8": 2}
    assert printed("report", run).splitlines()[4].split() == [
        "m",
        "torch",
        "int8",
        "1.00",
        "1000",
        "2.00x",
        "14.7",
        "+5.0%",
    ]
    assert parsed("report", served(tmp_path / "a", "int8", {1: 5}), run)["rows"][0]["accuracy"] == 14.7

    tied = (plain, f"--accuracy=fp8={run}#int8")
    assert column("accuracy_difference", *tied, f"--accuracy=bf16={run}#fp32")["fp8"] == pytest.approx(0.7)
    assert column("accuracy_difference", *tied, "--accuracy=bf16=0.8")["fp8"] is None  # a share and a perplexity
    assert "has int8, fp32: choose one" in refusal("report", plain, f"--accuracy=fp8={run}")


def test_another_models_accuracy_is_never_lent(tmp_path):
    rows = write_json(tmp_path / "rows", [{"label": "int8", "model": "qwen-7b", "e2e_p50_ms": 1}])
    assert parsed("report", rows, whole_models(tmp_path / "run.json"))["rows"][0]["accuracy"] is None


def test_a_missed_budget_and_a_mixed_format_are_named(tmp_path):
    run = json.loads(whole_models(tmp_path / "run.json").read_text())
    missed = {"within_budget": False, "loss": 0.38, "budget": 0.05, "shares": {"float": 0.95, "int8": 0.05}}
    run["benchmarks"][0]["extra_info"] |= missed
    notes = " ".join(parsed("report", write_json(tmp_path / "run.json", run))["notes"])
    assert "38.0% is past the budget of 5.0%" in notes
    assert "95% float, 5% int8" in notes
    assert " int8 (95% float) " in printed("report", tmp_path / "run.json")


@pytest.mark.parametrize(
    "options",
    [
        *(
            f"--accuracy=fp8={value}"
            for value in ("", "nan", "-0.1", "101", "0.7@0", "0.7/200", "300/200", "absent.json")
        ),
        *("--accuracy=fp8", "--accuracy=fp8=0.1 --accuracy=fp8=0.2", "--base=int4", "--plan-row=fp8=fp8/fp8"),
        *("--format=xml", "--json --csv", "absent.json"),
    ],
)
def test_a_bad_option_gets_one_line(plain, options):
    refusal("report", plain, *options.split())


@pytest.mark.parametrize(
    ("base", "other", "header", "cells"),
    [
        ("ppl:16.5", "17.24 ppl", "perplexity", "17.24 +4.5%"),
        ("16.5", "17", "accuracy", "17 +0.5 (+3.0%)"),
        ("78", "76", "accuracy", "76.0% -2.0 pt"),
        ("78.5", "76", "accuracy", "76.0% -2.5 pt"),
        ("0.18", "16.5", "accuracy", "16.5% -1.5 pt"),
        ("ppl:16.5", "17", "accuracy", "17 +0.5 (+3.0%)"),
        ("78.5%", "ppl=17", "accuracy", "17 ppl"),
    ],
)
def test_a_perplexity_is_never_shown_as_a_percentage(plain, base, other, header, cells):
    text = printed("report", plain, f"--accuracy=bf16={base}", f"--accuracy=fp8={other}")
    assert header in text.splitlines()[2]
    assert " ".join(text.splitlines()[4].split()).endswith(f"1.50x {cells}")
    assert ("may be a percentage or a perplexity" in text) == (other == "17")


def test_a_percentage_without_its_sign_is_saved_as_a_share(plain):
    assert column("accuracy", plain, "--accuracy=bf16=78.5") == {"bf16": 0.785, "fp8": None}


def test_replies_that_ended_early_and_uncounted_give_no_speed_up(tmp_path):
    files = served(tmp_path / "a", "bf16", {1: 780}), served(tmp_path / "b", "fp8", {1: 100}, counted=None, short=3)
    assert column("speedup", *files) == {"bf16": 1, "fp8": None}
