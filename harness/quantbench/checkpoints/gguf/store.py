"""A GGUF's tensors as a checkpoint's store gives them: by transformers' names, with each expert apart."""

import torch
from torch import Tensor

from quantbench.checkpoints.gguf.header import GgufHeader, GgufTensor
from quantbench.checkpoints.gguf.names import conversion_of, decoder_tensors, transformers_name
from quantbench.checkpoints.gguf.weights import (
    in_transformers_order,
    read_rows,
    require_heads_of_whole_blocks,
    scale_of,
    slice_of,
)
from quantbench.checkpoints.safetensors_file import TensorInfo
from quantbench.checkpoints.store import Store

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_EXPERTS = 4096


class GgufStore(Store):
    """A quantized tensor has its GGUF type as its dtype, and loads as uint8 [N, the bytes of a row]."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, conversion = header, conversion_of(header)
        self._stored: dict[str, GgufTensor] = {}
        for tensor in decoder_tensors(header):
            name = transformers_name(conversion, tensor.name) or tensor.name
            home, is_expert, projection = name.partition(".experts.")
            scale = scale_of(header, tensor) if tensor.type == "NVFP4" else None
            if is_expert and len(tensor.shape) == 3 and tensor.shape[0] <= _MOST_EXPERTS:
                for expert in range(tensor.shape[0]):
                    own_scale = slice_of(scale, expert) if scale and scale.elements > 1 else scale
                    self._add(f"{home}.experts.{expert}.{projection}.weight", slice_of(tensor, expert), own_scale)
            else:
                self._add(name, tensor, scale)
        self.tensors = {name: TensorInfo(tensor.type, tensor.shape) for name, tensor in self._stored.items()}

    def _add(self, name: str, tensor: GgufTensor, scale: GgufTensor | None) -> None:
        self._stored[name] = tensor
        if scale:
            self._stored[name.removesuffix("weight") + "scale"] = scale

    @property
    def is_float(self) -> bool:
        return all(info.dtype in _FLOAT_TYPES for name, info in self.tensors.items() if ".layers." in name)

    def load(self, name: str, expert: int | None = None) -> Tensor:
        tensor = self._stored[name] if expert is None else slice_of(self._stored[name], expert)
        if tensor.type != "NVFP4" and scale_of(self._header, tensor):
            raise self._header.error(
                f"{tensor.name} has a second scale, which {tensor.type} does not hold: see docs/reference/formats.md"
            )
        rows = read_rows(self._header, tensor)
        if tensor.type in _FLOAT_TYPES:
            rows = rows.view(_FLOAT_TYPES[tensor.type]).view(tensor.shape)
        if name.endswith(".scale"):
            return rows
        require_heads_of_whole_blocks(self._header, name, tensor)
        return in_transformers_order(self._header, name, rows)
