"""What ONNX Runtime's quantizers get wrong when they are called plainly, and that `quantize onnx` does not."""

import json
import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantbench.models.onnx.pipeline import quantize_onnx
from quantbench.models.onnx.results import Variant, best_within_budget, mark_pareto_front
from support.onnx_samples import (
    classifier,
    cli,
    convolutional,
    mlp,
    node,
    nodes_of,
    noise,
    refusal,
    relative_error,
    run,
    save,
    unary,
    values,
    write,
)
from support.samples import read_records

X = noise(1, 128, seed=9)
# Rounding Gaussian weights costs about 0.5% a layer at 8 bits, 1.5% with 7 and quantized activations, and 11% at 4.
LIMITS = {"int8": 0.04, "int4": 0.25, "q8": 0.015}


def attributes(found):
    return {attribute.name: attribute.i for attribute in found.attribute}


def weights_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def assert_all_quantized(source, count, **inputs):
    (result,) = quantize_onnx(source, source.parent / "out")
    for variant in result.variants[1:]:
        assert variant.quantized_nodes == count
        assert variant.size_bytes < 0.5 * source.stat().st_size
        assert 0 < relative_error(run(variant.path, **inputs), run(source, **inputs)) < LIMITS[variant.label]


def test_presets_are_what_their_names_say(tmp_path):
    assert_all_quantized(mlp(tmp_path / "m.onnx"), 2, x=X)
    out = tmp_path / "out"
    assert sorted(path.name for path in out.iterdir()) == ["m.int4.onnx", "m.int8.onnx", "m.q8.onnx"]
    int4, q8 = (nodes_of(out / f"m.{name}.onnx", "MatMulNBits")[0] for name in ("int4", "q8"))
    assert attributes(int4) == {"K": 128, "N": 128, "bits": 4, "block_size": 128, "accuracy_level": 4}
    assert attributes(q8) == {"K": 128, "N": 128, "bits": 8, "block_size": 32}
    assert (len(int4.input), len(q8.input)) == (3, 4)  # the fourth is the zero points
    assert len(nodes_of(out / "m.int8.onnx", "MatMulInteger")) == 2


def test_own_setting_is_named_for_itself(tmp_path):
    options = ("--bits=8", "--block-size=64", "--symmetric", "--accuracy-level=4")
    assert cli("quantize", "onnx", mlp(tmp_path / "m.onnx"), "--out", tmp_path, *options).exit_code == 0
    found = nodes_of(tmp_path / "m.w8-b64-sym-l4.onnx", "MatMulNBits")[0]
    assert attributes(found) == {"K": 128, "N": 128, "bits": 8, "block_size": 64, "accuracy_level": 4}
    assert len(found.input) == 3


def test_reported_error_is_that_of_the_written_file(tmp_path):
    source, rows = mlp(tmp_path / "m.onnx"), noise(3, 128)
    (result,) = quantize_onnx(source, tmp_path, "int4", vectors=write(tmp_path / "v.json", {"x": rows.tolist()}))
    errors = [relative_error(run(tmp_path / "m.int4.onnx", x=row[None]), run(source, x=row[None])) for row in rows]
    assert result.variant("int4").accuracy == pytest.approx(
        {"error": max(errors), "relative_error": max(errors), "mean_error": np.mean(errors)}, rel=1e-4
    )


def test_int8_cannot_saturate_without_vnni(tmp_path):
    weight = np.ones((128, 32), np.float32)  # at 8 bits, each pair of products would be 2 * 255 * 127
    source = save(
        tmp_path / "m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"x": [1, 128]}, {"y": [1, 32]}, {"w": weight}
    )
    quantize_onnx(source, tmp_path, "int8")
    assert 2 * 255 * int(np.abs(weights_of(tmp_path / "m.int8.onnx")["w_quantized"]).max()) < 2**15
    assert run(tmp_path / "m.int8.onnx", x=np.ones((1, 128), np.float32)) == pytest.approx(128, rel=1e-3)


def test_stacked_rows_do_not_disturb_one_another(tmp_path):
    source, rows = mlp(tmp_path / "m.onnx"), np.concatenate([X, X * 1000])
    np.savez(tmp_path / "v.npz", x=rows)
    (result,) = quantize_onnx(source, tmp_path, "int8", vectors=tmp_path / "v.npz")
    assert result.cases == 2
    assert result.variant("int8").accuracy["error"] < LIMITS["int8"]
    assert relative_error(run(tmp_path / "m.int8.onnx", x=rows)[0], run(source, x=rows)[0]) > 0.5


@pytest.mark.parametrize("preset", LIMITS)
def test_leaving_an_unnamed_conv_alone_spares_no_other_node(tmp_path, preset):
    (result,) = quantize_onnx(convolutional(tmp_path / "m.onnx"), tmp_path, preset)
    variant = result.variant(preset)
    assert (variant.quantized_nodes, result.weighted_nodes) == (1, 2)
    assert [len(nodes_of(variant.path, op)) for op in ("Conv", "BatchNormalization", "MatMul")] == [1, 1, 0]


def test_conv_on_request_is_unsigned_so_that_older_runtimes_load_it(tmp_path):
    (result,) = quantize_onnx(convolutional(tmp_path / "m.onnx"), tmp_path, "int8", quantize_conv=True)
    variant = result.variant("int8")
    (conv,) = nodes_of(variant.path, "ConvInteger")
    assert weights_of(variant.path)[conv.input[1]].dtype == np.uint8
    assert variant.quantized_nodes == 2
    assert variant.accuracy["error"] < LIMITS["int8"]
    assert len(nodes_of(variant.path, "BatchNormalization")) == 1


@pytest.mark.parametrize(
    "options", [{}, {"transB": 1}, {"alpha": 0.5, "beta": 3.0}, {"transA": 1, "transB": 1}], ids=str
)
@pytest.mark.parametrize("bias", [["c"], []], ids=["bias", "plain"])
def test_gemm_is_quantized(tmp_path, options, bias):
    x, weight = X.T if "transA" in options else X, noise(128, 96)
    weights = {"w": weight.T if "transB" in options else weight, "c": noise(96) * 5}
    gemm = node("Gemm", ["x", "w", *bias], ["y"], **options)
    assert_all_quantized(save(tmp_path / "m.onnx", [gemm], {"x": list(x.shape)}, {"y": [1, 96]}, weights), 1, x=x)


@pytest.mark.parametrize("preset", LIMITS)
def test_gemm_is_excluded_by_its_own_name(tmp_path, preset):
    source = classifier(tmp_path / "m.onnx")
    (result,) = quantize_onnx(source, tmp_path, preset, exclude="head")
    kept = [w for w in weights_of(result.variant(preset).path).values() if w.size == 3 * 128 and w.dtype == np.float32]
    assert [np.sort(w, None).tolist() for w in kept] == [np.sort(weights_of(source)["head_weight"], None).tolist()]
    assert result.variant(preset).quantized_nodes == (2 if preset == "int8" else 1)


W = noise(128, 128)
HIDDEN_WEIGHTS = {
    "constant node": ([node("Constant", [], ["w"], value=numpy_helper.from_array(W))], {}, {}),
    "transposed": ([node("Transpose", ["stored"], ["w"], perm=[1, 0])], {"stored": W}, {}),
    "behind identity": ([node("Identity", ["stored"], ["w"])], {"stored": W}, {}),
    "listed as an input": ([], {"w": W}, {"w": [128, 128]}),
}


@pytest.mark.parametrize("how", HIDDEN_WEIGHTS)
def test_a_shared_weight_is_found_and_stored_once(tmp_path, how):
    before, weights, inputs = HIDDEN_WEIGHTS[how]
    nodes = [*before, node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["a", "w"], ["y"])]
    assert_all_quantized(save(tmp_path / "m.onnx", nodes, {"x": [1, 128]} | inputs, {"y": [1, 128]}, weights), 2, x=X)


def test_branches_are_quantized(tmp_path):
    branches = {
        f"{name}_branch": helper.make_graph(
            [node("MatMul", ["x", name + "_w"], [name])], name, [], values({name: [1, 128]})
        )
        for name in ("then", "else")
    }
    inputs, weights = {"x": [1, 128], "flag": (TensorProto.BOOL, [1])}, {"then_w": W, "else_w": -W}
    source = save(tmp_path / "m.onnx", [node("If", ["flag"], ["y"], **branches)], inputs, {"y": [1, 128]}, weights)
    assert_all_quantized(source, 2, x=X, flag=np.array([True]))


def test_embeddings_shrink_the_file_and_keep_its_opset(tmp_path):
    source = classifier(tmp_path / "m.onnx")
    plain, both = (
        quantize_onnx(source, tmp_path, "int4", embeddings=flag)[0].variant("int4") for flag in (False, True)
    )
    assert (plain.quantized_nodes, both.quantized_nodes) == (2, 3)
    assert plain.size_bytes - both.size_bytes > 0.8 * 50 * 128 * 4
    assert {opset.domain: opset.version for opset in onnx.load(both.path).opset_import}[""] == 17


def test_fp16_takes_n_bits_and_is_refused_int8(tmp_path):
    half = {name: (TensorProto.FLOAT16, [1, 128]) for name in "xy"}
    nodes, weights = [node("MatMul", ["x", "w"], ["y"])], {"w": W.astype(np.float16)}
    source = save(tmp_path / "m.onnx", nodes, {"x": half["x"]}, {"y": half["y"]}, weights)
    (result,) = quantize_onnx(source, tmp_path, "int4", max_error=LIMITS["int4"])
    assert result.passed
    assert result.variants[0].label == "fp16"
    assert "needs float32" in refusal("quantize", "onnx", source, "--out", tmp_path, "--preset=int8")


def test_nothing_to_quantize_is_an_error(tmp_path):
    assert "no node of m.onnx" in refusal("quantize", "onnx", unary(tmp_path / "m.onnx"), "--out", tmp_path / "out")
    assert "exclude less" in refusal("quantize", "onnx", mlp(tmp_path / "m.onnx"), "--out", tmp_path, "--exclude=*")
    assert not list(tmp_path.rglob("m.*.onnx"))


def test_an_opset_that_the_runtime_lacks_is_named(tmp_path):
    source = save(tmp_path / "m.onnx", [node("Relu", ["x"], ["y"])], {"x": [1]}, {"y": [1]}, opset=99)
    line = refusal("quantize", "onnx", source, "--out", tmp_path)
    assert "cannot load m.onnx" in line
    assert "99" in line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--preset=int3", "no preset"),
        ("--block-size=24", "--block-size cannot be 24"),
        ("--block-size=512", "--block-size cannot be 512"),
        ("--bits=0", "--bits cannot be 0"),
        ("--accuracy-level=5", "--accuracy-level"),
        ("--preset=int8 --block-size=32", "int8 has no block size"),
        ("--preset=q8 --embeddings", "needs 4 bits"),
        ("--preset=q8 --quantize-conv", "no convolution"),
        ("--exclude=nowhere", "matches no node"),
        ("--max-error=nan", "--max-error"),
        ("--max-error=0", "--max-error"),
        ("--max-argmax-changes=-1", "negative"),
        ("--max-argmax-changes=0", "has no argmax"),
        ("--temperature=-1", "--temperature"),
        ("--threads=0", "--threads"),
        ("--pick=fastest", "--search"),
        ("--search --preset=q8", "its own settings"),
        ("--dim=batch", "NAME=N"),
        ("--dim=width=3", "no generated input has"),
        ("--save=m.onnx", "could overwrite"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, words):
    assert words in refusal("quantize", "onnx", mlp(tmp_path / "m.onnx"), "--out", tmp_path / "out", *options.split())


def test_budget_decides_the_exit_code(tmp_path):
    command = ("quantize", "onnx", mlp(tmp_path / "m.onnx"), "--out", tmp_path, "--max-error=0.04", "--preset=Q8")
    within, over = cli(*command), cli(*command, "--preset=int4")
    assert (within.exit_code, over.exit_code) == (0, 1)
    assert "FAILED: int4: error" in over.stdout
    assert "inputs were generated" in within.stdout
    assert "2/2" in within.stdout
    assert max(len(line) for line in over.stdout.splitlines() if not line.startswith("wrote")) <= 120


def test_nan_fails_even_without_a_budget(tmp_path):
    weight = np.ones((128, 32), np.float32)
    weight[0] = 1e-4  # rounds to zero, and then y is 0 / 0
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Div", ["a", "a"], ["y"])]
    source = save(tmp_path / "m.onnx", nodes, {"x": [1, 128]}, {"y": [1, 32]}, {"w": weight})
    vectors = write(tmp_path / "v.json", {"x": np.eye(1, 128).tolist()})
    result = cli("quantize", "onnx", source, "--out", tmp_path, "--preset=int4", "--vectors", vectors)
    assert result.exit_code == 1
    assert "NaN" in result.stdout


def test_json_and_saved_records(tmp_path):
    handlers = logging.getLogger().handlers[:]
    source = classifier(tmp_path / "m.onnx")
    result = cli("quantize", "onnx", source, "--out", tmp_path, "--json", "--save", tmp_path / "run.json")
    (printed,) = json.loads(result.stdout)["models"]
    infos = [record["extra_info"] for record in read_records(tmp_path / "run.json")]
    assert [(info["label"], info["is_float"]) for info in infos] == [("fp32", True), *((p, False) for p in LIMITS)]
    assert [info["size_bytes"] for info in infos] == [variant["size_bytes"] for variant in printed["variants"]]
    assert {"max_probability_error", "argmax_changes", "top1_agreement"} <= infos[1]["accuracy"].keys()
    assert str(tmp_path) not in (tmp_path / "run.json").read_text()
    assert logging.getLogger().handlers == handlers


def test_search_keeps_only_the_smallest_within_the_budget(tmp_path):
    source, out = mlp(tmp_path / "m.onnx", external=True, output="logits"), tmp_path / "out"
    (result,) = quantize_onnx(source, out, search=True, max_error=0.005)
    within = [variant for variant in result.variants[1:] if variant.accuracy["error"] <= 0.005]
    assert 1 < len(within) < len(result.variants) - 1
    picked = result.variant(result.picked)
    assert picked.size_bytes == min(variant.size_bytes for variant in within)
    assert picked.pareto
    assert sum(path.stat().st_size for path in out.iterdir()) == picked.size_bytes


def test_search_that_finds_nothing_fails_and_writes_nothing(tmp_path):
    result = cli(
        "quantize", "onnx", mlp(tmp_path / "m.onnx"), "--out", tmp_path / "out", "--search", "--max-error=1e-9"
    )
    assert result.exit_code == 1
    assert "fp32 *" in result.stdout
    assert not list((tmp_path / "out").iterdir())


def test_pareto_front_and_picks():
    costs = {
        "small": (1, 5, 0.3),
        "fast": (5, 1, 0.3),
        "exact": (9, 9, 0.0),
        "beaten": (5, 2, 0.3),
        "over": (1, 1, 0.9),
    }
    variants = [Variant(n, "", size, None, accuracy={"error": e}, samples=[t]) for n, (size, t, e) in costs.items()]
    variants[-1].failures = ["over"]
    mark_pareto_front(variants)
    assert [variant.label for variant in variants if not variant.pareto] == ["beaten"]
    assert [best_within_budget(variants, goal).label for goal in ("smallest", "fastest")] == ["small", "fast"]


@pytest.mark.slow
def test_cases_go_through_the_gate(tmp_path, command):
    source, saved = mlp(tmp_path / "m.onnx"), tmp_path / "run.json"
    options = (f"--onnx={source}", "--onnx-max-error=0.05", f"--benchmark-json={saved}", "-p", "no:cacheprovider")
    outcome = command("-m", "pytest", "bench/test_onnx_models.py", "-m", "models", *options)
    assert "1 failed, 3 passed" in outcome.output
    assert "m against its float model" in outcome.output
    assert [record["extra_info"]["label"] for record in read_records(saved)] == ["fp32", "int8", "q8"]
