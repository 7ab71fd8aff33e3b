"""An embedding that looks its rows up in the quantized head, so that a tied table is stored once.

Only standard operators are added, and they decode just the rows that are asked for.
"""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from quantbench.models.onnx import graphs


def share_head(model: ModelProto, head: NodeProto, embeddings: Sequence[tuple[str, int]]) -> None:
    """`head` is the MatMul as it was before quantizing. Each embedding is a Gather's name and its output's type."""
    nodes = {node.name: node for node in graphs.nodes_in(model)}
    packed = next((n for n in nodes.values() if n.op_type == "MatMulNBits" and n.output == head.output), None)
    table = None if packed else _store_by_row(model, f"{head.input[1]}_quantized")
    for name, data_type in embeddings:
        steps, ids = _Steps(model, nodes[name]), nodes[name].input[1]
        rows = _packed_rows(steps, packed, ids) if packed else _int8_rows(steps, head.input[1], str(table), ids)
        steps.add("Cast", rows, to=data_type)
        steps.nodes[-1].output[0] = nodes[name].output[0]
        graphs.replace_node(model, name, steps.nodes)


class _Steps:
    def __init__(self, model: ModelProto, gather: NodeProto) -> None:
        self.model, self._prefix = model, graphs.fresh_name(model, f"{gather.output[0]}/tied")
        self.nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: int) -> str:
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        names = [given if isinstance(given, str) else f"{name}/{number}" for number, given in enumerate(inputs)]
        for given, own_name in zip(inputs, names, strict=True):
            if not isinstance(given, str):
                self.model.graph.initializer.append(numpy_helper.from_array(given, own_name))
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def as_float(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def reshaped(self, name: str, *shape: int) -> str:
        return self.add("Reshape", name, np.array(shape, np.int64))


def _store_by_row(model: ModelProto, name: str) -> str:
    """MatMulInteger reads [hidden, vocabulary]. The runtime folds our Transpose once, as it loads the file."""
    stored, table = graphs.hoist(model, name), f"{name}/by_row"
    stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored).T, table))
    model.graph.node.insert(0, helper.make_node("Transpose", [table], [name], f"{name}/Transpose"))
    return table


def _int8_rows(steps: _Steps, weight: str, table: str, ids: str) -> str:
    def of_each_row(name: str) -> str:
        is_per_row = np.prod(graphs.hoist(steps.model, name).dims) > 1
        return steps.add("Gather", steps.reshaped(name, -1, 1), ids) if is_per_row else name

    codes, zeros = steps.add("Gather", table, ids), of_each_row(f"{weight}_zero_point")
    centred = steps.add("Sub", steps.as_float(codes), steps.as_float(zeros))
    return steps.add("Mul", centred, of_each_row(f"{weight}_scale"))


def _packed_rows(steps: _Steps, head: NodeProto, ids: str) -> str:
    """Codes are uint8 [vocabulary, blocks, the bytes of a block], with the first of two nibbles in the low one."""
    k, n, bits, size = (helper.get_node_attr_value(head, name) for name in ("K", "N", "bits", "block_size"))
    codes, scales, *zero_points = (graphs.hoist(steps.model, name).name for name in head.input[1:4] if name)
    blocks = -(-k // size)
    codes_of_a_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.uint8)

    def unpacked(name: str) -> str:
        """[..., bytes] -> [..., bytes, codes in a byte]"""
        return steps.add("Gather", codes_of_a_byte, steps.add("Cast", name, to=TensorProto.INT32))

    zeros: str | np.ndarray = np.array(2 ** (bits - 1), np.float32)
    if zero_points:  # each row is padded to a whole byte
        by_row = steps.reshaped(unpacked(zero_points[0]), n, -1)
        by_block = steps.add("Gather", by_row, np.arange(blocks).reshape(-1, 1, 1), axis=1)
        zeros = steps.as_float(steps.add("Gather", by_block, ids))
    centred = steps.add("Sub", steps.as_float(unpacked(steps.add("Gather", codes, ids))), zeros)
    scaled = steps.add(
        "Mul", centred, steps.as_float(steps.add("Gather", steps.reshaped(scales, n, blocks, 1, 1), ids))
    )
    shape = steps.add("Concat", steps.add("Shape", ids), np.array([blocks * size], np.int64), axis=0)
    rows = steps.add("Reshape", scaled, shape)
    return steps.add("Gather", rows, np.arange(k), axis=-1) if k % size else rows
