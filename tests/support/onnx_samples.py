"""Small ONNX models, and the command run in this process."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

from quantbench.cli import app

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
node = helper.make_node


def noise(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)


def values(described):
    """name -> shape, or (type, shape)"""
    return [
        helper.make_tensor_value_info(name, *(kind if isinstance(kind, tuple) else (FLOAT, kind)))
        for name, kind in described.items()
    ]


def save(path, nodes, inputs, outputs, weights=None, external=False, opset=17):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "sample", values(inputs), values(outputs), tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", save_as_external_data=external, location=f"{path.name}.data")
    return path


def mlp(path, seed=0, external=False, output="y"):
    """[batch, 128] -> [batch, 64]. Its nodes have no names."""
    nodes = [node("MatMul", ["x", "w1"], ["a"]), node("Relu", ["a"], ["b"]), node("MatMul", ["b", "w2"], [output])]
    weights = {"w1": noise(128, 128, seed=seed), "w2": noise(128, 64, seed=seed + 1)}
    return save(path, nodes, {"x": ["batch", 128]}, {output: ["batch", 64]}, weights, external)


def classifier(path):
    """Token ids and a mask -> three logits, through a table of 50 rows."""
    nodes = [
        node("Identity", ["input_ids"], ["ids"]),
        node("Gather", ["table", "ids"], ["embedded"], "embed"),
        node("Cast", ["attention_mask"], ["mask"], to=FLOAT),
        node("Einsum", ["embedded", "mask"], ["masked"], equation="bsd,bs->bsd"),
        node("ReduceMean", ["masked"], ["pooled"], axes=[1], keepdims=0),  # not valid from opset 18 on
        node("MatMul", ["pooled", "w"], ["hidden"], "body"),
        node("Gemm", ["hidden", "head_weight", "bias"], ["logits"], "head", transB=1),
    ]
    weights = {"table": noise(50, 128) * 20, "w": noise(128, 128), "head_weight": noise(128, 3).T, "bias": noise(3)}
    tokens = dict.fromkeys(("input_ids", "attention_mask"), (INT64, ["batch", "sequence"]))
    return save(path, nodes, tokens, {"logits": ["batch", 3]}, weights)


def convolutional(path):
    nodes = [
        node("Conv", ["x", "kernel"], ["a"]),
        node("BatchNormalization", ["a", "one", "zero", "zero", "one"], ["b"]),
        node("MatMul", ["b", "w"], ["y"]),
    ]
    weights = {"kernel": noise(4, 2, 3), "one": np.ones(4, np.float32), "zero": np.zeros(4, np.float32)}
    return save(path, nodes, {"x": ["batch", 2, 66]}, {"y": ["batch", 4, 32]}, weights | {"w": noise(64, 32)})


def unary(path, operator="Identity", output="logits", classes=3):
    return save(path, [node(operator, ["x"], [output])], {"x": ["batch", classes]}, {output: ["batch", classes]})


def run(path, **inputs):
    return onnxruntime.InferenceSession(str(path)).run(None, inputs)[0]


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def nodes_of(path, operator):
    return [each for each in onnx.load(path, load_external_data=False).graph.node if each.op_type == operator]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def refusal(*arguments):
    """The one line that the command ends with."""
    result = cli(*arguments)
    assert result.exit_code == 2, result.output
    assert result.stderr.splitlines()[-1].startswith("ERROR: ")
    return result.stderr.splitlines()[-1]
