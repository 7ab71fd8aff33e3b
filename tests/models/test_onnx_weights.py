"""ONNX weights that are behind a Cast, or tied."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from quantbench.models.onnx.graphs import graphs_in
from quantbench.models.onnx.pipeline import quantize_onnx
from support.onnx_samples import FLOAT, INT64, node, noise, relative_error, run, save, values

HALF, VOCABULARY = TensorProto.FLOAT16, 512
IDS = np.array([[3, 511, 0], [7, 7, 100]])
LIMITS = {"int8": 0.04, "int4": 0.25, "q8": 0.015, "uint8": 0.04}


def large_tensors(path):
    tensors = (tensor for graph in graphs_in(onnx.load(path).graph) for tensor in graph.initializer)
    return [tensor for tensor in tensors if np.prod(tensor.dims) >= 20_000]


@pytest.mark.parametrize("stored", [HALF, TensorProto.BFLOAT16])
def test_a_weight_behind_a_cast_is_quantized_by_every_preset(tmp_path, stored):
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Cast", ["rows"], ["x"], to=FLOAT),
        node("Cast", ["w1"], ["w1_float"], to=FLOAT),
        node("MatMul", ["x", "w1_float"], ["a"]),
        node("Transpose", ["w2"], ["w2_turned"]),
        node("Cast", ["w2_turned"], ["w2_float"], to=FLOAT),
        node("MatMul", ["a", "w2_float"], ["y"], "last"),
    ]
    weights = {name: noise(256, 256).astype(helper.tensor_dtype_to_np_dtype(stored)) for name in ("w1", "w2")}
    weights["table"] = noise(VOCABULARY, 256).astype(np.float16)
    source = save(tmp_path / "m.onnx", nodes, {"ids": (INT64, ["b", "s"])}, {"y": ["b", "s", 256]}, weights)
    for variant in quantize_onnx(source, tmp_path / "out")[0].variants[1:]:
        assert variant.quantized_nodes == (3 if variant.label == "int8" else 2)
        assert 0 < relative_error(run(variant.path, ids=IDS), run(source, ids=IDS)) < LIMITS[variant.label]

    kept = quantize_onnx(source, tmp_path / "out", "int4", exclude="last")[0].variant("int4").path
    assert {tensor.name: tensor.data_type for tensor in large_tensors(kept)}["w2"] == stored


def tied(path, head, hidden=128, data_type=FLOAT):
    """The first output is the embedding's own."""

    def product(name):
        return [node("Transpose", ["table"], ["turned"]), node("MatMul", ["x", "turned"], [name], f"head_{name}")]

    def branch(name):
        return helper.make_graph(product(name), name, [], values({name: (data_type, ["b", "s", VOCABULARY])}))

    heads = {
        "matmul": product("y"),
        "branches": [node("If", ["flag"], ["y"], then_branch=branch("cached"), else_branch=branch("fresh"))],
        "gemm": [node("Flatten", ["x"], ["flat"], axis=2), node("Gemm", ["flat", "table"], ["y"], "head", transB=1)],
    }
    nodes = [node("Gather", ["table", "ids"], ["rows"], "embed"), node("MatMul", ["rows", "w"], ["x"]), *heads[head]]
    weights = {"table": noise(VOCABULARY, hidden), "w": noise(hidden, hidden)}
    weights = {name: array.astype(helper.tensor_dtype_to_np_dtype(data_type)) for name, array in weights.items()}
    inputs = {"ids": (INT64, ["b", "s"]), "flag": (TensorProto.BOOL, [])}
    logits = ["t", VOCABULARY] if head == "gemm" else ["b", "s", VOCABULARY]
    return save(path, nodes, inputs, {"rows": (data_type, ["b", "s", hidden]), "y": (data_type, logits)}, weights)


def assert_stored_once(source, variant, limit):
    onnx.checker.check_model(variant.path)
    assert len(large_tensors(variant.path)) == 1
    assert variant.accuracy["error"] < 2 * limit
    found, expected = (run(path, ids=IDS, flag=np.array(True)).astype(np.float32) for path in (variant.path, source))
    assert 0 < relative_error(found, expected) < limit


@pytest.mark.parametrize("head", ["matmul", "branches", "gemm"])
def test_a_tied_table_is_stored_once(tmp_path, head):
    source = tied(tmp_path / "m.onnx", head)
    (result,) = quantize_onnx(source, tmp_path / "out")
    for variant, most in zip(result.variants[1:], (0.28, 0.15, 0.31), strict=True):
        assert_stored_once(source, variant, LIMITS[variant.label])
        assert variant.quantized_nodes == result.weighted_nodes
        assert variant.size_bytes < most * source.stat().st_size
    assert "table is both the embedding and the head" in result.notes[-1]


def test_a_tied_table_in_every_setting_with_a_partial_block(tmp_path):
    source = tied(tmp_path / "m.onnx", "branches", hidden=88)
    for preset, options in [("int4", {"symmetric": False, "block_size": 32, "embeddings": True}), ("q8", {})]:
        variant = quantize_onnx(source, tmp_path / "out", preset, **options)[0].variant(preset)
        assert_stored_once(source, variant, LIMITS[preset])
    variants = quantize_onnx(source, tmp_path / "out", search=True)[0].variants[1:]
    assert len(variants) == 13
    assert all(v.accuracy["error"] < 0.4 and v.size_bytes < 0.45 * source.stat().st_size for v in variants)


def test_a_tied_table_in_fp16(tmp_path):
    source = tied(tmp_path / "m.onnx", "matmul", data_type=HALF)
    assert_stored_once(source, quantize_onnx(source, tmp_path / "out", "int4")[0].variant("int4"), LIMITS["int4"])


@pytest.mark.parametrize("pattern", ["head_cached", "embed"])
def test_excluding_one_use_of_a_tied_table_keeps_its_one_float_copy(tmp_path, pattern):
    (result,) = quantize_onnx(tied(tmp_path / "m.onnx", "branches"), tmp_path / "out", "int8", exclude=pattern)
    assert [tensor.name for tensor in large_tensors(result.variant("int8").path)] == ["table"]
    assert "float for both" in result.notes[-1]


def test_an_output_that_is_larger_than_its_source_is_warned_of(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["x", "w"], ["b"], "kept"), node("Add", "ab", ["y"])]
    source = save(tmp_path / "m.onnx", nodes, {"x": ["n", 128]}, {"y": ["n", 64]}, {"w": noise(128, 64)})
    assert "WARNING: int4 is larger" in quantize_onnx(source, tmp_path / "out", "int4", exclude="kept")[0].notes[-1]
