"""Running an export's layers: through our reference for accuracy, and through real kernels for time."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from quantbench.checkpoints.checkpoint import open_checkpoint
from quantbench.errors import InputError, Unsupported
from quantbench.formats.elements import E2M1_MAX, E4M3_MAX
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear, Part
from quantbench.formats.schemes import FP8, GRANULARITIES, NVFP4
from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.measure.devices import gpu_device
from quantbench.targets import CPU

_CHUNK_VALUES = 2**16
_RECIPES = {"nvfp4": (NVFP4, E2M1_MAX * E4M3_MAX), "fp8": (replace(FP8, block=GRANULARITIES["tensor"]), E4M3_MAX)}
# The first of these that takes the layer on the device at hand.
_KERNELS = ("native_nvfp4", "native_fp8", "triton_nvfp4_w4a4", "triton_nvfp4", "triton_fp8", "triton_fp8_weight_only")


class ReferenceLinear(nn.Module):
    """`Linear.reference` with the checkpoint's own activation format, multiplied in float32. Its time means nothing."""

    def __init__(self, layer: Linear, bias: Tensor | None) -> None:
        super().__init__()
        self.layer, self.bias = layer, bias
        self.out_features, self.in_features = layer.out_features, layer.in_features
        weight = layer.parts[0].weight
        self.activations = "e4m3/token" if weight.input_scale is None else "e4m3/static"
        if layer.format == "nvfp4":
            self.activations = "nvfp4"
        self.weight = torch.empty(0, dtype=torch.int8)  # as in Int8Linear

    def multiply(self, x: Tensor) -> Tensor:
        # Rows are independent under a calibrated scale, and a few at a time keep the float64 steps in cache.
        chunks = x.split(len(x) if x.is_cuda else max(_CHUNK_VALUES // x.shape[1], 1))
        operand = torch.cat([self.layer.parts[0].operand(chunk, self.activations).float() for chunk in chunks])
        # Decoded at each call, which is cheap beside the product, so that no second float model is held.
        return operand @ self.layer.dequantize().T

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        y = self.multiply(rows).to(input.dtype) if len(rows) else rows.new_empty(0, self.out_features)
        return (y if self.bias is None else y + self.bias).view(*input.shape[:-1], self.out_features)


class KernelLinear(ReferenceLinear):
    def __init__(self, layer: Linear, bias: Tensor | None, kernels: Mapping[str, Kernel], target: str) -> None:
        super().__init__(layer, bias)
        refusal = f"there is none for {target}"
        for kernel in (kernels[name] for name in _KERNELS if kernels[name].takes(target, layer.format)):
            try:
                self._call, self._dtype = kernel.prepare(layer, target), kernel.dtype_on(target)
                self.kernel = kernel.name
                return
            except Unsupported as error:
                refusal = str(error)
        raise InputError(f"no kernel can time {layer.format} here ({refusal}): see `quantbench doctor`")

    def multiply(self, x: Tensor) -> Tensor:
        return self._call(x.to(self._dtype).contiguous())


def on_kernels(layers: Mapping[str, ReferenceLinear], device: torch.device) -> dict[str, KernelLinear]:
    kernels, gpu = {kernel.name: kernel for kernel in load_kernels()}, gpu_device() if device.type == "cuda" else None
    target = (gpu.target or gpu.architecture) if gpu else CPU
    return {name: KernelLinear(each.layer, each.bias, kernels, target) for name, each in layers.items()}


def preview(layer: nn.Linear, format_name: str, input_amax: Tensor) -> ReferenceLinear:
    """What the export will make of a layer, but for the scale that merged layers come to share."""
    scheme, largest = _RECIPES[format_name]
    weight = replace(encode_part(layer.weight.data, scheme).weight, input_scale=input_amax / largest)
    return ReferenceLinear(Linear((Part(weight),)), None if layer.bias is None else layer.bias.data)


def read_export(folder: Path, stored_names: Mapping[str, str], formats: Mapping[str, str]) -> dict[str, Linear]:
    """Each quantized layer, once its tensors have shown that it has the format that was asked for."""
    checkpoint, layers = open_checkpoint(folder), {}
    for name, stored_name in stored_names.items():
        stored = checkpoint.describe(stored_name)
        if (found := stored.scheme.format if stored else "missing") != formats[name]:
            raise InputError(
                f"ModelOpt exported {stored_name} as {found}, not as {formats[name]}, so nothing was saved: "
                "keep that layer in float with a pattern, or use a ModelOpt that knows this architecture"
            )
        layers[name] = checkpoint.linear(stored_name)
    expected = set(stored_names.values())
    scaled = (name.removesuffix(".weight_scale") for name in checkpoint.store.tensors if name.endswith(".weight_scale"))
    if stray := next((name for name in scaled if name not in expected), None):
        raise InputError(f"ModelOpt quantized {stray} unasked, so nothing was saved: use another ModelOpt")
    return layers
