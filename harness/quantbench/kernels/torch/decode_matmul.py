"""The plain way to run any format: decode the weights on every call, then multiply. Its time is a decode loop's."""

import torch
from torch import Tensor

from quantbench.formats.linear import Linear
from quantbench.formats.schemes import FORMATS
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU

QUANTIZED_FORMATS = [name for name in FORMATS if name != "dense"]


@kernel(formats=QUANTIZED_FORMATS, targets=[CPU], dtype=torch.float32, is_slow=True)
def torch_decode_matmul(layer: Linear) -> Call:
    def call(x: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        for part in layer.parts:
            rotated = part.rotate(x)
            outputs += (rotated @ chunk.decode().T for _, chunk in part.weight.row_chunks())
        return torch.cat(outputs, dim=1)

    return call
