"""The INT8 product, with one scale for each token. All use of torch's deprecated quantized tensors is here."""

import warnings

import torch
from torch import Tensor

from quantbench.errors import InputError
from quantbench.models.language.loading import quiet_libraries
from quantbench.models.language.settings import BACKENDS, require_extra
from quantbench.models.options import one_of

# Seven bits, since AVX2 adds two products of 8 by 8 bits in 16, which would saturate.
_LEVELS, _ZERO_POINT = 63, 64
_TINY = torch.finfo(torch.float32).tiny


class Fbgemm:
    name = "fbgemm"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        zeros = torch.zeros(len(scales), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore"):
            weight = torch._make_per_channel_quantized_tensor(codes, scales.double(), zeros, 0)
            self._packed = torch.ops.quantized.linear_prepack(weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        # The operator has one scale for all of x, so each token is brought into [-1, 1] around it.
        amax = x.abs().amax(1, keepdim=True).clamp_(min=_TINY)
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        return multiply(x.div_(amax), 1 / _LEVELS, _ZERO_POINT, self._packed).mul_(amax)

    def codes(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):
            return torch.ops.quantized.linear_unpack(self._packed)[0].int_repr()


class TorchAo:
    name = "torchao"

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        with quiet_libraries():
            from torchao.quantization import Int8Tensor, PerRow
            from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs

        by_token = QuantizeTensorToInt8Kwargs(granularity=PerRow())
        self._weight = Int8Tensor(codes, scales[:, None], [1, codes.shape[1]], torch.float32, act_quant_kwargs=by_token)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self._weight)

    def codes(self) -> Tensor:
        return self._weight.qdata


# Made from int8 codes [N, K] and scales [N]. A call takes float32 [M, K], which it may overwrite, to float32 [M, N].
Int8Backend = type[Fbgemm] | type[TorchAo]


def choose_backend(name: str) -> Int8Backend:
    name = one_of("backend", name, BACKENDS)
    has_fbgemm = (
        hasattr(torch, "_make_per_channel_quantized_tensor")
        and hasattr(torch.ops.quantized, "linear_with_input_q_dq_qweight_dq_output_fp32")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )
    if name != "torchao" and has_fbgemm:
        return Fbgemm
    if name == "fbgemm":
        raise InputError("this build of torch has no fbgemm operators: use the torchao backend")
    require_extra("torchao", "models")
    return TorchAo
