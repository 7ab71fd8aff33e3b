"""Running an export's layers: through our reference for accuracy, and through real kernels for time."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.errors import InputError, Unsupported
from quantbench.formats.elements import E2M1_MAX, E4M3_MAX
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear, Part
from quantbench.formats.schemes import FP8, GRANULARITIES, NVFP4
from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.kernels.targets import CPU
from quantbench.models.language.simulated import SimulatedLinear
from quantbench.runner.devices import gpu_device

_RECIPES = {  # the weights, x, and the largest x for a scale of 1
    "nvfp4": (NVFP4, "nvfp4", E2M1_MAX * E4M3_MAX),
    "fp8": (replace(FP8, block=GRANULARITIES["tensor"]), "e4m3/static", E4M3_MAX),
}
# The first of these that takes the layer on the device at hand.
_KERNELS = ("native_nvfp4", "native_fp8", "triton_nvfp4_w4a4", "triton_nvfp4", "triton_fp8", "triton_fp8_weight_only")


def as_exported(layer: Linear, bias: Tensor | None) -> SimulatedLinear:
    """With x quantized as its checkpoint says."""
    return SimulatedLinear(layer, None if bias is None else bias.data, layer.activations)


class KernelLinear(SimulatedLinear):
    def __init__(self, layer: Linear, bias: Tensor | None, kernels: Mapping[str, Kernel], target: str) -> None:
        super().__init__(layer, bias, None)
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


def on_kernels(layers: Mapping[str, SimulatedLinear], device: torch.device) -> dict[str, KernelLinear]:
    kernels, gpu = {kernel.name: kernel for kernel in load_kernels()}, gpu_device() if device.type == "cuda" else None
    target = (gpu.target or gpu.architecture) if gpu else CPU
    return {name: KernelLinear(module.layer, module.bias, kernels, target) for name, module in layers.items()}


def preview(layer: nn.Linear, format_name: str, input_amax: Tensor) -> SimulatedLinear:
    """What the export will make of a layer, but for the scale that merged layers come to share."""
    scheme, activations, largest = _RECIPES[format_name]
    weight = replace(encode_part(layer.weight.data, scheme).weight, input_scale=input_amax / largest)
    return as_exported(Linear((Part(weight, activations=activations),)), layer.bias)


def read_export(export: Checkpoint, stored_names: Mapping[str, str], formats: Mapping[str, str]) -> dict[str, Linear]:
    """Each quantized layer, once its tensors have shown that it has the format that was asked for."""
    layers = {}
    for name, stored_name in stored_names.items():
        stored = export.describe(stored_name)
        if (found := stored.scheme.format if stored else "missing") != formats[name]:
            raise InputError(
                f"ModelOpt exported {stored_name} as {found}, not as {formats[name]}, so nothing was saved: "
                "keep that layer in float with a pattern, or use a ModelOpt that knows this architecture"
            )
        layers[name] = export.linear(stored_name)
    expected = set(stored_names.values())
    scaled = (name.removesuffix(".weight_scale") for name in export.store.tensors if name.endswith(".weight_scale"))
    if stray := next((name for name in scaled if name not in expected), None):
        raise InputError(f"ModelOpt quantized {stray} unasked, so nothing was saved: use another ModelOpt")
    return layers
