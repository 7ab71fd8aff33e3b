"""Which stored tensor each node's weight is, through any Identity, Transpose and Cast on the way."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from quantbench.models.onnx.graphs import NodeChain, fresh_name, inner_graphs

_COMPUTED = (TensorProto.FLOAT, TensorProto.FLOAT16)
_STORED = (*_COMPUTED, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_WEIGHT_INPUT = {
    "MatMul": 1,
    "Gemm": 1,
    "Conv": 1,
    "Attention": 1,
    "LSTM": 1,
    "Gather": 0,
    "EmbedLayerNormalization": 2,
}


@dataclass(frozen=True)
class WeightView:
    """A stored tensor, transposed and cast. Two are equal if they have the same values by way of the same one."""

    source: tuple[int, str]  # the number of its graph, since two branches may use one name, and its name
    axes: tuple[int, ...]
    types: tuple[int, ...]  # the stored one, and then each that it is cast to
    stored: TensorProto = field(compare=False)

    @property
    def is_half(self) -> bool:
        return self.types[-1] == TensorProto.FLOAT16

    def cast(self, data_type: int) -> "WeightView":
        return self if data_type == self.types[-1] else replace(self, types=(*self.types, data_type))

    def values(self) -> np.ndarray:
        values = numpy_helper.to_array(self.stored)
        for data_type in self.types[1:]:
            values = values.astype(helper.tensor_dtype_to_np_dtype(data_type))
        return values.transpose(self.axes)


@dataclass(frozen=True)
class Reader:
    """A node with a float weight of two or more axes."""

    node: NodeProto
    inputs: dict[int, WeightView]  # by position

    @property
    def weight(self) -> WeightView:
        return self.inputs[_WEIGHT_INPUT[self.node.op_type]]

    @property
    def is_embedding(self) -> bool:
        is_by_row = not any(axis.i for axis in self.node.attribute)
        return self.node.op_type == "Gather" and len(self.weight.axes) == 2 and is_by_row

    def is_head_of(self, embedding: "Reader") -> bool:
        """x @ table.T"""
        is_transposed = any(option.name == "transB" and option.i for option in self.node.attribute)
        axes = self.weight.axes if is_transposed else self.weight.axes[::-1]
        return self.node.op_type in ("MatMul", "Gemm") and axes == embedding.weight.axes


def readers_in(model: ModelProto) -> dict[str, Reader]:
    """By the name of the node."""
    numbers = count()

    def walk(graph: GraphProto, outer: ChainMap[str, WeightView]) -> Iterator[Reader]:
        number, known = next(numbers), outer.new_child()
        for tensor in graph.initializer:
            if tensor.data_type in _STORED and len(tensor.dims) >= 2:
                axes = tuple(range(len(tensor.dims)))
                known[tensor.name] = WeightView((number, tensor.name), axes, (tensor.data_type,), tensor)
        for node in graph.node:
            inputs = {position: known[name] for position, name in enumerate(node.input) if name in known}
            if 0 in inputs and (derived := _derived(node, inputs[0])):
                known[node.output[0]] = derived
            if (weight := inputs.get(_WEIGHT_INPUT.get(node.op_type, -1))) and weight.types[-1] in _COMPUTED:
                yield Reader(node, inputs)
            for inner in inner_graphs(node):
                yield from walk(inner, known)

    return {reader.node.name: reader for reader in walk(model.graph, ChainMap())}


def _derived(node: NodeProto, weight: WeightView) -> WeightView | None:
    options = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "Transpose":
        order = options["perm"].ints if "perm" in options else reversed(range(len(weight.axes)))
        return replace(weight, axes=tuple(weight.axes[axis] for axis in order))
    if node.op_type == "Cast" and options["to"].i in _STORED:
        return weight.cast(options["to"].i)
    return weight if node.op_type == "Identity" else None


def tied_tables(readers: Collection[Reader]) -> list[tuple[list[Reader], list[Reader]]]:
    """For each table that is both an embedding and a head: its embeddings, and its heads."""
    by_source = defaultdict(list)
    for reader in readers:
        by_source[reader.weight.source].append(reader)
    tables = []
    for sharing in by_source.values():
        embeddings = [reader for reader in sharing if reader.is_embedding]
        if embeddings and (heads := [reader for reader in sharing if reader.is_head_of(embeddings[0])]):
            tables.append(([reader for reader in embeddings if heads[0].is_head_of(reader)], heads))
    return tables


def expose_weights(model: ModelProto, names: Collection[str]) -> None:
    """The quantizers take a weight only as an initializer that a node reads directly. Equal weights become one."""
    exposed: dict[WeightView, str] = {}
    for name, reader in readers_in(model).items():
        for position, weight in reader.inputs.items() if name in names else ():
            if reader.node.input[position] == weight.stored.name:
                continue
            if weight not in exposed:
                exposed[weight] = fresh_name(model, reader.node.input[position] + "/weight")
                model.graph.initializer.append(numpy_helper.from_array(weight.values(), exposed[weight]))
            reader.node.input[position] = exposed[weight]


def widen_table(model: ModelProto, gather: NodeProto) -> None:
    """Look rows up in float32, which dynamic INT8 needs, and give them back in float16."""
    chain = NodeChain(model, gather, fresh_name(model, f"{gather.output[0]}/widened"))
    rows = chain.add("Gather", chain.as_float(gather.input[0]), gather.input[1], node_name=gather.name)
    chain.add("Cast", rows, to=TensorProto.FLOAT16)
    chain.put_in_place()
