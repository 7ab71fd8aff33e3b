"""ONNX Runtime's MatMulNBits, at accuracy level 4: int8 activations, one scale per block.

B       uint8 [N, blocks, block * bits / 8], even k in the low nibble
scales  float32 [N, blocks]
zeros   uint8 [N, ceil(blocks / 2)] for 4 bits, even block in the low nibble; left out for the midpoint
"""

from typing import Any

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.activations import activation_group
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import int4_groups, refuse_act_order, scales_by_row, stacked
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU

INT8_COMPUTE = 4


def block_size(layer: Linear) -> int:
    block = activation_group(layer.parts[0].weight)
    if layer.in_features % block or layer.parts[0].scheme.block[1] % block:
        raise Unsupported(f"needs K and the group size to be multiples of {block}")
    return block


def nbits4_initializers(layer: Linear) -> dict[str, Tensor]:
    refuse_act_order(layer)
    block = block_size(layer)
    scales, zeros = int4_groups(layer, block)
    initializers = {"B": stacked(layer, "codes").unflatten(1, (-1, block // 2)), "scales": scales}
    if layer.parts[0].scheme.zero_bits:
        initializers["zeros"] = pack_nibbles(torch.nn.functional.pad(zeros, (0, zeros.shape[1] % 2)))
    return initializers


@kernel(formats=["int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def ort_nbits4(layer: Linear) -> Call:
    return _matmul_nbits(layer, 4, nbits4_initializers(layer))


def nbits8_initializers(layer: Linear) -> dict[str, Tensor]:
    block, scales = block_size(layer), scales_by_row(layer)
    codes = (stacked(layer, "codes").view(torch.uint8) ^ 0x80).unflatten(1, (-1, block))  # signed + 128
    return {"B": codes, "scales": scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)}


@kernel(formats=["int8"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def ort_nbits8(layer: Linear) -> Call:
    return _matmul_nbits(layer, 8, nbits8_initializers(layer))


def _matmul_nbits(layer: Linear, bits: int, initializers: dict[str, Tensor]) -> Call:
    k, n = layer.in_features, layer.out_features
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block_size(layer), "accuracy_level": INT8_COMPUTE}
    session = one_node_session("MatMulNBits", ["x", *initializers], {"x": k, "y": n}, initializers, attributes)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def one_node_session(
    operator: str,
    inputs: list[str],
    widths: dict[str, int],
    initializers: dict[str, Tensor],
    attributes: dict[str, Any],
) -> Any:
    """`widths` has those of the float32 [M, width] inputs that are no initializers, and last that of the output."""
    try:
        import onnxruntime
        from onnx import TensorProto, helper
    except ModuleNotFoundError as error:
        raise Unsupported(f"{error.name} is not installed") from None

    *fed, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["M", n]) for name, n in widths.items())
    node = helper.make_node(operator, inputs, [output.name], domain="com.microsoft", **attributes)
    # The model only names them, since protobuf would copy each four times.
    arrays = {name: tensor.contiguous().numpy() for name, tensor in initializers.items()}
    constants = [
        TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "memory"}],
        )
        for name, array in arrays.items()
    ]
    graph = helper.make_graph([node], operator, fed, [output], constants)
    # onnx's default versions run ahead of what ONNX Runtime accepts.
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = onnxruntime.SessionOptions()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
    options.add_external_initializers(list(arrays), values)
    options.intra_op_num_threads = torch.get_num_threads()
    # Each copy of the weights has a thread pool of its own, which must not spin while the next copy is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
