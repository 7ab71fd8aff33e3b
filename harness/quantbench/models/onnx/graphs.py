"""Reshaping a graph, without changing what it computes, so that ONNX Runtime's quantizers see every weight."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from quantbench.models.onnx.sources import QUANTIZED_OPERATORS

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_WEIGHT_INPUT = {
    "MatMul": 1,
    "Gemm": 1,
    "Conv": 1,
    "Attention": 1,
    "LSTM": 1,
    "Gather": 0,
    "EmbedLayerNormalization": 2,
}


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Each comes before the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
                yield from graphs_in(inner)


def nodes_in(model: ModelProto) -> list[NodeProto]:
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def constants_in(model: ModelProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for graph in graphs_in(model.graph) for tensor in graph.initializer}


def weighted_nodes(model: ModelProto) -> list[NodeProto]:
    """Those with a float weight of two or more axes."""
    constants = constants_in(model)
    return [
        node
        for node in nodes_in(model)
        if node.op_type in _WEIGHT_INPUT
        and (weight := constants.get(node.input[_WEIGHT_INPUT[node.op_type]])) is not None
        and weight.data_type in _FLOATS
        and len(weight.dims) >= 2
    ]


def count_quantized(model: ModelProto) -> int:
    constants = constants_in(model)
    tables = {name for name in constants if name.endswith("_quantized")}
    return sum(
        node.op_type in QUANTIZED_OPERATORS or (node.op_type == "Gather" and node.input[0] in tables)
        for node in nodes_in(model)
    )


def name_nodes(model: ModelProto) -> None:
    """The quantizers pick nodes by name, so leaving out one unnamed node would leave out all of them."""
    nodes = nodes_in(model)
    taken, seen = {node.name for node in nodes}, {""}
    for node in nodes:
        if node.name in seen:
            node.name = next(name for number in count() if (name := f"{node.op_type}_{number}") not in taken)
            taken.add(node.name)
        seen.add(node.name)


def expose_weights(model: ModelProto) -> None:
    """The quantizers take a weight only as an initializer that a node reads directly."""
    constants = constants_in(model)
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in constants:  # as old exporters list them
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, 4)

    visible: dict[str, TensorProto] = {}
    for graph in graphs_in(model.graph):
        visible |= {tensor.name: tensor for tensor in graph.initializer}
        outputs, folded = {output.name for output in graph.output}, []
        for index, node in enumerate(graph.node):
            if node.output[0] not in outputs and (value := _constant_value(node, visible)) is not None:
                graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
                visible[node.output[0]] = graph.initializer[-1]
                folded.append(index)
        for index in reversed(folded):
            del graph.node[index]


def _constant_value(node: NodeProto, constants: dict[str, TensorProto]) -> np.ndarray | None:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "Constant" and "value" in attributes:
        tensor = attributes["value"].t
    elif node.op_type in ("Identity", "Transpose") and node.input[0] in constants:
        tensor = constants[node.input[0]]
    else:
        return None
    if tensor.data_type not in _FLOATS or len(tensor.dims) < 2:
        return None
    value = numpy_helper.to_array(tensor)
    return (
        value.transpose(list(attributes["perm"].ints) if attributes else None) if node.op_type == "Transpose" else value
    )


def split_gemms(model: ModelProto, names: set[str]) -> None:
    """Into MatMul, which keeps the name, and Add. MatMulNBits skips Gemm, and dynamic INT8 skips it if it is scaled."""
    visible: dict[str, TensorProto] = {}
    for graph in graphs_in(model.graph):
        visible |= {tensor.name: tensor for tensor in graph.initializer}
        for index in reversed(range(len(graph.node))):
            if graph.node[index].op_type == "Gemm" and graph.node[index].name in names:
                replacements = _split_gemm(graph.node[index], graph, visible[graph.node[index].input[1]])
                del graph.node[index]
                for node in reversed(replacements):
                    graph.node.insert(index, node)


def _split_gemm(gemm: NodeProto, graph: GraphProto, stored: TensorProto) -> list[NodeProto]:
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in gemm.attribute}
    (x, _, *bias), nodes = filter(None, gemm.input), []
    weight = numpy_helper.to_array(stored)

    def constant(role: str, value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value.astype(weight.dtype), f"{gemm.output[0]}/{role}"))
        return graph.initializer[-1].name

    def step(operator: str, *inputs: str) -> str:
        name = gemm.name if operator == "MatMul" else f"{gemm.name}/{operator}"
        nodes.append(helper.make_node(operator, inputs, [f"{gemm.output[0]}/{operator}"], name))
        return nodes[-1].output[0]

    scaled = constant("weight", (weight.T if options.get("transB") else weight) * options.get("alpha", 1.0))  # [K, N]
    product = step("MatMul", step("Transpose", x) if options.get("transA") else x, scaled)
    if bias:
        beta = options.get("beta", 1.0)
        step("Add", product, bias[0] if beta == 1 else step("Mul", bias[0], constant("beta", np.array(beta))))
    nodes[-1].output[0] = gemm.output[0]
    return nodes


def drop_spare_initializers(model: ModelProto) -> None:
    """Unused ones, and the second copy that MatMulNBits makes of a weight that two nodes share."""
    used = {name for node in nodes_in(model) for name in node.input}
    for graph in graphs_in(model.graph):
        wanted = used | {output.name for output in graph.output}
        for index in reversed(range(len(graph.initializer))):
            if (name := graph.initializer[index].name) in wanted:
                wanted.remove(name)
            else:
                del graph.initializer[index]
