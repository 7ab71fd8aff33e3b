"""What `quantbench choose` recommends, what it refuses, and the file that it saves."""

import json

import pytest

from quantbench.models.choose import pipeline
from quantbench.models.choose.recommendation import recommend
from quantbench.models.choose.result import AccuracyCost, Capacity, Interval, Row
from support.samples import GOLDEN, ROOT, write_json
from support.serving_support import parsed, printed, refusal

pytest_plugins = ["support.choice_fixtures"]
pytestmark = pytest.mark.usefixtures("saved_work")

SAMPLES = ROOT / "fixtures" / "runs"
UNASKED = {"kernel_makers": [], "start": None}  # what a row of an older format gains


def row(name, rise, seconds=None, size=100, fits=True, margin=0.001):
    estimate = Interval(rise, rise - margin, rise + margin)
    source = "float" if name == "bf16" else "rounded"
    cost = AccuracyCost(10, estimate, estimate, 1)
    return Row(name, source, Capacity(size, 4, fits), step_seconds=seconds, cost=cost, within_budget=rise <= 0.05)


@pytest.mark.parametrize(
    ("rows", "chosen", "words"),
    [
        ([row("bf16", 0, 9), row("a", 0.2, 1), row("b", 0.01, 5)], "b", "It is the fastest"),
        ([row("bf16", 0, 9), row("a", 0.04, 5), row("b", 0.01, 5.1)], "b", "b is more accurate"),
        ([row("bf16", 0, 9), row("a", 0.04, 3, margin=0.02), row("b", 0.01, 5)], "a", "or take b"),
        ([row("bf16", 0, 4), row("a", 0.01, 5)], "bf16", "It is the fastest"),
        ([row("bf16", 0, 4), row("a", 0.01, size=50)], "bf16", "a is smaller and also within the budget"),
        ([row("bf16", 0, 1, fits=False), row("a", 0.01, 5)], "a", "It is the fastest"),
        ([row("bf16", 0), row("a", 0.01, size=50), row("b", 0.2, size=25)], "a", "it is the smallest"),
        ([row("bf16", 0, fits=False), row("a", 0.2)], None, "Nothing is within the budget of 5% and fits"),
        ([row("bf16", 0, fits=False), row("a", 0.01, size=50, fits=False)], None, "Even a leaves no room"),
    ],
)
def test_the_recommendation(rows, chosen, words):
    found = recommend(rows, 0.05, "the card")
    assert found.row == chosen
    assert words in found.reason
    assert "the card" in found.reason


def test_it_says_when_nothing_is_within_the_budget_and_shows_no_speed_for_a_target(folder, texts):
    text = printed("choose", folder, *texts, "--target=SM120", "--format=mxfp4", "--budget=0.001%", "--no-mixed")
    assert "Nothing is within the budget of 0.001% but the float model, so serve bf16 on sm120" in text
    assert "step" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget=5"], "percentage"),
        (["--vram=0"], "--vram"),
        (["--batch=0"], "--batch"),
        (["--tp=3"], "cannot"),
        (["--kv=int3"], "unknown KV format"),
        (["--format=int3"], "unknown format"),
        (["--target=sm95"], "there is no target"),
        (["--runs=x.json"], "drop one"),
        (["--text=absent.txt"], "cannot read"),
        (["--text=~no-such-user/text.txt"], "write ~/NAME"),
        (["--checkpoint=absent.gguf"], "cannot read"),
        (["--checkpoint=llama-3.1-8b"], "has no weights"),
        ([f"--checkpoint={GOLDEN / 'ct_int8_w8a8'}"], "ct_int8_w8a8"),
    ],
)
def test_bad_input_is_refused_before_any_work(folder, arguments, words):
    assert words in refusal("choose", folder, "--target=sm90", *arguments)


def test_a_layer_larger_than_memory_is_refused_unless_no_accuracy_is_asked(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "_BYTES_NEEDED", 2**40)
    assert "add --no-accuracy" in refusal("choose", folder, "--target=sm90")
    assert parsed("choose", folder, "--target=sm90", "--no-accuracy")["tokens"] == 0
    assert "is an input" in refusal("choose", folder, "--target=sm90", f"--save={folder / 'config.json'}")


def test_a_saved_choice_is_reported_as_it_was_printed(tiny_config, tmp_path):
    text = printed("choose", tiny_config, "--target=sm89", "--save", tmp_path / "choice.json")
    assert printed("report", tmp_path / "choice.json") == text


def test_a_choice_of_format_1_gives_no_advice_on_a_cache_that_it_never_measured(tmp_path):
    stored = json.loads((SAMPLES / "choice1.json").read_text())
    (choice,) = parsed("report", write_json(tmp_path / "old.json", stored | {"kv": "fp8"}))["choices"]
    assert (choice["rows"], choice["recommendation"]["row"]) == ([UNASKED | row for row in stored["rows"]], None)
    assert "without the cost of its fp8 KV cache" in choice["recommendation"]["reason"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_sample_of_each_format_opens_in_every_output(tmp_path, version):
    sample = SAMPLES / f"choice{version}.json"
    stored = json.loads(sample.read_text())
    newest = stored | {"quantbench_format": 3, "rows": [UNASKED | row for row in stored["rows"]]}
    assert parsed("report", sample)["choices"][0].items() >= newest.items()
    assert len(printed("report", sample, "--csv").splitlines()) == len(stored["rows"]) + 1
    assert "| bf16 |" in printed("report", sample, "--markdown")
    stored["rows"][0]["name"] = stored["recommendation"]["reason"] = "<script>$x"
    printed("report", write_json(tmp_path / "named.json", stored), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "rise in perplexity" in page.partition("<svg")[2]
    assert "<script" not in page
    assert "upgrade" in refusal("report", write_json(tmp_path / "new.json", stored | {"quantbench_format": 4}))
    assert "damaged choice" in refusal("report", write_json(tmp_path / "bad.json", stored | {"budget": "5%"}))
