"""The files that `quantbench report` reads and writes: rows as people save them, and labels that stay text."""

import csv
import io
import json

import pytest
from markdown_it import MarkdownIt

from quantbench.report.rendering import _markdown_code as markdown_code
from quantbench.report.rendering import _markdown_item as markdown_item
from support.samples import write_json
from support.serving_support import ROWS, column, invoke, parsed, printed, refusal

pytest_plugins = ["support.arm_fixtures"]

CSV = "label,engine,e2e_p50_ms,tpot_mean_ms,output_tok_per_s\nfp8,sglang,1000,7.5,128\nbf16,vllm,1500,11.25,85\n"


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n\r\n"),
        "Results of Monday\n\n" + CSV.replace("label,engine,e2e_p50_ms", " Label , ENGINE,E2E p50 (ms)") + ",,,,\n",
        CSV.replace(",", ";").replace(".", ",").replace("1500", "1.500").replace("7,5", "7,500"),
        CSV.replace("1500", "1500 ms"),
        CSV.replace(",", "\t").replace("sglang", "SGLang").replace("1500", "1,500.0"),
        CSV.replace("bf16", CSV.partition("\n")[0] + "\nbf16"),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
        json.dumps({"rows": [{name.upper(): str(value) for name, value in row.items()} for row in ROWS]}),
    ],
)
def test_plain_rows_read_alike_however_they_were_saved(plain, tmp_path, text):
    (tmp_path / "mine").write_bytes(text.encode())
    assert parsed("report", tmp_path / "mine") == parsed("report", plain)


@pytest.mark.parametrize(
    "label", ["a|b", "<img src=x>", "[x](y) *z* `c`", "_a_ b_c", "=1+1", "@x", "-2+3", "a\\", '"q",']
)
def test_a_label_stays_text_in_markdown_and_csv(tmp_path, label):
    rows = write_json(tmp_path / "rows", [{"label": label, "e2e_p50_ms": 1}, {"label": "b\n\x1b[2J", "e2e_p50_ms": 2}])
    options = ("report", rows, f"--accuracy={label}=0.5", "--accuracy=b [2J=0.25")
    tokens = MarkdownIt().enable("table").parse(invoke(*options, "--markdown").stdout)
    pieces = [piece for token in tokens for piece in token.children or ()]
    is_mention = label.startswith("@")  # which only a code span keeps from notifying somebody
    assert {piece.type for piece in pieces} == ({"text", "code_inline"} if is_mention else {"text"})
    assert label in [piece.content for piece in pieces]
    first, second = csv.DictReader(io.StringIO(invoke(*options, "--format=CSV").stdout))
    assert first["label"] == "'" * (label[0] in "=@-") + label
    assert second["accuracy_difference"] == "-0.25"
    assert "\x1b" not in printed(*options)


@pytest.mark.parametrize("text", ["# x", "1. x", "- x", "> x", "```"])
def test_a_note_or_a_command_opens_no_block_of_its_own(text):
    assert MarkdownIt().parse(markdown_item(text))[3].children[0].content == text
    assert [token.content for token in MarkdownIt().parse("\n".join(markdown_code([text])))] == [f"{text}\n"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with a label column"),
        ("[]", "has no rows"),
        ('{"a": 1}', "holds nothing that a report takes"),
        ('[{"label": "a"', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('[{"e2e_p50_ms": 1}]', "row 1 has no label"),
        ("label,e2e\na,1", "line 2: a has no time"),
        *((f'label,e2e_p50_ms\na,"{value}"', "line 2: e2e_p50_ms is") for value in ("0", "-1", "inf", "1,234", "fast")),
        ("label,e2e_p50_ms\na,1,5", "more cells than the header"),
        ("label,e2e_p50_ms,E2E_P50_MS\na,1,2", "two columns"),
        ("label,e2e_p50_ms\n" + "a,1\n" * 2001, "over 2000 rows"),
        ('{"benchmarks": [], "quantbench_format": 99}', "upgrade"),
        ('{"benchmarks": [], "quantbench_format": 1}', "no arm to report"),
        ('{"kind": "plan", "quantbench_format": 4}', "upgrade"),
        ('{"kind": "plan", "quantbench_format": 1}', "damaged plan"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    assert message in refusal("report", tmp_path / "file")


def test_points_between_thousands_are_read_or_refused_but_never_taken_for_decimals(tmp_path):
    def written(text):
        (tmp_path / "rows.csv").write_text(text)
        return tmp_path / "rows.csv"

    assert "2.849 may mean 2849" in refusal("report", written("label;e2e_p50_ms\nllama 3.1;2.849\nb;505"))
    for cell, expected in (("46,8", 2849), ("46.8", 2.849)):
        for delimiter in ";\t":
            rows = written(f"label;e2e_p50_ms;tpot_mean_ms\na;2.849 ms;{cell}".replace(";", delimiter))
            assert column("e2e_p50_ms", rows) == {"a": expected}


@pytest.mark.parametrize(
    "text",
    [
        "label;e2e_p50_ms;tpot_mean_ms\na;912.345;8.120",
        'label,e2e_p50_ms,gpus\na,912.345,"0,1"',
        "label;e2e_p50_ms;tpot_mean_ms;gpus\na;912.345;8.5;0,1",
    ],
)
def test_three_decimals_are_not_taken_for_thousands(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert column("e2e_p50_ms", tmp_path / "rows.csv") == {"a": 912.345}


@pytest.mark.parametrize("summary", ["Total,,2500", "TOTAL:,,2500", "Average,,1250", "Grand total (2 runs),,"])
def test_a_summary_row_is_no_arm(tmp_path, summary):
    (tmp_path / "rows.csv").write_text(CSV + summary + "\ntotal-fp8,,900")
    assert set(column("speedup", tmp_path / "rows.csv")) == {"bf16", "fp8", "total-fp8"}
    assert "line 4 is left out" in printed("report", tmp_path / "rows.csv")
