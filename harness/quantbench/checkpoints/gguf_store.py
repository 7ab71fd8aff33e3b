"""A GGUF's tensors as a checkpoint's store gives them: by transformers' names, with each expert apart."""

import torch
from torch import Tensor

from quantbench.checkpoints.gguf_header import GgufHeader, GgufTensor
from quantbench.checkpoints.gguf_names import decoder_tensors, family_of, transformers_name
from quantbench.checkpoints.gguf_weights import in_transformers_order, read_rows, slice_of
from quantbench.checkpoints.safetensors_file import TensorInfo
from quantbench.checkpoints.store import Store

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_EXPERTS = 4096


class GgufStore(Store):
    """A quantized tensor has its GGUF type as its dtype, and loads as uint8 [N, the bytes of a row]."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, family = header, family_of(header)
        self._stored: dict[str, GgufTensor] = {}
        for tensor in decoder_tensors(header):
            name = transformers_name(family, tensor.name) or tensor.name
            home, is_expert, projection = name.partition(".experts.")
            if is_expert and len(tensor.shape) == 3 and tensor.shape[0] <= _MOST_EXPERTS:
                experts = range(tensor.shape[0])
                self._stored |= {f"{home}.experts.{e}.{projection}.weight": slice_of(tensor, e) for e in experts}
            else:
                self._stored[name] = tensor
        self.tensors = {name: TensorInfo(tensor.type, tensor.shape) for name, tensor in self._stored.items()}

    @property
    def is_float(self) -> bool:
        return all(info.dtype in _FLOAT_TYPES for name, info in self.tensors.items() if ".layers." in name)

    def load(self, name: str, expert: int | None = None) -> Tensor:
        tensor = self._stored[name] if expert is None else slice_of(self._stored[name], expert)
        if tensor.name.endswith(".weight") and tensor.name.removesuffix("weight") + "scale" in self._header.tensors:
            raise self._header.error(
                f"{tensor.name} has a second scale, which {tensor.type} does not hold: see gguf.md"
            )
        rows = read_rows(self._header, tensor)
        if tensor.type in _FLOAT_TYPES:
            rows = rows.view(_FLOAT_TYPES[tensor.type]).view(tensor.shape)
        return in_transformers_order(self._header, name, rows)
