"""A quantized layer as a module, on our own reference. Its time means nothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from quantbench.formats.activations import quantizer_named
from quantbench.formats.linear import Linear, Part

_CHUNK_VALUES = 2**16  # keeps the float64 steps in cache


class SimulatedLinear(nn.Module):
    """`Linear.reference`, multiplied in float32. x is rounded to `dtype`, and then quantized as `activations` names."""

    def __init__(
        self,
        layer: Linear,
        bias: Tensor | None,
        activations: str | None,
        dtype: torch.dtype = torch.float32,
        rows_a_call: int = 1,
    ) -> None:
        super().__init__()
        self.layer, self.bias = layer, bias
        self.out_features, self.in_features = layer.out_features, layer.in_features
        self.weight = torch.empty(0, dtype=torch.int8)  # some models ask their layers' weights for a type or device
        self._quantizer = quantizer_named(activations) if activations else None
        self._dtype, self._rows_a_call = dtype, rows_a_call

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        y = self.multiply(rows).to(input.dtype) if len(rows) else rows.new_empty(0, self.out_features)
        return (y if self.bias is None else y + self.bias).view(*input.shape[:-1], self.out_features)

    def multiply(self, x: Tensor) -> Tensor:
        """[M, K] -> [M, N]"""
        x = x.to(self._dtype).float()
        # Decoded at each call, which is cheap beside the product, so that no second float model is held.
        products = [self._operand(part, part.rotate(x)) @ part.weight.decode().T for part in self.layer.parts]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _operand(self, part: Part, x: Tensor) -> Tensor:
        if (quantizer := self._quantizer) is None:
            return x

        def quantize(rows: Tensor) -> Tensor:
            return quantizer.apply(rows.double(), part.weight).float()

        is_calibrated_nvfp4 = quantizer is quantizer_named("nvfp4") and part.weight.input_scale is not None
        if quantizer.rows_are_independent or is_calibrated_nvfp4:
            return _in_chunks(quantize, x)
        # A scale for the whole tensor spans the tokens of one decode step, not those of a whole text.
        whole = len(x) - len(x) % self._rows_a_call
        steps = x[:whole].view(-1, self._rows_a_call, x.shape[1])  # [steps, M, K]
        pieces = [_in_chunks(torch.vmap(quantize), steps).flatten(0, 1)] if whole else []
        return torch.cat([*pieces, *([quantize(x[whole:])] if whole < len(x) else [])])


def _in_chunks(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    size = len(values) if values.is_cuda else max(_CHUNK_VALUES // values[0].numel(), 1)
    return torch.cat([function(chunk) for chunk in values.split(size)])
