"""`quantbench check`, on models that return their input, so that every expected figure can be worked out by hand."""

import hashlib
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from scipy.special import softmax

from quantbench.models.onnx.check import SCRIPT, check_onnx
from quantbench.models.onnx.checker.generating import generate_cases
from quantbench.models.onnx.checker.session import Session
from support.onnx_samples import INT64, classifier, cli, mlp, node, noise, refusal, save, unary, write
from support.samples import ROOT, read_records

P = np.array([[0.7, 0.2, 0.1], [0.25, 0.3, 0.45]])
LOGITS = np.log(P) + 2
PAIRS = list(zip(LOGITS.tolist(), P.tolist(), strict=True))


@pytest.fixture
def model(tmp_path):
    return unary(tmp_path / "m.onnx")


def cases(*pairs):
    return {"cases": [{"inputs": {"x": [x]}, "probabilities": p} for x, p in pairs]}


def test_figures(model, tmp_path):
    got = np.log([[0.7, 0.2, 0.1], [0.39, 0.31, 0.3], [0.45, 0.47, 0.08]]).tolist()
    expected = [[0.7, 0.2, 0.1], [0.42, 0.3, 0.28], [0.51, 0.41, 0.08]]
    vectors = write(tmp_path / "v.json", cases(*zip(got, expected, strict=True)))
    result = check_onnx(model, vectors)
    assert result.comparison.accuracy["max_probability_error"] == pytest.approx(0.06, abs=1e-6)
    assert (result.comparison.crossed, result.comparison.changed) == (["2"], ["3"])
    assert len(result.failures) == 3
    assert not result.warnings
    assert (result.size_bytes, result.sha256) == (model.stat().st_size, hashlib.sha256(model.read_bytes()).hexdigest())
    assert result.onnxruntime == onnxruntime.__version__

    allowances = ["--max-error=0.07", "--max-argmax-changes=1", "--max-crossings=1"]
    assert cli("check", model, "--vectors", vectors, *allowances).exit_code == 0
    for one in allowances:
        assert cli("check", model, "--vectors", vectors, *set(allowances) - {one}).exit_code == 1


@pytest.mark.parametrize("operator", ["Identity", "Softmax"])
def test_temperature(tmp_path, operator):
    model = unary(tmp_path / "m.onnx", operator, "y")
    content = cases(*zip(LOGITS.tolist(), softmax(LOGITS / 2.5, -1).tolist(), strict=True))
    vectors = write(tmp_path / "v.json", content)
    assert check_onnx(model, vectors, temperature=2.5, max_error=1e-6).passed
    assert not check_onnx(model, vectors).passed
    assert check_onnx(model, write(vectors, content | {"temperature": 2.5}), max_error=1e-6).passed


def test_a_threshold_that_two_classes_cannot_cross(tmp_path):
    model, vectors = unary(tmp_path / "m.onnx", classes=2), write(tmp_path / "v.json", cases(([0, 0], [0.5, 0.5])))
    assert "WARNING: The threshold 0.4 cannot be crossed" in cli("check", model, "--vectors", vectors).stdout
    assert not check_onnx(model, vectors, threshold=0.6).warnings


FORMS = {
    "documented": cases(*PAIRS),
    "a bare list, without the batch axis": [{"inputs": {"x": x}, "expected": p} for x, p in PAIRS],
    "flat": {"vectors": [{"text": "a", "x": x, "expected_probs": [p], "label": 1} for x, p in PAIRS]},
    "one input without its name": [{"input": x, "Probs": p} for x, p in PAIRS],
    "nested": [{"feeds": {"x": [x], "unused": [1]}, "expected": {"probabilities": p, "label": 0}} for x, p in PAIRS],
    "raw outputs": [{"inputs": {"x": [x]}, "outputs": {"logits": [x]}} for x, _ in PAIRS],
    "stacked": {"x": LOGITS.tolist(), "expected_probabilities": P.tolist()},
    "stacked and nested": {"inputs": {"x": LOGITS[:, None].tolist()}, "expected_logits": LOGITS.tolist()},
}


@pytest.mark.parametrize("form", FORMS)
def test_json_forms(model, tmp_path, form):
    vectors = tmp_path / "v.JSON"
    vectors.write_text(json.dumps(FORMS[form], indent=1), "utf-8-sig", newline="\r\n")
    result = check_onnx(model, vectors, max_error=1e-6)
    assert (result.passed, result.cases) == (True, 2)
    assert not check_onnx(unary(tmp_path / "wrong.onnx", "Neg"), vectors).passed


def test_npz_and_json_lines(model, tmp_path):
    np.savez(tmp_path / "v.npz", x=LOGITS, probabilities=P)
    (tmp_path / "v.jsonl").write_text("\n\n".join(map(json.dumps, cases(*PAIRS)["cases"])), "utf-8-sig")
    for name in ("v.npz", "v.jsonl"):
        result = check_onnx(model, tmp_path / name, max_error=1e-6)
        assert (result.passed, result.cases) == (True, 2)


def test_stacked_token_lists_may_be_ragged(tmp_path):
    model = classifier(tmp_path / "m.onnx")
    vectors = write(tmp_path / "v.json", {"input_ids": [[1, 2, 3], [4]], "attention_mask": [[1, 1, 1], [1]]})
    assert check_onnx(model, vectors, reference=model).cases == 2
    write(vectors, {"input_ids": [[1.5]], "attention_mask": [[1]]})
    assert "int64 cannot" in refusal("check", model, "--vectors", vectors)
    write(vectors, {"input_ids": [[50]], "attention_mask": [[1]]})
    assert "does not run on these inputs" in refusal("check", model, "--vectors", vectors, "--reference", model)


@pytest.mark.parametrize("name", ["format-1.json", "format-1.npz"])
def test_stored_vectors_still_open(model, name):
    result = check_onnx(model, ROOT / "fixtures" / "vectors" / name, max_error=1e-5)
    assert (result.passed, result.cases) == (True, 2)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([], "no cases"),
        ({"cases": []}, "no cases"),
        ({"x": [], "probabilities": []}, "shape"),
        ([{"x": [1, 2, 3]}], "expects nothing"),
        ([*cases(*PAIRS)["cases"], {"x": [1, 2, 3]}], "case 3 expects nothing"),
        ([{"z": [1, 2, 3], "probabilities": [1, 0, 0]}], "lacks x"),
        ([{"x": [1, 2, 3], "outputs": {"other": [1, 2, 3]}}], "no output 'other'"),
        (cases(([1, 2], [1, 0, 0])), "shape [1, 2]"),
        (cases(([1, math.nan, 3], [1, 0, 0])), "NaN"),
        (cases(([1, 2, 3], [math.nan, 0, 1])), "NaN"),
        (cases(([1, 2, 3], [70, 20, 10])), "do not sum to 1"),
        (cases(([1, 2, 3], {"a": 1})), "not an array of numbers"),
        ([{"x": [1, 2, 3], "logits": [1, math.nan, 3]}], "NaN"),
        ({"x": LOGITS.tolist(), "probabilities": P[:1].tolist()}, "1 rows"),
        (cases(*PAIRS) | {"quantbench_format": 2}, "upgrade"),
        (cases(*PAIRS) | {"temperature": "hot"}, "temperature"),
        ("words", "not an array of numbers"),
    ],
)
def test_vectors_that_compare_nothing_are_refused(model, tmp_path, content, words):
    assert words in refusal("check", model, "--vectors", write(tmp_path / "v.json", content))


def test_pickle_is_never_loaded(model, tmp_path):
    np.savez(tmp_path / "v.npz", x=np.array([{"a": 1}], object))
    assert "never loaded" in refusal("check", model, "--vectors", tmp_path / "v.npz")


@pytest.mark.parametrize("option", ["--temperature=0", "--temperature=inf", "--threshold=1", "--max-error=nan"])
def test_bad_numbers_are_refused(model, option):
    assert option.partition("=")[0] in refusal("check", model, "--reference", model, option)


def test_nan_and_other_shapes_never_pass(model, tmp_path):
    vectors = write(tmp_path / "v.json", cases(([1, 1, 1], [1 / 3] * 3), ([-1, 1, 1], [1 / 3] * 3)))
    logarithm = unary(tmp_path / "log.onnx", "Log")
    result = cli("check", logarithm, "--vectors", vectors, "--max-error=9", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout, parse_constant=pytest.fail)["comparison"]["broken"] == ["2"]
    assert "NaN or infinity is expected" in refusal("check", logarithm, "--reference", logarithm)
    assert not check_onnx(model, write(vectors, cases(([0, 0, 0], [0.5, 0.5]))), max_error=9).passed
    assert "nothing to compare" in refusal("check", model)


@pytest.mark.parametrize(("output", "classes"), [("embedding", 3), ("logits", 1)])
def test_other_outputs_get_relative_error(tmp_path, output, classes):
    model = unary(tmp_path / "m.onnx", output=output, classes=classes)
    result = check_onnx(model, write(tmp_path / "v.json", [{"x": [5] * classes, "expected": [4] * classes}]))
    assert result.comparison.accuracy == pytest.approx({"error": 0.25, "relative_error": 0.25, "mean_error": 0.25})
    assert not result.passed


def test_every_output_is_compared(tmp_path):
    def two_outputs(name, operator):
        nodes = [node("Identity", ["x"], ["logits"]), node(operator, ["x"], ["state"])]
        return save(tmp_path / name, nodes, {"x": [1, 3]}, {"logits": [1, 3], "state": [1, 3]})

    result = check_onnx(two_outputs("m.onnx", "Neg"), reference=two_outputs("float.onnx", "Identity"))
    assert result.comparison.accuracy["max_probability_error"] == 0
    assert result.failures == ["error 2 is over 0.05"]
    vectors = write(tmp_path / "v.json", cases(([-1, -1, -1], [1 / 3] * 3)))
    assert check_onnx(two_outputs("m.onnx", "Log"), vectors).comparison.broken == ["1"]


def test_integer_outputs_must_match(tmp_path):
    model = save(tmp_path / "m.onnx", [node("Abs", ["x"], ["y"])], {"x": (INT64, [1])}, {"y": (INT64, [1])})
    assert not check_onnx(model, write(tmp_path / "v.json", [{"x": [1000], "y": [1001]}])).passed


def test_vectors_made_from_a_reference(tmp_path):
    reference, other, kept = mlp(tmp_path / "a.onnx", external=True), mlp(tmp_path / "b.onnx", 5), tmp_path / "v.npz"
    direct = check_onnx(other, reference=reference, save_vectors=kept)
    assert "generated" in direct.warnings[0]
    assert check_onnx(other, kept).comparison == direct.comparison
    assert not direct.passed
    result = cli("check", reference, "--vectors", kept, "--save", tmp_path / "run.json")
    assert result.exit_code == 0
    data = (tmp_path / "a.onnx.data").read_bytes()
    assert hashlib.sha256(data).hexdigest() in result.stdout
    assert read_records(tmp_path / "run.json")[0]["extra_info"]["size_bytes"] == reference.stat().st_size + len(data)


def test_generated_ids_cover_the_table_and_stay_inside_it(tmp_path):
    session = Session(classifier(tmp_path / "m.onnx"))
    first, second = ([case.inputs for case in generate_cases(session, {"sequence": 100})] for _ in range(2))
    ids = np.concatenate([inputs["input_ids"] for inputs in first])
    assert (ids.shape, ids.min(), ids.max()) == ((16, 100), 0, 49)
    assert all(np.array_equal(inputs["attention_mask"], np.ones((1, 100))) for inputs in first)
    assert np.array_equal(first[-1]["input_ids"], second[-1]["input_ids"])


def test_generated_shapes_agree_with_a_cache_and_a_short_position_table(tmp_path):
    nodes = [
        node("Add", ["x", "positions"], ["placed"]),  # only 8 tokens fit
        node("Concat", ["past", "placed"], ["all"], axis=1),
        node("Mul", ["all", "mask"], ["y"]),
    ]
    inputs = {"x": ["b", "n"], "past": ["b", "past_n"], "mask": (TensorProto.FLOAT, ["b", "past_n + n"])}
    session = Session(save(tmp_path / "m.onnx", nodes, inputs, {"y": ["b", None]}, {"positions": noise(1, 8)}))
    assert generate_cases(session, {})[0].inputs["mask"].shape == (1, 8)
    assert generate_cases(session, {"past_n": 5, "b": 2})[0].inputs["mask"].shape == (2, 13)
    assert "--dim NAME=N" in refusal("check", tmp_path / "m.onnx", "--reference", tmp_path / "m.onnx", "--dim=n=3")


def test_another_python_gives_the_same_answers(model, tmp_path):
    vectors = write(tmp_path / "v.json", cases(*PAIRS))
    here, there = (check_onnx(model, vectors, temperature=3, python=python) for python in (None, sys.executable))
    assert (there.passed, there.comparison, there.sha256) == (False, here.comparison, here.sha256)
    assert "absent.json" in refusal("check", model, "--vectors", tmp_path / "absent.json", "--python", sys.executable)


def test_a_python_that_cannot_check_never_passes(model, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    for python, words in ((tmp_path / "empty", "pip install"), (tmp_path / "no", "no program"), ("true", "no result")):
        assert words in refusal("check", model, "--reference", model, "--python", python)


def test_neither_the_command_nor_a_copy_of_its_core_needs_more(model, tmp_path, command):
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for name in ("onnx", "torch", "scipy", "pytest"):
        (blocked / f"{name}.py").write_text("raise ImportError")
    path = f"{blocked}:{ROOT / 'harness'}"
    assert command("-m", "quantbench", "check", model, "--reference", model, PYTHONPATH=path).code == 0

    for name in ("quantbench", "typer", "rich", "tqdm"):
        (blocked / f"{name}.py").write_text("raise ImportError")
    copy = shutil.copytree(SCRIPT, tmp_path / "copy_of_checker")
    outcome = command(copy, model, "--vectors", write(tmp_path / "v.json", cases(*PAIRS)), PYTHONPATH=str(blocked))
    assert (outcome.code, json.loads(outcome.output)["passed"]) == (0, True)
