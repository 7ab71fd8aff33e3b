"""`quantbench report` takes an arm's capacity from a plan, of any stored version."""

import json

from quantbench.models.compare.inputs import read_inputs
from quantbench.report.plan_table import plan_sheets
from quantbench.report.rendering import as_text
from support.samples import ROOT, TINY_DEEPSEEK_V4, TINY_LLAMA, write_json
from support.serving_support import column, parsed, printed, refusal

pytest_plugins = ["support.arm_fixtures"]


RUNS = ROOT / "fixtures" / "runs"


def test_capacity_comes_from_the_plan_row_that_a_label_names(tmp_path):
    plan = parsed("plan", "--config=llama-3.1-8b", "--vram=16", "--save", tmp_path / "plan")
    tokens = {f"{row['weights']}/{row['kv']}": row["tokens"] for row in plan["rows"]}
    expected = {"F16": "bf16/bf16", "vllm-fp8": "fp8/bf16", "awq_int4+fp8kv": "int4/fp8", "nvfp4/fp8": "nvfp4/fp8"}
    expected |= {"mine": "mxfp4/fp8", "fp8-kv": None, "gptq-w8a16": None, "fp8kv-int4": "int4/fp8", "other": None}
    rows = write_json(tmp_path / "rows", [{"label": label, "e2e_p50_ms": 1} for label in expected])
    options = (rows, tmp_path / "plan", "--plan-row=mine=mxfp4/fp8")
    assert column("plan_tokens", *options) == {label: tokens.get(row) for label, row in expected.items()}
    assert all(said in printed("report", *options) for said in ("no fit", "other names no row", "are arithmetic"))
    assert "has no row 'int8'" in refusal("report", *options, "--plan-row=other=int8")


def test_a_plan_with_unknown_kv_is_reported_as_such(plain, tmp_path):
    config = write_json(tmp_path / "config.json", TINY_DEEPSEEK_V4)
    assert parsed("plan", "--config", config, "--save", tmp_path / "plan")["quantbench_format"] == 3
    for plan in (tmp_path / "plan", RUNS / "plan2.json"):
        assert printed("report", plain, plan).splitlines()[3].endswith("unknown")


def test_a_label_is_not_silently_preferred_to_the_stored_row(plain, tmp_path):
    settings = {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}}
    printed(
        "plan", "--config", write_json(tmp_path / "config.json", TINY_LLAMA | settings), "--save", tmp_path / "plan"
    )
    assert "add --plan-row fp8=stored/bf16" in printed("report", plain, tmp_path / "plan")
    assert column("plan_row", plain, tmp_path / "plan", "--plan-row=fp8=stored/bf16")["fp8"] == "stored/bf16"


def test_a_plan_of_version_1_opens_with_all_that_a_new_one_has(tmp_path):
    stored, new = json.loads((RUNS / "plan1.json").read_text()), parsed("plan", "--config", "llama-3.1-8b")
    opened = read_inputs([RUNS / "plan1.json"]).plan
    plan = opened.as_stored()
    assert plan["quantbench_format"] == new["quantbench_format"] == 3
    assert (plan.keys(), plan["kv_layout"].keys()) == (new.keys(), new["kv_layout"].keys())
    assert plan["rows"] == [row | {"is_upper_bound": False, "start": None} for row in stored["rows"]]
    assert "31,198" in as_text(plan_sheets(opened))

    stored["kv_layout"] |= {"sliding_layers": 2, "window": 512}
    assert read_inputs([write_json(tmp_path / "plan.json", stored)]).plan.rows[0].is_upper_bound


def test_the_stored_samples_of_each_format_open():
    plan = json.loads((RUNS / "plan1.json").read_text())
    rows = parsed("report", RUNS / "serving1.json", RUNS / "plan1.json")["rows"]
    assert [(row["label"], row["plan_tokens"]) for row in rows] == [("Q8_0", plan["rows"][1]["tokens"])] * 2
    assert column("e2e_p50_ms", RUNS / "report1.json")["Q8_0"] == rows[1]["e2e_p50_ms"]
