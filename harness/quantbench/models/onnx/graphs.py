"""Reshaping a graph, without changing what it computes, so that ONNX Runtime's quantizers see every weight."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from graphlib import TopologicalSorter
from itertools import count

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from quantbench.models.onnx.sources import QUANTIZED_OPERATORS


def inner_graphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Each comes before the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from graphs_in(inner)


def nodes_in(model: ModelProto) -> list[NodeProto]:
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def constants_in(model: ModelProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for graph in graphs_in(model.graph) for tensor in graph.initializer}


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


def fresh_name(model: ModelProto, wanted: str) -> str:
    """One that no tensor's name starts with, in any branch."""
    taken = [*constants_in(model), *(name for node in nodes_in(model) for name in node.output)]
    names = (f"{wanted}{number or ''}" for number in count())
    return next(name for name in names if not any(other.startswith(name) for other in taken))


class NodeChain:
    """The nodes that take the place of one node. They are named under `prefix`."""

    def __init__(self, model: ModelProto, replaced: NodeProto, prefix: str) -> None:
        self.model, self._replaced, self._prefix = model, replaced, prefix
        self._nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str | np.ndarray, node_name: str = "", **attributes: int) -> str:
        """Returns the name of its output. An input that is an array becomes an initializer."""
        name = f"{self._prefix}/{operator}_{len(self._nodes)}"
        names = [given if isinstance(given, str) else f"{name}/{number}" for number, given in enumerate(inputs)]
        for given, own_name in zip(inputs, names, strict=True):
            if not isinstance(given, str):
                self.model.graph.initializer.append(numpy_helper.from_array(given, own_name))
        self._nodes.append(helper.make_node(operator, names, [name], node_name or name, **attributes))  # type: ignore[arg-type]
        return name

    def as_float(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def reshaped(self, name: str, *shape: int) -> str:
        return self.add("Reshape", name, np.array(shape, np.int64))

    def put_in_place(self) -> None:
        """The last node writes the output of the replaced one."""
        self._nodes[-1].output[0] = self._replaced.output[0]
        places = ((graph, index) for graph in graphs_in(self.model.graph) for index in range(len(graph.node)))
        graph, index = next((graph, index) for graph, index in places if graph.node[index].name == self._replaced.name)
        del graph.node[index]
        for node in reversed(self._nodes):
            graph.node.insert(index, node)


def hoist(model: ModelProto, name: str) -> TensorProto:
    """Keep one initializer of this name, in the main graph, where every branch sees it."""
    kept = TensorProto()
    for graph in graphs_in(model.graph):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name == name:
                kept.CopyFrom(graph.initializer[index])
                del graph.initializer[index]
    model.graph.initializer.append(kept)
    return model.graph.initializer[-1]


def store_constants(model: ModelProto) -> None:
    """Make every matrix an initializer, and no initializer an input, as old exporters list them."""
    constants = constants_in(model)
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in constants:
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, 4)
    for graph in graphs_in(model.graph):
        outputs = {output.name for output in graph.output}
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if node.op_type == "Constant" and len(node.attribute[0].t.dims) >= 2 and node.output[0] not in outputs:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]


def split_gemms(model: ModelProto, types: Mapping[str, int]) -> None:
    """Into MatMul, which keeps the name, and Add. MatMulNBits skips Gemm, and dynamic INT8 skips it if it is scaled.

    `types` has the nodes to split, each with the type that it computes in.
    """
    for node in nodes_in(model):
        if node.op_type == "Gemm" and node.name in types:
            _split_gemm(model, node, helper.tensor_dtype_to_np_dtype(types[node.name]))


def _split_gemm(model: ModelProto, gemm: NodeProto, dtype: np.dtype) -> None:
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in gemm.attribute}
    x, weight, *bias = filter(None, gemm.input)
    chain = NodeChain(model, gemm, gemm.name)

    def scaled(name: str, factor: str) -> str:
        return name if options.get(factor, 1.0) == 1 else chain.add("Mul", name, np.array(options[factor], dtype))

    def turned(name: str, flag: str) -> str:
        return chain.add("Transpose", name) if options.get(flag) else name

    product = scaled(chain.add("MatMul", turned(x, "transA"), turned(weight, "transB"), node_name=gemm.name), "alpha")
    if bias:
        chain.add("Add", product, scaled(bias[0], "beta"))
    chain.put_in_place()


def drop_unused(graph: GraphProto) -> set[str]:
    """What led to a weight that is now read directly, and the second copy that MatMulNBits makes of a shared one.

    Returns the names that come from outside the graph.
    """
    wanted = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type in ("Identity", "Transpose", "Cast") and node.output[0] not in wanted:
            del graph.node[index]
        else:
            wanted.update(node.input, *map(drop_unused, inner_graphs(node)))
    for index in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[index].name) in wanted:
            wanted.remove(name)
        else:
            del graph.initializer[index]
    return wanted - {name for node in graph.node for name in node.output}


def sort_nodes(graph: GraphProto) -> set[str]:
    """Dynamic INT8 puts a node after the branch that reads its output. Returns the names that come from outside."""
    reads = [{*node.input}.union(*map(sort_nodes, inner_graphs(node))) for node in graph.node]
    writers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {index: {writers[name] for name in names & writers.keys()} for index, names in enumerate(reads)}
    if any(max(earlier, default=-1) > index for index, earlier in needs.items()):
        nodes = [deepcopy(graph.node[index]) for index in TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)
    return set().union(*reads, (output.name for output in graph.output)) - writers.keys()
