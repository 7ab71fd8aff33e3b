"""An embedding that looks its rows up in the quantized head, so that a tied table is stored once.

Only standard operators are added, and they decode just the rows that are asked for.
"""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from quantbench.models.onnx.graphs import NodeChain, fresh_name, hoist, nodes_in


def share_head(model: ModelProto, head: NodeProto, embeddings: Sequence[tuple[str, int]]) -> None:
    """`head` is the MatMul as it was before quantizing. Each embedding is a Gather's name and its output's type."""
    nodes = {node.name: node for node in nodes_in(model)}
    packed = next((n for n in nodes.values() if n.op_type == "MatMulNBits" and n.output == head.output), None)
    table = None if packed else _store_by_row(model, f"{head.input[1]}_quantized")
    for name, data_type in embeddings:
        gather = nodes[name]
        chain, ids = NodeChain(model, gather, fresh_name(model, f"{gather.output[0]}/tied")), gather.input[1]
        rows = _packed_rows(chain, packed, ids) if packed else _int8_rows(chain, head.input[1], str(table), ids)
        chain.add("Cast", rows, to=data_type)
        chain.put_in_place()


def _store_by_row(model: ModelProto, name: str) -> str:
    """MatMulInteger reads [hidden, vocabulary]. The runtime folds our Transpose once, as it loads the file."""
    stored, table = hoist(model, name), f"{name}/by_row"
    stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored).T, table))
    model.graph.node.insert(0, helper.make_node("Transpose", [table], [name], f"{name}/Transpose"))
    return table


def _int8_rows(chain: NodeChain, weight: str, table: str, ids: str) -> str:
    def of_each_row(name: str) -> str:
        is_per_row = np.prod(hoist(chain.model, name).dims) > 1
        return chain.add("Gather", chain.reshaped(name, -1, 1), ids) if is_per_row else name

    codes, zeros = chain.add("Gather", table, ids), of_each_row(f"{weight}_zero_point")
    centred = chain.add("Sub", chain.as_float(codes), chain.as_float(zeros))
    return chain.add("Mul", centred, of_each_row(f"{weight}_scale"))


def _packed_rows(chain: NodeChain, head: NodeProto, ids: str) -> str:
    """Codes are uint8 [vocabulary, blocks, the bytes of a block], with the first of two nibbles in the low one."""
    k, n, bits, size = (helper.get_node_attr_value(head, name) for name in ("K", "N", "bits", "block_size"))
    codes, scales, *zero_points = (hoist(chain.model, name).name for name in head.input[1:4] if name)
    blocks = -(-k // size)
    codes_of_a_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.uint8)

    def unpacked(name: str) -> str:
        """[..., bytes] -> [..., bytes, codes in a byte]"""
        return chain.add("Gather", codes_of_a_byte, chain.add("Cast", name, to=TensorProto.INT32))

    zeros: str | np.ndarray = np.array(2 ** (bits - 1), np.float32)
    if zero_points:  # each row is padded to a whole byte
        by_row = chain.reshaped(unpacked(zero_points[0]), n, -1)
        by_block = chain.add("Gather", by_row, np.arange(blocks).reshape(-1, 1, 1), axis=1)
        zeros = chain.as_float(chain.add("Gather", by_block, ids))
    centred = chain.add("Sub", chain.as_float(unpacked(chain.add("Gather", codes, ids))), zeros)
    row_scales = chain.add("Gather", chain.reshaped(scales, n, blocks, 1, 1), ids)
    scaled = chain.add("Mul", centred, chain.as_float(row_scales))
    shape = chain.add("Concat", chain.add("Shape", ids), np.array([blocks * size], np.int64), axis=0)
    rows = chain.add("Reshape", scaled, shape)
    return chain.add("Gather", rows, np.arange(k), axis=-1) if k % size else rows
