"""The page and the pull-request comment, from the stored sample of a real run with edited times."""

import copy
import csv
import io
import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from quantbench.phrases import duration
from support.samples import ROOT, write_json

SAMPLES = ROOT / "fixtures" / "runs"
RUN = json.loads((SAMPLES / "format1.json").read_text())
NAMES = [record["name"] for record in RUN["benchmarks"]]
HOSTILE = "</svg><script>alert(1)</script> $x^$ | *"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Saves the sample as the run of that day, with its last case slower by `factor`."""
    monkeypatch.chdir(tmp_path)

    def save(day, factor=1, failures=None, **info):
        run = copy.deepcopy(RUN) | {"datetime": f"2026-01-{day:02}", "failures": failures or {}}
        for name in ("min", "max", "mean", "median"):
            run["benchmarks"][-1]["stats"][name] *= factor
        run["benchmarks"] = [entry for entry in run["benchmarks"] if entry["name"] not in run["failures"]]
        for record in run["benchmarks"]:
            record["extra_info"] |= info
        (tmp_path / "saved").mkdir(exist_ok=True)
        return write_json(tmp_path / "saved" / f"{day:04}_night.json", run)

    return save


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_the_page_has_every_chart_fetches_nothing_and_keeps_names_as_text(night, tmp_path):
    for day, factor in enumerate([1, 1, 3], 1):
        night(day, factor, kernel=HOSTILE, model=HOSTILE, site=HOSTILE, format_error=0.1)
    outcome = report("--html=page.html", "saved", SAMPLES / "serving1.json")
    assert (outcome.exit_code, outcome.stdout) == (0, "wrote page.html\n")
    page = Page(tmp_path / "page.html")
    for title in (
        "Time against M",
        "bandwidth ceiling",
        "by shape class",
        "Format error against speed",
        "1 regression",
    ):
        assert title in page.text
    assert "Serving, against" in page.text
    assert (page.tags.count("svg"), "script" in page.tags, HOSTILE in page.text) == (6, False, True)
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_without_float_weights_the_page_invents_no_format_error(night, tmp_path):
    assert report(night(1, format_error=None), "--html").exit_code == 0
    text = Page(tmp_path / "report.html").text
    assert ("Format size against speed" in text, "Format error against speed" in text) == (True, False)
    assert "nothing was compared" in text


def test_the_comment_puts_the_worst_first_whatever_the_order_of_the_files(night):
    lines = report("--markdown", night(2, 3, {NAMES[0]: "failed"}), night(1)).stdout.splitlines()
    assert lines[0].startswith("### Kernels: 1 failed, 1 slower")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[4:6]]
    assert [(row[0], row[3]) for row in rows] == [("failed", "-"), ("slower", "3.00x")]
    assert rows[1][1] in NAMES[-1]


def test_a_case_that_has_since_failed_shows_no_old_time(night):
    rows = list(csv.DictReader(io.StringIO(report("--csv", night(1), night(2, 1, {NAMES[0]: "failed"})).stdout)))
    assert [(row["seconds"], row["outcome"]) for row in rows if row["name"] == NAMES[0]] == [("", "failed")]
    assert len(rows) == len(NAMES)


def test_a_later_run_of_other_cases_hides_no_failure_and_no_slowdown(night):
    other = write_json(night(3), RUN | {"datetime": "2026-01-03", "benchmarks": RUN["benchmarks"][1:-1]})
    assert report("--markdown", night(1), night(2, 3, {NAMES[0]: "failed"}), other).stdout.startswith(
        "### Kernels: 1 failed, 1 slower"
    )
    mended = report("--markdown", night(2, 3, {NAMES[0]: "failed"}), night(4)).stdout
    assert [line.partition(",")[0] for line in mended.splitlines() if "failed" in line] == ["- torch_int4 is left out"]


def test_hot_and_cold_times_are_never_added_up(night):
    cold, both = report(night(1)).stdout, report(night(1), night(2, cache="hot")).stdout
    assert both.count(cold[cold.index("One decode step") : cold.index("Kernels:")].strip()) == 2


def test_bad_input_leaves_the_old_page(night, tmp_path):
    (tmp_path / "report.html").write_text("old")
    (tmp_path / "empty").mkdir()
    for given, message in [
        (night(1, M="many", K=None, variant=None, format=None), "not a finite number"),
        ("empty", "no saved run"),
    ]:
        outcome = report("--html", given)
        assert (outcome.exit_code, outcome.stderr.count("\n"), message in outcome.stderr) == (2, 1, True)
    assert (tmp_path / "report.html").read_text() == "old"


def test_a_damaged_file_in_the_history_is_named_and_passed_over(night, tmp_path):
    night(1)
    (tmp_path / "saved" / "history").mkdir()
    (tmp_path / "saved" / "history" / "0001_cut.json").write_text('{"quantbench_format": 1, "bench')
    outcome = report("--markdown", "saved")
    assert (outcome.exit_code, "left out of the history" in outcome.stdout) == (0, True)


def test_the_comment_says_where_and_against_what_and_pings_nobody(night):
    live = ["@octocat", "#12", "https://example.invalid/a_b", "www.example.invalid", "GH-7"]
    paths = night(1, device=" ".join(live)), night(2, 3, device=" ".join(live))
    for path, commit in zip(paths, ("a" * 40, "b" * 40), strict=True):
        write_json(path, json.loads(path.read_text()) | {"commit_info": {"id": commit, "dirty": False}})
    comment = report("--markdown", *paths).stdout
    assert all(said in comment for said in ("commit aaaaaaa", "commit bbbbbbb", *(f"`{word}`" for word in live)))
    base = duration(RUN["benchmarks"][-1]["stats"]["median"])
    assert comment.splitlines()[4].endswith(f"| {base} |")


def test_a_speed_up_over_float32_alone_is_not_called_one_over_dense(night):
    def table(dtype):
        return report(night(1, format="dense", dtype=dtype)).stdout

    assert ("no 16-bit dense kernel was timed" in table("float32"), "fp32:" in table("bfloat16")) == (True, False)
